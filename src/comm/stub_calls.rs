//! [`NcclStub`]'s calls on typed device buffers, which supply the pointers, the count, the type and the stream.
#![allow(unsafe_code)]

use std::{fmt, ptr};

use super::buffer::{Buffer, BufferMut};
use super::prepared::Prepared;
use crate::memory::Stream;
use crate::nccl::abi::TypeCode;
use crate::operation::{Operation, World};
use crate::stub::{CommHandle, RawStream, RedOp, Status};
use crate::{DataType, Error, NcclStub, Result, stub};

/// Collects the calls of [`NcclStub::enqueue`]. They have NCCL's names and rules, and check the buffers' lengths.
pub struct Calls<'a> {
    stub: &'a NcclStub,
    calls: Vec<ListedCall<'a>>,
}

/// A checked call that waits in [`Calls`] to be made.
struct ListedCall<'a> {
    prepared: Prepared<'a>,
    /// The operator, if the call is a reduction.
    op: Option<RedOp>,
    comm: &'a CommHandle,
}

impl NcclStub {
    /// Makes the calls that `add` lists as one group, on cudarc's buffers or other device [`Buffer`]s, and returns when
    /// the work is on the buffers' streams. If `add` fails, none is made.
    ///
    /// The buffers are borrowed only until this returns, so no call can be left to start later. A communicator whose
    /// work is not on its stream by the [timeout](crate::Config::timeout) is therefore aborted.
    ///
    /// ```no_run
    /// # #[cfg(feature = "cuda")] {
    /// # use nccl_stub::{Config, NcclStub, stub::RedOp};
    /// let stream = nccl_stub::cuda_context(0)?.new_stream()?;
    /// let stub = NcclStub::new(&Config::new())?;
    /// let comm = stub.comm_init_rank(1, &stub.get_unique_id()?, 0)?;
    /// let mut histogram = stream.alloc_zeros::<i64>(4096)?;
    /// stub.enqueue(|calls| calls.all_reduce_in_place(&mut histogram, RedOp::SUM, &comm))?;
    /// stub.synchronize(&comm, &stream, std::time::Duration::from_secs(60))?;
    /// # }
    /// # Ok::<(), Box<dyn std::error::Error>>(())
    /// ```
    pub fn enqueue<'a>(&'a self, add: impl FnOnce(&mut Calls<'a>) -> Result<()>) -> Result<()> {
        let mut listed = Calls { stub: self, calls: Vec::new() };
        add(&mut listed)?;
        if stub::is_group_open() {
            // NCCL would put the work off until that group ends, when the buffers may be gone.
            return Err(Error::argument("enqueue is a group of its own, and cannot be part of another"));
        }
        let calls = &listed.calls;
        // Unless every communicator is seen to finish launching, any of them might use its buffers after the borrow
        // ends.
        let abort_all = scopeguard::guard((), |()| {
            for call in calls {
                let _ = self.comm_abort(call.comm);
            }
        });
        let launched = self.group(|| {
            for call in calls {
                let _status = call.make(self)?;
            }
            Ok(())
        });
        // A group that failed may still have launched some of its calls, so the wait is needed either way.
        let waited = calls.iter().try_for_each(|call| self.busy_wait(call.comm, self.timeout()));
        if waited.is_ok() {
            scopeguard::ScopeGuard::into_inner(abort_all);
        }
        let _ = launched?;
        waited
    }
}

/// Defines a collective's two methods: one with two buffers, and one in place.
///
/// `with op` gives both an operator, and `at root` a root. Where a line lacks those, `None $(.or(Some($op)))?` expands
/// to `None`, and `0 $(+ $root)?` to 0.
macro_rules! calls {
    ($($(#[$doc:meta])* $operation:ident $name:ident $in_place:ident $(with $op:ident)? $(at $root:ident)?;)*) => {$(
        $(#[$doc])*
        pub fn $name<B, R>(
            &mut self, send: &'a B, recv: &'a mut R, $($op: RedOp,)? $($root: usize,)? comm: &'a CommHandle,
        ) -> Result<()>
        where B: Buffer + ?Sized, R: BufferMut<Element = B::Element> + ?Sized {
            let root = 0 $(+ $root)?;
            let prepared = Prepared::new(Operation::$operation, self.world(comm)?, send.view(), recv.view_mut(), root)?;
            self.push(ListedCall { prepared, op: None $(.or(Some($op)))?, comm })
        }

        #[doc = concat!("[`", stringify!($name), "`](Self::", stringify!($name), ") on one buffer, laid out as for [`Communicator::",
            stringify!($in_place), "`](crate::Communicator::", stringify!($in_place), ").")]
        pub fn $in_place<B: BufferMut + ?Sized>(
            &mut self, buffer: &'a mut B, $($op: RedOp,)? $($root: usize,)? comm: &'a CommHandle,
        ) -> Result<()> {
            let root = 0 $(+ $root)?;
            let prepared = Prepared::in_place(Operation::$operation, self.world(comm)?, buffer.view_mut(), root)?;
            self.push(ListedCall { prepared, op: None $(.or(Some($op)))?, comm })
        }
    )*};
}

impl<'a> Calls<'a> {
    calls! {
        /// Reduces every rank's `send` into every rank's `recv`.
        AllReduce all_reduce all_reduce_in_place with op;
        /// Reduces every rank's `send` into the root's `recv`.
        Reduce reduce reduce_in_place with op at root;
        /// Copies the root's `send` to every rank's `recv`.
        Broadcast broadcast broadcast_in_place at root;
        /// Puts every rank's `send` end to end in every rank's `recv`.
        AllGather all_gather all_gather_in_place;
        /// Reduces `send`, which has a block for each rank, and leaves each rank's block in its `recv`.
        ReduceScatter reduce_scatter reduce_scatter_in_place with op;
    }

    /// Sends `buffer` to `peer`.
    pub fn send<B: Buffer + ?Sized>(&mut self, buffer: &'a B, peer: usize, comm: &'a CommHandle) -> Result<()> {
        let prepared = Prepared::send(self.world(comm)?, buffer.view(), peer)?;
        self.push(ListedCall { prepared, op: None, comm })
    }

    /// Receives `buffer` from `peer`.
    pub fn recv<B: BufferMut + ?Sized>(&mut self, buffer: &'a mut B, peer: usize, comm: &'a CommHandle) -> Result<()> {
        let prepared = Prepared::in_place(Operation::Recv, self.world(comm)?, buffer.view_mut(), peer)?;
        self.push(ListedCall { prepared, op: None, comm })
    }

    fn world(&self, comm: &CommHandle) -> Result<World> {
        Ok(World { rank: self.stub.comm_user_rank(comm)?, ranks: self.stub.comm_count(comm)? })
    }

    /// Adds `call` to the list, unless NCCL could not make it.
    fn push(&mut self, call: ListedCall<'a>) -> Result<()> {
        let task = &call.prepared.task;
        if !task.is_wholly_on_device() {
            return Err(call.refusal("enqueue takes only device buffers: give host buffers to a Communicator"));
        }
        if task.stream == Stream::FOREIGN {
            return Err(call.refusal("a buffer is not of its device's primary context"));
        }
        if call.op.is_some() && call.data_type().is_none() {
            return Err(call.refusal(&format!("NCCL cannot reduce a buffer of {}", task.call.unit())));
        }
        self.calls.push(call);
        Ok(())
    }
}

impl ListedCall<'_> {
    fn refusal(&self, why: &str) -> Error {
        Error::argument(format_args!("{}: {why}", self.prepared.task.operation))
    }

    /// The elements' type, if NCCL has it.
    fn data_type(&self) -> Option<DataType> {
        self.prepared.task.call.unit().data_type.filter(|&data_type| TypeCode::try_from(data_type).is_ok())
    }

    /// Makes the call through the stub's untyped method of the same name.
    fn make(&self, stub: &NcclStub) -> Result<Status> {
        let task = &self.prepared.task;
        let comm = self.comm;
        debug_assert!(task.is_wholly_on_device());
        // Elements of a type that NCCL lacks can still be moved, as bytes.
        let data_type = self.data_type().unwrap_or(DataType::U8);
        let count = task.call.count as usize * task.call.unit().size / data_type.size();
        let send = ptr::with_exposed_provenance_mut(task.send.address());
        let recv = ptr::with_exposed_provenance_mut(task.recv.address());
        let op = self.op.unwrap_or(RedOp::SUM);
        // NCCL launches from a thread of its own, where the per-thread stream would be another stream than the
        // caller's. The legacy default stream gives the same order, since it waits for the per-thread stream and holds
        // it back.
        let stream = if task.stream == Stream::PER_THREAD { Stream::default() } else { task.stream };
        let stream = RawStream(ptr::with_exposed_provenance_mut(stream.0));
        // SAFETY: a task's spans have the lengths that its operation needs, and are valid in its stream's order.
        // `enqueue` keeps them borrowed until the work is on that stream, or the communicator is aborted.
        unsafe {
            match task.operation {
                Operation::AllReduce => stub.all_reduce(send, recv, count, data_type, op, comm, stream),
                Operation::Reduce => stub.reduce(send, recv, count, data_type, op, task.root, comm, stream),
                Operation::Broadcast => stub.broadcast(send, recv, count, data_type, task.root, comm, stream),
                Operation::AllGather => stub.all_gather(send, recv, count, data_type, comm, stream),
                Operation::ReduceScatter => stub.reduce_scatter(send, recv, count, data_type, op, comm, stream),
                Operation::Send => stub.send(send, count, data_type, task.root, comm, stream),
                Operation::Recv => stub.recv(recv, count, data_type, task.root, comm, stream),
                other => Err(Error::argument(format_args!("enqueue has no {other}"))),
            }
        }
    }
}

impl fmt::Debug for Calls<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_list().entries(self.calls.iter().map(|call| call.prepared.task.to_string())).finish()
    }
}
