//! The crate's communicator, held for Python.

use std::sync::{Arc, Mutex};
use std::time::Duration;

use nccl_stub::{Result, UniqueId};
use pyo3::prelude::*;
use pyo3::pybacked::PyBackedBytes;
use pyo3::types::PyTuple;

use crate::batch::Entries;
use crate::bytes::Bytes;
use crate::config::Config;
use crate::error::{OrRaise, integer, integers, refusal};
use crate::failure_seen::FailureSeen;
use crate::lock::lock;
use crate::operation::Operation;
use crate::overlap::check_group;
use crate::request::Request;
use crate::stats;
use crate::waiting::{defer, wait};

/// An integer argument that is still a Python object, so that [`integer`] can refuse it by name.
type Number<'a, 'py> = &'a Bound<'py, PyAny>;

/// A communicator, or a labelled view of one.
#[pyclass(frozen, module = "nccl_stub._native")]
pub struct Communicator {
    /// `None` once closed. A call clones the inner reference, so one thread may close the communicator while another
    /// is inside it.
    open: Arc<Mutex<Option<Arc<nccl_stub::Communicator>>>>,
    /// Set in a view, which shares the communicator and does not close it.
    #[pyo3(get)]
    label: Option<String>,
    failure_seen: FailureSeen,
    #[pyo3(get)]
    rank: usize,
    #[pyo3(get)]
    ranks: usize,
    #[pyo3(get)]
    is_replacement: bool,
    #[pyo3(get)]
    local_ranks: usize,
    #[pyo3(get)]
    core_share: usize,
    #[pyo3(get)]
    original_ranks: Vec<usize>,
    #[pyo3(get)]
    device: Option<usize>,
    #[pyo3(get)]
    backend: String,
    #[pyo3(get)]
    backend_reason: String,
}

impl From<nccl_stub::Communicator> for Communicator {
    fn from(comm: nccl_stub::Communicator) -> Self {
        Self {
            rank: comm.rank(),
            ranks: comm.ranks(),
            is_replacement: comm.is_replacement(),
            local_ranks: comm.local_ranks(),
            core_share: comm.core_share(),
            original_ranks: comm.original_ranks(),
            device: comm.device(),
            backend: comm.backend().to_string(),
            backend_reason: comm.backend_reason().to_owned(),
            open: Arc::new(Mutex::new(Some(Arc::new(comm)))),
            label: None,
            failure_seen: FailureSeen::default(),
        }
    }
}

impl Communicator {
    /// A reference that keeps the communicator alive, unless it is closed already.
    pub fn share(&self, py: Python<'_>) -> PyResult<Arc<nccl_stub::Communicator>> {
        let comm = lock(&self.open).clone();
        comm.ok_or_else(|| refusal(py, "the communicator is closed"))
    }

    /// Runs `call` without the GIL, and drops its reference there too, in case it is the last.
    #[inline]
    pub fn call<T: Send>(
        &self,
        py: Python<'_>,
        call: impl FnOnce(&nccl_stub::Communicator) -> Result<T> + Send,
    ) -> PyResult<T> {
        let comm = self.share(py)?;
        wait(py, move || {
            let view = self.label.as_ref().map(|label| comm.labelled(label));
            self.failure_seen.note(call(view.as_deref().unwrap_or(&comm)))
        })
    }
}

#[pymethods]
impl Communicator {
    #[staticmethod]
    fn from_env(py: Python<'_>, config: &Config) -> PyResult<Self> {
        wait(py, || nccl_stub::Communicator::from_env(config.0.clone())).map(Self::from)
    }

    #[staticmethod]
    fn join(py: Python<'_>, id: &[u8], rank: Number, ranks: Number, config: &Config) -> PyResult<Self> {
        let id = UniqueId::from_bytes(id).or_raise(py)?;
        let (rank, ranks) = rank_and_size(rank, ranks)?;
        wait(py, || nccl_stub::Communicator::join(&id, rank, ranks, config.0.clone())).map(Self::from)
    }

    #[staticmethod]
    fn join_named(py: Python<'_>, name: &str, rank: Number, ranks: Number, config: &Config) -> PyResult<Self> {
        let (rank, ranks) = rank_and_size(rank, ranks)?;
        wait(py, || nccl_stub::Communicator::join_named(name, rank, ranks, config.0.clone())).map(Self::from)
    }

    #[staticmethod]
    fn local(py: Python<'_>, ranks: Number, config: &Config) -> PyResult<Vec<Self>> {
        let ranks = integer("the world size", ranks)?;
        let comms = wait(py, || nccl_stub::Communicator::local(ranks, config.0.clone()))?;
        Ok(comms.into_iter().map(Self::from).collect())
    }

    fn split(&self, py: Python<'_>, color: Option<Number>, key: Number) -> PyResult<Option<Self>> {
        let color = color.map(|color| integer("color", color)).transpose()?;
        let key = integer("key", key)?;
        Ok(self.call(py, |comm| comm.split(color, key))?.map(Self::from))
    }

    fn subgroup(&self, py: Python<'_>, ranks: &Bound<'_, PyAny>) -> PyResult<Self> {
        let ranks = integers("rank", ranks)?;
        self.call(py, |comm| comm.subgroup(&ranks)).map(Self::from)
    }

    fn shrink(&self, py: Python<'_>) -> PyResult<Self> {
        self.failure_seen.set();
        self.call(py, |comm| comm.shrink()).map(Self::from)
    }

    fn replace(&self, py: Python<'_>, wait: f64, id: Option<&[u8]>) -> PyResult<Self> {
        if wait.is_nan() || wait < 0.0 {
            return Err(refusal(py, format!("replace: the wait is {wait}: expected 0 or more seconds")));
        }
        let wait = Duration::try_from_secs_f64(wait).unwrap_or(Duration::MAX);
        let id = id.map(UniqueId::from_bytes).transpose().or_raise(py)?;
        let new = self.call(py, |comm| comm.replace(wait, id.as_ref()))?;
        self.failure_seen.set();
        Ok(new.into())
    }

    fn transport(&self, py: Python<'_>, peer: Number) -> PyResult<Option<String>> {
        let peer = integer("peer", peer)?;
        self.call(py, |comm| Ok(comm.transport(peer).map(|transport| transport.to_string())))
    }

    fn failure(&self, py: Python<'_>) -> PyResult<Option<PyErr>> {
        let Some(failure) = self.call(py, |comm| Ok(comm.failure()))? else { return Ok(None) };
        let outcome: Result<()> = self.failure_seen.note(Err(failure));
        Ok(outcome.or_raise(py).err())
    }

    fn barrier(&self, py: Python<'_>) -> PyResult<()> {
        self.call(py, |comm| comm.barrier())
    }

    fn synchronize(&self, py: Python<'_>) -> PyResult<()> {
        self.call(py, |comm| comm.synchronize())
    }

    fn abort(&self, py: Python<'_>, reason: &Bound<'_, pyo3::types::PyString>) {
        let comm = lock(&self.open).clone();
        let reason = reason.to_string_lossy();
        self.failure_seen.set();
        py.detach(|| {
            if let Some(comm) = comm {
                comm.abort(&reason);
            }
        });
    }

    /// Raises the failure of requests or device work that would otherwise go unseen.
    fn finish(&self, py: Python<'_>) -> PyResult<()> {
        let is_over = self.failure_seen.get() || lock(&self.open).is_none();
        if is_over { Ok(()) } else { self.synchronize(py) }
    }

    fn close(&self, py: Python<'_>) -> PyResult<()> {
        // Teardown waits for the background thread, which needs the GIL to release arrays.
        let comm = lock(&self.open).take();
        wait(py, || {
            drop(comm);
            Ok(())
        })
    }

    #[pyo3(signature = (name, /, *arguments))]
    fn run(&self, py: Python<'_>, name: &str, arguments: &Bound<'_, PyTuple>) -> PyResult<()> {
        let operation = self.prepare(name, arguments)?;
        self.call(py, |comm| {
            operation.run(comm)?;
            if operation.must_be_awaited() { comm.synchronize() } else { Ok(()) }
        })
    }

    fn prepare(&self, name: &str, arguments: &Bound<'_, PyTuple>) -> PyResult<Operation> {
        Operation::new(name, arguments, self.device)
    }

    fn run_group(&self, py: Python<'_>, operations: Vec<Py<Operation>>) -> PyResult<()> {
        check_group(py, &operations, self.share(py)?.backend())?;
        let must_wait = operations.iter().any(|operation| operation.get().must_be_awaited());
        self.call(py, |comm| {
            Operation::run_together(&operations, comm)?;
            if must_wait { comm.synchronize() } else { Ok(()) }
        })
    }

    fn start_group(&self, py: Python<'_>, operations: Vec<Py<Operation>>) -> PyResult<Request> {
        check_group(py, &operations, self.share(py)?.backend())?;
        let is_transfer = operations.iter().all(|operation| operation.get().is_transfer());
        let run = |comm: &nccl_stub::Communicator, all: &mut Vec<_>| Operation::run_together(all, comm);
        let started = self.call(py, |comm| {
            Ok(if is_transfer { comm.start_transfer(operations, run) } else { comm.start(operations, run) })
        })?;
        let comm = lock(&self.open).as_ref().map(Arc::downgrade).unwrap_or_default();
        Ok(Request::new(started, comm, self.failure_seen.clone()))
    }

    /// Notes that this rank will not make a call that its peers may, so that its next one cannot pair with theirs.
    fn abandon(&self, py: Python<'_>) -> PyResult<()> {
        if lock(&self.open).is_none() {
            return Ok(());
        }
        // The crate counts a batch that is dropped unfinished as an abandoned call.
        self.call(py, |comm| {
            drop(comm.batch());
            Ok(())
        })
    }

    fn run_batch(&self, py: Python<'_>, entries: Vec<(Bound<'_, PyAny>, Py<Operation>)>) -> PyResult<()> {
        let entries = Entries::new(py, entries)?;
        self.call(py, |comm| {
            entries.run(comm)?;
            if entries.must_be_awaited() { comm.synchronize() } else { Ok(()) }
        })
    }

    fn labelled(&self, label: String) -> Self {
        Self {
            open: self.open.clone(),
            failure_seen: self.failure_seen.clone(),
            label: Some(label),
            backend: self.backend.clone(),
            backend_reason: self.backend_reason.clone(),
            original_ranks: self.original_ranks.clone(),
            ..*self
        }
    }

    fn stats(&self, py: Python<'_>) -> PyResult<stats::Fields> {
        self.call(py, |comm| Ok(stats::fields(&comm.stats())))
    }

    fn fixed_point(&self, py: Python<'_>, largest: f64, terms: Number) -> PyResult<(f64, i32)> {
        let terms = integer("the number of terms", terms)?;
        self.call(py, |comm| comm.fixed_point(largest, terms)).map(|fixed| (fixed.largest(), fixed.fraction_bits()))
    }

    fn broadcast_bytes(&self, py: Python<'_>, data: &[u8], root: Number) -> PyResult<Bytes> {
        let root = integer("root", root)?;
        self.call(py, |comm| comm.broadcast_bytes(data, root)).map(Bytes)
    }

    fn all_gather_bytes(&self, py: Python<'_>, data: &[u8]) -> PyResult<Vec<Bytes>> {
        self.call(py, |comm| comm.all_gather_bytes(data)).map(Bytes::each)
    }

    fn all_to_all_bytes(&self, py: Python<'_>, blocks: Vec<PyBackedBytes>) -> PyResult<Vec<Bytes>> {
        let blocks: Vec<&[u8]> = blocks.iter().map(AsRef::as_ref).collect();
        self.call(py, |comm| comm.all_to_all_bytes(&blocks)).map(Bytes::each)
    }

    fn gather_bytes(&self, py: Python<'_>, data: &[u8], root: Number) -> PyResult<Option<Vec<Bytes>>> {
        let root = integer("root", root)?;
        Ok(self.call(py, |comm| comm.gather_bytes(data, root))?.map(Bytes::each))
    }

    fn scatter_bytes(&self, py: Python<'_>, blocks: Vec<PyBackedBytes>, root: Number) -> PyResult<Bytes> {
        let root = integer("root", root)?;
        self.call(py, |comm| comm.scatter_bytes(&blocks, root)).map(Bytes)
    }

    fn send_bytes(&self, py: Python<'_>, data: &[u8], peer: Number) -> PyResult<()> {
        let peer = integer("peer", peer)?;
        self.call(py, |comm| comm.send_bytes(data, peer))
    }

    fn recv_bytes(&self, py: Python<'_>, peer: Number) -> PyResult<Bytes> {
        let peer = integer("peer", peer)?;
        self.call(py, |comm| comm.recv_bytes(peer)).map(Bytes)
    }

    fn all_reduce_bytes(&self, py: Python<'_>, data: &[u8], merge: Py<PyAny>) -> PyResult<Bytes> {
        self.call(py, |comm| {
            comm.all_reduce_bytes(data, |total, next| merge_or_abort(comm, &merge, total, next)).map(Bytes)
        })
    }
}

impl Drop for Communicator {
    fn drop(&mut self) {
        // This may run while an exception is in flight, so it calls no Python code.
        let comm = Arc::into_inner(std::mem::take(&mut self.open));
        Python::try_attach(|py| py.detach(|| drop(comm)));
    }
}

fn rank_and_size(rank: Number, ranks: Number) -> PyResult<(usize, usize)> {
    Ok((integer("rank", rank)?, integer("the world size", ranks)?))
}

/// Calls the user's reducer. If that raises, the exception is kept for the caller, and the communicator is aborted.
fn merge_or_abort(comm: &nccl_stub::Communicator, merge: &Py<PyAny>, total: Vec<u8>, next: Vec<u8>) -> Vec<u8> {
    let merged = Python::attach(|py| {
        let merged = merge.bind(py).call1((Bytes(total), Bytes(next)));
        merged.and_then(|merged| Bytes::copy_of(merged.extract()?)).map_err(|error| {
            let reason = format!("its reducer raised {error}");
            defer(error);
            reason
        })
    });
    match merged {
        Ok(Bytes(merged)) => merged,
        Err(reason) => {
            // The abort fails every later step, so no rank receives the empty result.
            comm.abort(&reason);
            Vec::new()
        }
    }
}
