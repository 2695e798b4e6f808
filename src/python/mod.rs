//! For a Python extension that embeds this crate, with the `pyo3` feature.
//!
//! ```no_run
//! use nccl_stub::Op;
//! use pyo3::prelude::*;
//!
//! #[pyfunction]
//! #[pyo3(signature = (values, comm=None))]
//! fn total(py: Python<'_>, values: Vec<f64>, comm: Option<Bound<'_, PyAny>>) -> PyResult<f64> {
//!     nccl_stub::python::run(py, comm.as_ref(), |comm| Ok(comm.all_reduce_value(values.iter().sum(), Op::Sum)?))
//! }
//! ```
//!
//! An [`Error`](crate::Error) converts to a `PyErr` that has `kind` and `rank` attributes. It is an `nccl_stub.Error`
//! where that package is installed, and otherwise a `RuntimeError`, or for a refused argument a `ValueError`.

mod error;
mod job;
mod signals;

use std::path::PathBuf;

use pyo3::prelude::*;

pub use self::signals::detach;
use crate::{Communicator, Config};

/// Calls `work` with the job's [`communicator`], without the GIL and under Ctrl-C, as [`detach`] does.
pub fn run<T: Send>(
    py: Python<'_>,
    comm: Option<&Bound<'_, PyAny>>,
    work: impl FnOnce(&Communicator) -> PyResult<T> + Send,
) -> PyResult<T> {
    let comm = communicator(py, comm)?;
    let outcome = detach(py, &comm, work);
    py.detach(|| drop(comm));
    outcome
}

/// Returns a communicator for the caller's job. Every rank calls this.
///
/// | The job is | When |
/// |---|---|
/// | The job of `comm`, an `nccl_stub.Communicator` | `comm` is given, and is not Python's `None` |
/// | The job of `map_shards` | The caller runs inside `map_shards` |
/// | The launcher's job, or else a world of one, with [`config`] | Otherwise |
///
/// In the first two cases the result has the ranks and the settings of the Python communicator, and the first failure
/// of either is the other's too. The first call joins, and later ones reuse that join. It stays open until the Python
/// communicator is closed.
pub fn communicator(py: Python<'_>, comm: Option<&Bound<'_, PyAny>>) -> PyResult<Communicator> {
    job::communicator(py, comm.filter(|comm| !comm.is_none()))
}

/// Returns settings for a Python process. With them the search for NCCL finds pip's copy on `sys.path`, and Ctrl-C ends
/// a wait on Python's main thread.
pub fn config(py: Python<'_>) -> PyResult<Config> {
    let mut config = Config::new().interrupt(signals::check(py)?);
    for folder in py.import("sys")?.getattr("path")?.try_iter()? {
        // Python's own import also ignores entries that are not paths. An empty entry means the current folder.
        if let Ok(folder) = folder?.extract::<PathBuf>() {
            config = config.search_path(PathBuf::from(".").join(folder));
        }
    }
    Ok(config)
}
