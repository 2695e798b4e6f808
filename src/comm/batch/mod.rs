//! All-reduces that many threads add in any order, and that run together, paired by key.

mod key;
mod run;

use std::fmt;
use std::sync::Mutex;

pub use self::key::Key;
use self::key::Name;
use super::buffer::sealed::Write;
use super::buffer::{BufferMut, ViewMut};
use super::prepared::Prepared;
use super::{Communicator, RawBufferMut, Reducer};
use crate::operation::{Call, Operation};
use crate::os::lock;
use crate::{Op, Result};

/// Collects all-reduces from any number of threads, for [`Communicator::batch`].
///
/// Its buffers stay borrowed until [`finish`](Self::finish). Dropping it with calls that have not run fails the
/// communicator, since their buffers would otherwise pass for totals. Dropping it empty abandons it: this rank's
/// later calls are a mismatch with those of any rank that has not abandoned its own.
#[must_use = "a batch runs when it is finished"]
pub struct Batch<'a> {
    comm: &'a Communicator,
    entries: Mutex<Vec<Entry<'a>>>,
    is_finished: bool,
}

struct Entry<'a> {
    key: Name,
    /// The all-reduce that this would be on its own.
    call: Call,
    op: Op,
    buffer: Held<'a>,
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
        Batch { comm: self, entries: Mutex::default(), is_finished: false }
    }
}

impl<'a> Batch<'a> {
    /// Checks the arguments, and adds an [in-place all-reduce](Communicator::all_reduce_in_place) under `key`.
    pub fn all_reduce_in_place<B>(&self, key: impl Into<Key>, buffer: &'a mut B, op: Op) -> Result<()>
    where
        B: BufferMut + Send + ?Sized,
        Op: Reducer<B::Element>,
    {
        let Key(key) = key.into();
        let mut check = || {
            let prepared = Prepared::in_place(Operation::AllReduce, self.comm.world(), buffer.view_mut(), 0)?;
            let task = &prepared.reducing::<B::Element>(op)?.task;
            self.comm.dispatcher.admit(task).map(|()| (task.call, task.on_device()))
        };
        let (call, on_device) = check().map_err(|error| error.context(&key))?;
        let buffer = if on_device { Held::Device(Box::new(buffer)) } else { Held::Host(RawBufferMut::of(buffer)) };
        lock(&self.entries).push(Entry { key, call, op, buffer });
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
