//! The entry points that move data: each becomes a task for the engine, on host or device memory.

use std::ffi::{c_int, c_void};
use std::ptr::{self, NonNull};

use super::arguments::{locate, locate_mut, natural, read_tuning};
use super::comm::Comm;
use super::forwarding::TunedCollective;
use super::launch::Preparation;
use super::library::{self, function};
use super::outcome::{DONE, Failure, Outcome};
use super::owned::{Factor, UserOperator, unknown_operator};
use super::{group, handles};
use crate::DataType;
use crate::cuda::{self, Locator, Place};
use crate::memory::Stream;
use crate::nccl::abi::{BITWISE, CallConfig, OpCode, RawComm, RawStream, RedOp, ResultCode, TypeCode};
use crate::nccl::config::Tuning;
use crate::operation::{Blocks, Extent, Operation, Reduction, Task, Unit, World};
use crate::os::lock;
use crate::reduce::Scalar;

/// The arguments of a collective, a send or a receive, in one shape for all of them.
#[derive(Clone, Copy)]
struct Arguments {
    operation: Operation,
    send: *const c_void,
    recv: *const c_void,
    count: usize,
    data_type: TypeCode,
    op: Option<OpCode>,
    /// The root or the peer, and 0 in a call that has neither.
    root: c_int,
    stream: RawStream,
}

/// The config that a caller gave to a collective, and the entry point to which it gave it.
struct Configured {
    symbol: &'static str,
    tuning: Tuning,
    /// Calls NVIDIA's function `symbol`, at the given address, with the arguments that its signature takes.
    call: unsafe fn(&Arguments, NonNull<c_void>, RawComm, *const CallConfig) -> ResultCode,
}

/// Expands to `$type`. Naming the argument lets a macro repeat the type only where that argument is present.
macro_rules! type_of {
    ($argument:ident: $type:ty) => {
        $type
    };
}

/// Expands to an optional argument if the entry point has it, and otherwise to the default.
macro_rules! given_or {
    ($given:expr, $default:expr) => {
        $given
    };
    ($default:expr) => {
        $default
    };
}

/// Declares each collective and its twin that takes a config. `with op` and `at root` add those arguments.
macro_rules! collectives {
    ($($name:ident $with_config:ident $symbol:literal $operation:ident $(with $op:ident)? $(at $root:ident)?;)*) => {$(
        #[allow(clippy::too_many_arguments, reason = "NCCL's signature")]
        pub(super) unsafe fn $name(
            send: *const c_void, recv: *mut c_void, count: usize, data_type: TypeCode,
            $($op: OpCode,)? $($root: c_int,)? comm: RawComm, stream: RawStream,
        ) -> Outcome {
            let op = given_or!($(Some($op),)? None);
            let root = given_or!($($root,)? 0);
            let arguments = Arguments { operation: Operation::$operation, send, recv, count, data_type, op, root, stream };
            // SAFETY: the caller vouches for the buffers.
            unsafe { arguments.submit(comm, None) }
        }

        #[allow(clippy::too_many_arguments, reason = "NCCL's signature")]
        pub(super) unsafe fn $with_config(
            send: *const c_void, recv: *mut c_void, count: usize, data_type: TypeCode,
            $($op: OpCode,)? $($root: c_int,)? comm: RawComm, stream: RawStream, config: *const CallConfig,
        ) -> Outcome {
            unsafe fn call(
                given: &Arguments, address: NonNull<c_void>, comm: RawComm, config: *const CallConfig,
            ) -> ResultCode {
                $(let $op = given.op.unwrap_or(OpCode::SUM);)?
                $(let $root = given.root;)?
                // SAFETY: this is NCCL's signature, and the caller has vouched for the buffers.
                unsafe {
                    let function = function!(address, fn(
                        *const c_void, *const c_void, usize, TypeCode, $(type_of!($op: OpCode),)?
                        $(type_of!($root: c_int),)? RawComm, RawStream, *const CallConfig
                    ) -> ResultCode);
                    function(given.send, given.recv, given.count, given.data_type, $($op,)? $($root,)? comm, given.stream, config)
                }
            }
            let op = given_or!($(Some($op),)? None);
            let root = given_or!($($root,)? 0);
            let arguments = Arguments { operation: Operation::$operation, send, recv, count, data_type, op, root, stream };
            // SAFETY: the caller vouches for the config and the buffers.
            unsafe {
                match read_tuning(config)? {
                    Some(tuning) => arguments.submit_configured(comm, Configured { symbol: $symbol, tuning, call }),
                    None => $name(send, recv, count, data_type, $($op,)? $($root,)? comm, stream),
                }
            }
        }
    )*};
}

collectives! {
    all_reduce all_reduce_config "ncclAllReduceConfig" AllReduce with op;
    reduce reduce_config "ncclReduceConfig" Reduce with op at root;
    broadcast broadcast_config "ncclBroadcastConfig" Broadcast at root;
    all_gather all_gather_config "ncclAllGatherConfig" AllGather;
    reduce_scatter reduce_scatter_config "ncclReduceScatterConfig" ReduceScatter with op;
    all_to_all all_to_all_config "ncclAlltoAllConfig" AllToAll;
    gather gather_config "ncclGatherConfig" Gather at root;
    scatter scatter_config "ncclScatterConfig" Scatter at root;
}

/// Declares the calls that have one buffer. It is passed as both `send` and `recv`, and the task ignores the side that
/// the operation does not use.
macro_rules! with_one_buffer {
    ($($name:ident $operation:ident $pointer:ty;)*) => {$(
        pub(super) unsafe fn $name(
            buffer: $pointer, count: usize, data_type: TypeCode, root: c_int, comm: RawComm, stream: RawStream,
        ) -> Outcome {
            let operation = Operation::$operation;
            let arguments = Arguments { operation, send: buffer, recv: buffer, count, data_type, op: None, root, stream };
            // SAFETY: the caller vouches for the buffer.
            unsafe { arguments.submit(comm, None) }
        }
    )*};
}

with_one_buffer! {
    bcast Broadcast *mut c_void;
    send Send *const c_void;
    recv Recv *mut c_void;
}

impl Arguments {
    /// One copy of [`submit`](Self::submit) serves all the calls that have a config.
    ///
    /// # Safety
    /// As for [`submit`](Self::submit).
    #[inline(never)]
    unsafe fn submit_configured(self, handle: RawComm, configured: Configured) -> Outcome {
        // SAFETY: the caller's promise.
        unsafe { self.submit(handle, Some(configured)) }
    }

    /// Checks the call and builds its task. Then runs the task at once, or adds it to a group.
    ///
    /// # Safety
    /// The buffers that this rank uses are null, or valid until the work is done.
    #[inline(always)]
    unsafe fn submit(self, handle: RawComm, configured: Option<Configured>) -> Outcome {
        let comm = handles::borrow(handle)?;
        let executor = comm.working_executor()?;
        let world = executor.engine.world();
        let data_type = DataType::try_from(self.data_type)?;
        let root = natural("the root or peer", self.root)?;
        let mut preparation = Preparation::default();
        // SAFETY: the caller's promise.
        let buffers = unsafe { self.buffers(world, data_type, &mut preparation) }?;
        let reduction = match self.op {
            Some(op) => reduction(op, &comm, data_type, &mut preparation)?,
            None => Reduction::None,
        };
        let unit = self.unit(data_type, &preparation)?;
        // A task is large, so it is made here and from then on only borrowed.
        let mut task = Task::new(self.operation, world, unit, buffers, root)?;
        self.complete(&mut task, reduction, &preparation)?;
        if let Some(nccl) = comm.nccl() {
            preparation.is_on_nccl = nccl.carries(&task)?;
        }
        if let Some(configured) = configured {
            preparation.tuned = self.tuned(configured, &comm, &preparation)?;
        }
        if self.count == 0 && !task.is_point_to_point() {
            return DONE;
        }
        // The common case, a lone blocking collective on host memory, runs here and allocates nothing.
        if comm.options.is_blocking
            && !group::is_open()
            && !task.is_point_to_point()
            && !task.on_device()
            && preparation.is_empty()
        {
            let may_race = true;
            let outcome = executor.call(
                &task,
                may_race,
                #[inline(always)]
                || executor.run(&task),
            );
            return match outcome {
                Ok(()) => DONE,
                Err(error) => Err(comm.note(error.into())),
            };
        }
        enqueue(handle, task, preparation)
    }

    /// Makes spans of the two buffers, and notes in `preparation` if one of them is pinned.
    ///
    /// # Safety
    /// As for [`submit`](Self::submit).
    #[inline(always)]
    unsafe fn buffers(
        &self,
        world: World,
        data_type: DataType,
        preparation: &mut Preparation,
    ) -> Outcome<Blocks<'static>> {
        let description = self.operation.describe();
        let locator = Locator::new();
        let send_len = self.len_in_bytes(description.send, world, data_type);
        let recv_len = self.len_in_bytes(description.recv, world, data_type);
        let Some((send_len, recv_len)) = send_len.zip(recv_len) else {
            // The braces make a copy, so that the arguments can stay in registers.
            return Err(Failure::argument(format_args!("the count is {}: no buffer is that long", { self.count })));
        };
        // SAFETY: the caller vouches for a buffer that is used, and a null one is refused before use.
        let (send, send_place) = unsafe { locate(locator, self.send, send_len) };
        // SAFETY: as for the send buffer.
        let (recv, recv_place) = unsafe { locate_mut(locator, self.recv.cast_mut(), recv_len) };
        preparation.pinned = if recv_place == Place::Pinned {
            Some(*recv)
        } else if send_place == Place::Pinned {
            Some(send)
        } else {
            None
        };
        Ok(Blocks { send, recv })
    }

    /// The length of a buffer that holds `count` elements, once or for each rank. `None` if no buffer can be that long.
    #[inline(always)]
    fn len_in_bytes(&self, extent: Extent, world: World, data_type: DataType) -> Option<usize> {
        let blocks = if extent.is_per_rank() { world.ranks } else { 1 };
        self.count.checked_mul(data_type.size() * blocks).filter(|&len| len <= isize::MAX as usize)
    }

    /// The type of the task's elements. A custom reducer has elements of its own size, whatever the data type.
    #[inline(always)]
    fn unit(&self, data_type: DataType, preparation: &Preparation) -> Outcome<Unit> {
        let Some(custom) = &preparation.custom else { return Ok(data_type.into()) };
        let size = custom.element_size;
        let bytes = self.count * data_type.size();
        if !bytes.is_multiple_of(size) {
            return Err(Failure::argument(format_args!(
                "{bytes} bytes are not whole elements of the reducer's {size}"
            )));
        }
        Ok(Unit { data_type: None, size })
    }

    /// Gives the task its stream and its operator, and refuses what only C callers can get wrong.
    #[inline(always)]
    fn complete<'a>(&self, task: &mut Task<'a>, reduction: Reduction<'a>, preparation: &Preparation) -> Outcome<()> {
        if task.send.address() == 0 || task.recv.address() == 0 {
            let role = if task.send.address() == 0 { "send" } else { "receive" };
            return Err(Failure::argument(format_args!("the {role} buffer is null")));
        }
        task.stream = Stream(self.stream.0.expose_provenance());
        task.reduce_with(reduction)?;
        if preparation.pinned.is_some() {
            cuda::refuse_capture(task.stream, "it uses host memory").map_err(Failure::as_usage)?;
        }
        Ok(())
    }

    /// Prepares the call of NCCL's entry point that takes a config. A config only tunes kernels, so it is dropped where
    /// there are none to tune. But a config that asks for an event cannot be dropped, and the call is then refused.
    fn tuned(
        self,
        configured: Configured,
        comm: &Comm,
        preparation: &Preparation,
    ) -> Outcome<Option<Box<TunedCollective>>> {
        let Configured { symbol, tuning, call } = configured;
        let function = if preparation.is_on_nccl {
            library::address_for(comm.forwarding()?, symbol)
        } else {
            Err(Failure::unsupported("an event for a call that the CPU engine runs"))
        };
        let function = match function {
            Ok(function) => function,
            Err(Failure { code, error }) if tuning.has_launch_event() => {
                return Err(Failure { code, error: error.context("launchCompletionEvent") });
            }
            Err(_) => return Ok(None),
        };
        let call = move |function, scaled_sum: Option<OpCode>, comm, stream, config| {
            // SAFETY: the function has that symbol, and the caller has vouched for the buffers.
            unsafe { call(&Self { op: scaled_sum.or(self.op), stream, ..self }, function, comm, config) }
        };
        Ok(Some(Box::new(TunedCollective { symbol, function, tuning, call: Box::new(call) })))
    }
}

/// The reduction that `op` stands for. A custom one is valid only for as long as `preparation` is kept.
#[inline(always)]
fn reduction(
    op: OpCode,
    comm: &Comm,
    data_type: DataType,
    preparation: &mut Preparation,
) -> Outcome<Reduction<'static>> {
    match RedOp(op.0).built_in() {
        Some(op) => Ok(Reduction::BuiltIn(op)),
        None => other_reduction(op, comm, data_type, preparation),
    }
}

/// The reduction for an `op` that NCCL does not have built in: a bitwise operator, or one that the caller has made.
fn other_reduction(
    op: OpCode,
    comm: &Comm,
    data_type: DataType,
    preparation: &mut Preparation,
) -> Outcome<Reduction<'static>> {
    if let Some(&(_, bitwise)) = BITWISE.iter().find(|(code, _)| *code == op) {
        return Ok(Reduction::BuiltIn(bitwise));
    }
    let operator = lock(&comm.resources).operators.get(&op.0).cloned();
    Ok(match operator.ok_or_else(|| unknown_operator(op))? {
        UserOperator::PreMulSum { data_type: own_type, .. } if own_type != data_type => {
            return Err(Failure::argument(format_args!("the operator was made for {own_type}, not {data_type}")));
        }
        UserOperator::PreMulSum { factor: Factor::Value(scalar), .. } => Reduction::PreMulSum(scalar),
        UserOperator::PreMulSum { factor: Factor::Address(address), .. } => {
            let scalar = ptr::with_exposed_provenance(address);
            // SAFETY: whoever made the operator vouched for its scalar.
            let (factor, _place) = unsafe { locate(Locator::new(), scalar, data_type.size()) };
            preparation.factor = Some(factor);
            // The factor is read when the task runs, and then replaces this placeholder.
            Reduction::PreMulSum(Scalar::default())
        }
        UserOperator::Custom(custom) => {
            let combine = &raw const *custom.combine;
            preparation.custom = Some(custom);
            // SAFETY: the preparation owns the closure, and goes wherever the task goes.
            Reduction::Closure(unsafe { &*combine })
        }
    })
}

/// Adds the task to the thread's open group, or with none open, launches it as a group of one.
#[inline(never)]
fn enqueue(handle: RawComm, task: Task<'static>, preparation: Preparation) -> Outcome {
    let comm = handles::find(handle)?;
    group::submit(|calls| calls.transfers_of(comm).push(task, preparation))
}
