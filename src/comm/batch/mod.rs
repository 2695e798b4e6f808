//! All-reduces that many threads add in any order, and that run together, paired by key.

mod key;
mod run;

use std::fmt;
use std::marker::PhantomData;
use std::sync::Mutex;

pub use self::key::Key;
use self::key::Name;
use super::buffer::sealed::Write;
use super::buffer::{BufferMut, ViewMut};
use super::prepared::Prepared;
use super::{Communicator, Labelled, RawBufferMut, Reducer};
use crate::operation::{Call, Operation, Operator, Reduction};
use crate::os::lock;
use crate::{DataType, Op, Result};

/// Collects all-reduces from any number of threads, for [`Communicator::batch`].
///
/// Its buffers stay borrowed until [`finish`](Self::finish). Dropping it with calls that have not run fails the
/// communicator, since their buffers would otherwise pass for totals. Dropping it empty abandons it: this rank's
/// later calls are a mismatch with those of any rank that has not abandoned its own.
#[must_use = "a batch runs when it is finished"]
pub struct Batch<'a> {
    /// A view, so that a batch can outlive the labelled one that it was made from.
    comm: Communicator,
    entries: Mutex<Vec<Entry<'a>>>,
    is_finished: bool,
}

struct Entry<'a> {
    key: Name,
    /// The all-reduce that this would be on its own.
    call: Call,
    fold: Fold<'a>,
    buffer: Held<'a>,
}

enum Fold<'a> {
    BuiltIn(Op),
    /// Runs an all-reduce with the caller's own reducer.
    Own(Box<dyn OwnFold + Send + 'a>),
}

trait OwnFold {
    fn run(&mut self, comm: &Communicator, prepared: Prepared<'_>) -> Result<()>;
}

/// A reducer of elements of type `T`, until it has been used.
struct Typed<T, R>(Option<R>, PhantomData<fn(T)>);

impl<T, R: Reducer<T>> OwnFold for Typed<T, R> {
    fn run(&mut self, comm: &Communicator, prepared: Prepared<'_>) -> Result<()> {
        let Some(reducer) = self.0.take() else { return Ok(()) };
        let Prepared { task, guards: _guards } = prepared;
        reducer.lend(comm.rank(), |reduction| {
            let mut task = task;
            task.reduce_with(reduction.0)?;
            task.call = comm.as_batch_step(task.call);
            comm.dispatcher.run(&task)
        })
    }
}

enum Held<'a> {
    Host(RawBufferMut<'a>),
    /// Its owner is told of each use, on the thread that makes it.
    Device(Box<dyn Write + Send + 'a>),
}

impl Held<'_> {
    fn view_mut(&mut self) -> ViewMut<'_> {
        match self {
            Self::Host(buffer) => buffer.view_mut(),
            Self::Device(buffer) => buffer.view_mut(),
        }
    }
}

impl Communicator {
    /// Starts a batch: all-reduces that any thread may add, in any order. They pair across ranks by key, and small
    /// ones are fused. The results have the bits that separate calls would give.
    ///
    /// ```
    /// # use nccl_stub::{Communicator, Config, Op};
    /// # use rayon::prelude::*;
    /// # let comm = Communicator::from_env(Config::new())?;
    /// let mut histograms = vec![vec![0i64; 64]; 200];
    /// let batch = comm.batch();
    /// histograms.par_iter_mut().enumerate().try_for_each(|(feature, histogram)| {
    ///     histogram[feature % 64] += 1;
    ///     batch.all_reduce_in_place(feature, histogram, Op::Sum)
    /// })?;
    /// batch.finish()?;
    /// assert_eq!(histograms[3][3], comm.ranks() as i64);
    /// # Ok::<(), nccl_stub::Error>(())
    /// ```
    ///
    /// A buffer cannot be read before the batch has run:
    ///
    /// ```compile_fail,E0502
    /// # let comm = nccl_stub::Communicator::from_env(nccl_stub::Config::new()).unwrap();
    /// let mut histogram = vec![0i64; 64];
    /// let batch = comm.batch();
    /// batch.all_reduce_in_place(0, &mut histogram, nccl_stub::Op::Sum);
    /// println!("{}", histogram[0]);
    /// ```
    pub fn batch(&self) -> Batch<'_> {
        Batch::new(self)
    }
}

impl<'a> Labelled<'a> {
    /// Starts a [batch](Communicator::batch) with this label. It may outlive the view.
    pub fn batch(&self) -> Batch<'a> {
        Batch::new(self)
    }
}

impl<'a> Batch<'a> {
    fn new(comm: &Communicator) -> Self {
        Self { comm: comm.view(), entries: Mutex::default(), is_finished: false }
    }

    /// Checks the arguments, and adds an [in-place all-reduce](Communicator::all_reduce_in_place) under `key`.
    ///
    /// A closure or a kernel is called by the thread that finishes the batch, in a collective of its own. Only built-in
    /// operators are fused.
    pub fn all_reduce_in_place<B>(
        &self,
        key: impl Into<Key>,
        buffer: &'a mut B,
        op: impl Reducer<B::Element> + Send + 'a,
    ) -> Result<()>
    where
        B: BufferMut + Send + ?Sized,
    {
        let Key(key) = key.into();
        let built_in = op.built_in();
        let lane = lane_of(&op);
        let mut check = || {
            let mut prepared = Prepared::in_place(Operation::AllReduce, self.comm.world(), buffer.view_mut(), 0)?;
            let task = &mut prepared.task;
            task.call = task.call.flattened(lane);
            match built_in {
                Some(op) => task.reduce_with(Reduction::BuiltIn(op))?,
                None => task.call = task.call.with_operator(Operator::Closure),
            }
            self.comm.dispatcher.admit(task).map(|()| (task.call, task.on_device()))
        };
        let (call, on_device) = check().map_err(|error| error.context(&key))?;
        let fold = built_in.map_or_else(|| Fold::Own(Box::new(Typed(Some(op), PhantomData))), Fold::BuiltIn);
        let buffer = if on_device { Held::Device(Box::new(buffer)) } else { Held::Host(RawBufferMut::of(buffer)) };
        lock(&self.entries).push(Entry { key, call, fold, buffer });
        Ok(())
    }

    /// Runs the batch, as one collective. Every rank finishes its batch, even an empty one.
    ///
    /// A key that was used twice is refused. If the ranks differ in their keys, or in a key's length, type, operator or
    /// kind of memory, the mismatch names the key, and no buffer is changed.
    pub fn finish(mut self) -> Result<()> {
        self.is_finished = true;
        let mut entries = std::mem::take(&mut *lock(&self.entries));
        self.comm.run_batch(&mut entries)
    }
}

fn lane_of<T, R: Reducer<T>>(_: &R) -> Option<DataType> {
    R::LANE
}

impl Drop for Batch<'_> {
    fn drop(&mut self) {
        if !lock(&self.entries).is_empty() {
            let reason =
                if std::thread::panicking() { "it panicked" } else { "it dropped a batch without finishing it" };
            self.comm.abort(reason);
        } else if !self.is_finished {
            self.comm.dispatcher.executor.abandon_call();
        }
    }
}

impl fmt::Debug for Batch<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Batch").field("calls", &lock(&self.entries).len()).finish()
    }
}
