//! The entry points that move data: each becomes a task for the engine, on host or device memory.

use std::ffi::{c_int, c_void};
use std::sync::Arc;

use super::arguments::{check_call_config, locate, locate_mut, natural};
use super::comm::Comm;
use super::launch::{Preparation, Transfers};
use super::outcome::{DONE, Failure, Outcome};
use super::owned::Factor;
use super::{group, handles};
use crate::DataType;
use crate::cuda::{self, Locator, Place};
use crate::memory::Stream;
use crate::nccl::abi::{CallConfig, OpCode, RawComm, RawStream, RedOp, TypeCode};
use crate::operation::{Blocks, Extent, Operation, Reduction, Task, World};
use crate::os::lock;
use crate::reduce::Scalar;

/// The arguments of any such call.
struct Arguments {
    operation: Operation,
    send: *const c_void,
    recv: *const c_void,
    count: usize,
    data_type: TypeCode,
    op: Option<OpCode>,
    root: c_int,
    stream: RawStream,
}

/// Declares each collective and its twin that takes a config.
macro_rules! collectives {
    ($($name:ident $with_config:ident $operation:ident $(with $op:ident)? $(at $root:ident)?;)*) => {$(
        #[allow(clippy::too_many_arguments, reason = "NCCL's signature")]
        pub(super) unsafe fn $name(
            send: *const c_void, recv: *mut c_void, count: usize, data_type: TypeCode,
            $($op: OpCode,)? $($root: c_int,)? comm: RawComm, stream: RawStream,
        ) -> Outcome {
            let (op, root) = (None $(.or(Some($op)))?, 0 $(| $root)?);
            let arguments = Arguments { operation: Operation::$operation, send, recv, count, data_type, op, root, stream };
            // SAFETY: the caller vouches for the buffers.
            unsafe { arguments.submit(comm) }
        }

        #[allow(clippy::too_many_arguments, reason = "NCCL's signature")]
        pub(super) unsafe fn $with_config(
            send: *const c_void, recv: *mut c_void, count: usize, data_type: TypeCode,
            $($op: OpCode,)? $($root: c_int,)? comm: RawComm, stream: RawStream, config: *const CallConfig,
        ) -> Outcome {
            // SAFETY: the caller vouches for the config and the buffers.
            unsafe {
                check_call_config(config)?;
                $name(send, recv, count, data_type, $($op,)? $($root,)? comm, stream)
            }
        }
    )*};
}

collectives! {
    all_reduce all_reduce_config AllReduce with op;
    reduce reduce_config Reduce with op at root;
    broadcast broadcast_config Broadcast at root;
    all_gather all_gather_config AllGather;
    reduce_scatter reduce_scatter_config ReduceScatter with op;
    all_to_all all_to_all_config AllToAll;
    gather gather_config Gather at root;
    scatter scatter_config Scatter at root;
}

/// Declares the calls that have one buffer. The task ignores it in whichever role it does not have.
macro_rules! with_one_buffer {
    ($($name:ident $operation:ident $pointer:ty;)*) => {$(
        pub(super) unsafe fn $name(
            buffer: $pointer, count: usize, data_type: TypeCode, root: c_int, comm: RawComm, stream: RawStream,
        ) -> Outcome {
            let (operation, send, recv) = (Operation::$operation, buffer, buffer);
            // SAFETY: the caller vouches for the buffer.
            unsafe { Arguments { operation, send, recv, count, data_type, op: None, root, stream }.submit(comm) }
        }
    )*};
}

with_one_buffer! {
    bcast Broadcast *mut c_void;
    send Send *const c_void;
    recv Recv *mut c_void;
}

impl Arguments {
    /// # Safety
    /// The buffers that this rank uses are null, or valid until the work is done.
    #[inline(always)]
    unsafe fn submit(self, handle: RawComm) -> Outcome {
        let comm = handles::borrow(handle)?;
        let executor = comm.working_executor()?;
        let (world, data_type) = (executor.engine.world(), DataType::try_from(self.data_type)?);
        let root = natural("the root or peer", self.root)?;
        let mut first = Preparation::default();
        // SAFETY: the caller's promise.
        let buffers = unsafe { self.buffers(world, data_type, &mut first) }?;
        // A task is large, so it is made here and from then on only lent.
        let mut task = Task::new(self.operation, world, data_type.into(), buffers, root)?;
        self.complete(&mut task, &comm, data_type, &mut first)?;
        if self.count == 0 && !task.is_point_to_point() {
            return DONE;
        }
        // The common case allocates nothing.
        if comm.is_blocking && !group::is_open() && !task.is_point_to_point() && !task.on_device() && first.is_empty() {
            let outcome = executor.call(
                &task,
                true,
                #[inline(always)]
                || executor.run(&task),
            );
            return outcome.map_or_else(|error| Err(comm.note(error.into())), |()| DONE);
        }
        enqueue(handle, task, first)
    }

    /// # Safety
    /// As for [`submit`](Self::submit).
    #[inline(always)]
    unsafe fn buffers(
        &self,
        world: World,
        data_type: DataType,
        preparation: &mut Preparation,
    ) -> Outcome<Blocks<'static>> {
        let (description, locator) = (self.operation.describe(), Locator::new());
        let len = |extent: Extent| {
            let width = data_type.size() * if extent.is_per_rank() { world.ranks } else { 1 };
            self.count.checked_mul(width).filter(|&len| len <= isize::MAX as usize)
        };
        let Some((sent, received)) = len(description.send).zip(len(description.recv)) else {
            // The braces make a copy, so that the arguments can stay in registers.
            return Err(Failure::argument(format_args!("the count is {}: no buffer is that long", { self.count })));
        };
        // SAFETY: the caller vouches for a buffer that is used, and a null one is refused before use.
        let ((send, send_place), (recv, recv_place)) =
            unsafe { (locate(locator, self.send, sent), locate_mut(locator, self.recv.cast_mut(), received)) };
        preparation.pinned =
            (recv_place == Place::Pinned).then_some(*recv).or((send_place == Place::Pinned).then_some(send));
        Ok(Blocks { send, recv })
    }

    /// Gives the task its stream and its operator, and refuses what only C callers can get wrong.
    #[inline(always)]
    fn complete(
        &self,
        task: &mut Task<'_>,
        comm: &Comm,
        data_type: DataType,
        preparation: &mut Preparation,
    ) -> Outcome<()> {
        if task.send.address() == 0 || task.recv.address() == 0 {
            let role = if task.send.address() == 0 { "send" } else { "receive" };
            return Err(Failure::argument(format_args!("the {role} buffer is null")));
        }
        task.stream = Stream(self.stream.0.expose_provenance());
        if let Some(op) = self.op {
            task.reduce_with(match RedOp(op.0).built_in() {
                Some(op) => Reduction::BuiltIn(op),
                None => match lock(&comm.resources).factor(op, data_type)? {
                    Factor::Now(scalar) => Reduction::PreMulSum(scalar),
                    Factor::Later(address) => {
                        let scalar = std::ptr::with_exposed_provenance(address);
                        // SAFETY: whoever made the operator vouched for its scalar.
                        preparation.factor = Some(unsafe { locate(Locator::new(), scalar, data_type.size()) }.0);
                        Reduction::PreMulSum(Scalar::default())
                    }
                },
            })?;
        }
        if preparation.pinned.is_some() {
            cuda::refuse_capture(task.stream, "it uses host memory").map_err(Failure::as_usage)?;
        }
        Ok(())
    }
}

#[inline(never)]
fn enqueue(handle: RawComm, task: Task<'static>, first: Preparation) -> Outcome {
    let comm = handles::find(handle)?;
    group::submit(|batch| {
        let index = batch.transfers.iter().position(|each| Arc::ptr_eq(&each.comm, &comm)).unwrap_or_else(|| {
            batch.transfers.push(Transfers { comm, tasks: Vec::new(), preparations: Vec::new() });
            batch.transfers.len() - 1
        });
        batch.transfers[index].tasks.push(task);
        batch.transfers[index].preparations.push(first);
    })
}
