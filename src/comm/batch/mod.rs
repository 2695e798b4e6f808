//! All-reduces that many threads add in any order, and that run together, paired by key.

mod key;
mod run;

use std::fmt;
use std::marker::PhantomData;
use std::sync::Mutex;

pub use self::key::Key;
use self::key::KeyValue;
use super::buffer::sealed::Write;
use super::buffer::{BufferMut, ViewMut};
use super::prepared::Prepared;
use super::{Communicator, Labelled, RawBufferMut, Reducer};
use crate::operation::{Call, Operation, Operator, Reduction};
use crate::os::lock;
use crate::{Op, Result};

/// Collects all-reduces from any number of threads, for [`Communicator::batch`].
///
/// The buffers stay borrowed until [`finish`](Self::finish). Dropping a batch whose calls have not run fails the
/// communicator, since their buffers would otherwise pass for totals. Dropping an empty batch abandons it: this rank's
/// later calls are then a mismatch with those of any rank that has not abandoned its own batch.
#[must_use = "a batch runs when it is finished"]
pub struct Batch<'a> {
    /// A view, so that a batch can outlive the labelled one that it was made from.
    comm: Communicator,
    entries: Mutex<Vec<BatchEntry<'a>>>,
    is_finished: bool,
}

/// One all-reduce that has been added to a batch.
struct BatchEntry<'a> {
    key: KeyValue,
    /// The fingerprint that this all-reduce would have as a call of its own.
    call: Call,
    reducer: EntryReducer<'a>,
    buffer: EntryBuffer<'a>,
}

enum EntryReducer<'a> {
    BuiltIn(Op),
    /// The caller's closure or kernel.
    Custom(Box<dyn UntypedReducer + Send + 'a>),
}

/// A caller's reducer without its element type, so that entries of different types fit in one list.
trait UntypedReducer {
    /// Runs the all-reduce `prepared` with this reducer, as a step of a batch. This uses the reducer up.
    fn run(&mut self, comm: &Communicator, prepared: Prepared<'_>) -> Result<()>;
}

/// A caller's reducer of elements of type `T`.
struct TypedReducer<T, R> {
    /// `None` once the reducer has run.
    reducer: Option<R>,
    element: PhantomData<fn(T)>,
}

impl<T, R: Reducer<T>> UntypedReducer for TypedReducer<T, R> {
    fn run(&mut self, comm: &Communicator, prepared: Prepared<'_>) -> Result<()> {
        debug_assert!(self.reducer.is_some(), "an entry runs once");
        let Some(reducer) = self.reducer.take() else { return Ok(()) };
        let Prepared { task, guards: _guards } = prepared;
        reducer.with_erased(comm.rank(), |erased| {
            let mut task = task;
            task.reduce_with(erased.reduction)?;
            task.call = comm.as_batch_step(task.call);
            comm.dispatcher.run(&task)
        })
    }
}

enum EntryBuffer<'a> {
    /// A host buffer is kept as a bare span, which needs no allocation.
    Host(RawBufferMut<'a>),
    /// A device buffer is kept whole, because its owner must be told of each use on the thread that makes it.
    Device(Box<dyn Write + Send + 'a>),
}

/// What checking a buffer and its reducer has found.
struct CheckedEntry {
    call: Call,
    is_on_device: bool,
}

impl EntryBuffer<'_> {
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
        let CheckedEntry { call, is_on_device } =
            self.check(buffer.view_mut(), &op).map_err(|error| error.context(&key))?;
        let reducer = match op.built_in() {
            Some(built_in) => EntryReducer::BuiltIn(built_in),
            None => EntryReducer::Custom(Box::new(TypedReducer { reducer: Some(op), element: PhantomData })),
        };
        let buffer = if is_on_device {
            EntryBuffer::Device(Box::new(buffer))
        } else {
            EntryBuffer::Host(RawBufferMut::of(buffer))
        };
        lock(&self.entries).push(BatchEntry { key, call, reducer, buffer });
        Ok(())
    }

    /// Makes the checks that an all-reduce of `buffer` would make, so that a bad entry is refused when it is added.
    #[inline]
    fn check<T, R: Reducer<T>>(&self, buffer: ViewMut<'_>, reducer: &R) -> Result<CheckedEntry> {
        let mut prepared = Prepared::in_place(Operation::AllReduce, self.comm.world(), buffer, 0)?;
        let task = &mut prepared.task;
        task.call = task.call.flattened(R::LANE);
        match reducer.built_in() {
            Some(op) => task.reduce_with(Reduction::BuiltIn(op))?,
            None => task.call = task.call.with_operator(Operator::Closure),
        }
        self.comm.dispatcher.admit(task)?;
        Ok(CheckedEntry { call: task.call, is_on_device: task.on_device() })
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
