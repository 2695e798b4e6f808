//! NCCL's C entry points. A test can hide any that [`inner`] does not call.

use std::ffi::{CStr, c_char};
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};

use crate::comm::{Comm, Handle};
use crate::control::{self, refuse};
use crate::operation::{Kind, Operation, Scalar};
use crate::{IN_PROGRESS, INVALID_ARGUMENT, Status, arithmetic, cuda, group, inner};

#[repr(C)]
pub struct Id([[u8; 8]; 16]);

/// The start of `ncclConfig_t`.
#[repr(C)]
pub struct Config {
    size: usize,
    magic: u32,
    version: u32,
    blocking: i32,
}

/// `ncclConfig_t` from NCCL 2.27.
#[repr(C)]
struct NamedConfig {
    _before: [i32; 7],
    max_ctas: i32,
    _between: [usize; 2],
    name: *const c_char,
}

fn count_settings(config: *const Config) {
    // SAFETY: the config is as long as it says, and its name is a C string or null.
    unsafe {
        if config.is_null() || (*config).size < size_of::<NamedConfig>() {
            return;
        }
        let NamedConfig { max_ctas, name, .. } = config.cast::<NamedConfig>().read();
        if !name.is_null() {
            control::count(format!("maxCTAs {max_ctas} for {}", CStr::from_ptr(name).to_string_lossy()).leak());
        }
    }
}

fn is_blocking(config: Option<&Config>, default: bool) -> Status<bool> {
    count_settings(config.map_or(std::ptr::null(), std::ptr::from_ref));
    match config {
        None => Ok(default),
        Some(config) if config.magic != 0xcafe_beef || config.size < 24 => refuse(INVALID_ARGUMENT, "invalid config"),
        Some(config) => Ok(config.version < 21400 || config.blocking != 0),
    }
}

fn init(call: &'static str, slot: &mut Handle, job: u64, place: [i32; 2], device: usize, blocking: bool) -> Status {
    let [rank, ranks] = place;
    if !(0..ranks).contains(&rank) {
        return refuse(INVALID_ARGUMENT, "invalid rank");
    }
    let (handle, comm) = Comm::create(job, rank as usize, ranks as usize, device, blocking);
    *slot = handle;
    inner::ask_for_state(handle)?;
    group::submit(call, Ok((comm, None)))
}

/// Split and shrink answer Success at once, and write the child's handle when they end.
fn divide(
    call: &'static str,
    comm: Handle,
    excluded: &[i32],
    order: [i32; 2],
    child: &'static AtomicUsize,
    config: Option<&Config>,
) -> Status {
    let comm = Comm::ready(comm)?;
    let blocking = is_blocking(config, comm.blocking)?;
    let members: Vec<_> = (0..comm.ranks).filter(|&rank| !excluded.contains(&(rank as i32))).collect();
    child.store(0, SeqCst);
    let [color, key] = order;
    let work = move |comm: &Comm| comm.divide(&members, color, key, blocking).map(|handle| child.store(handle, SeqCst));
    comm.perform(vec![call], work).or_else(|code| if code == IN_PROGRESS { Ok(()) } else { Err(code) })
}

macro_rules! exports {
    ($(fn $name:ident($($argument:ident: $type:ty),*) $body:block)*) => {$(
        #[unsafe(no_mangle)]
        #[allow(unused_unsafe)]
        pub unsafe extern "C" fn $name($($argument: $type),*) -> i32 {
            // SAFETY: callers keep NCCL's contract for their pointers.
            control::enter(stringify!($name)).and_then(|()| unsafe { $body; Ok(()) }).err().unwrap_or(0)
        }
    )*};
}
pub(crate) use exports;

exports! {
    fn ncclGetVersion(version: &mut i32) { *version = control::version() }
    fn ncclGetUniqueId(id: &mut Id) {
        *id = Id([[0; 8]; 16]);
        // With a fixed address every id is the same, so two inits at once collide.
        id.0[0] = std::env::var("NCCL_COMM_ID").map_or_else(|_| control::random(), crate::comm::hash).to_ne_bytes()
    }
    fn ncclCommInitRank(comm: &mut Handle, ranks: i32, id: Id, rank: i32) {
        init("ncclCommInitRank", comm, u64::from_ne_bytes(id.0[0]), [rank, ranks], cuda::current_device()?, true)?
    }
    fn ncclCommInitRankConfig(comm: &mut Handle, ranks: i32, id: Id, rank: i32, config: Option<&Config>) {
        let job = u64::from_ne_bytes(id.0[0]);
        let blocking = is_blocking(config, true)?;
        init("ncclCommInitRankConfig", comm, job, [rank, ranks], cuda::current_device()?, blocking)?
    }
    fn ncclCommInitAll(comms: *mut Handle, ranks: i32, devices: *const i32) {
        cuda::current_device()?;
        let job = control::random();
        group::start();
        for rank in 0..ranks {
            let device = if devices.is_null() { rank } else { *devices.add(rank as usize) };
            let _ = init("ncclCommInitAll", &mut *comms.add(rank as usize), job, [rank, ranks], device as usize, true);
        }
        group::end_implicit()?
    }
    fn ncclCommFinalize(comm: Handle) {
        let flush = |comm: &Comm| {
            comm.flush();
            Ok(())
        };
        Comm::ready(comm)?.perform(vec!["ncclCommFinalize"], flush)?
    }
    fn ncclCommDestroy(handle: Handle) {
        if handle != 0 {
            let comm = Comm::ready(handle)?;
            control::dawdle("ncclCommDestroy", || false)?;
            comm.flush();
            comm.free(handle);
        }
    }
    fn ncclCommAbort(handle: Handle) {
        if handle != 0 {
            Comm::find(handle)?.free(handle);
            control::dawdle("ncclCommAbort", || false)?;
        }
    }
    fn ncclCommGetAsyncError(comm: Handle, state: &mut i32) { *state = Comm::find(comm)?.state.load(SeqCst) }
    fn ncclCommCount(comm: Handle, ranks: &mut i32) { *ranks = Comm::ready(comm)?.ranks as i32 }
    fn ncclCommUserRank(comm: Handle, rank: &mut i32) { *rank = Comm::ready(comm)?.rank as i32 }
    fn ncclCommCuDevice(comm: Handle, device: &mut i32) { *device = Comm::ready(comm)?.device as i32 }
    fn ncclCommSplit(comm: Handle, color: i32, key: i32, child: &'static AtomicUsize, config: Option<&Config>) {
        divide("ncclCommSplit", comm, &[], [color, key], child, config)?
    }
    fn ncclCommShrink(
        comm: Handle, excluded: *const i32, count: i32, child: &'static AtomicUsize, config: Option<&Config>, _flags: i32
    ) {
        if count < 1 {
            return refuse(INVALID_ARGUMENT, "no rank is excluded");
        }
        divide("ncclCommShrink", comm, std::slice::from_raw_parts(excluded, count as usize), [0, 0], child, config)?
    }
    fn ncclRedOpCreatePreMulSum(op: &mut i32, scalar: usize, data_type: i32, residence: i32, comm: Handle) {
        *op = control::random() as i32 & i32::MAX | 0x100;
        let copied = || Scalar::Copied(cuda::read(scalar, arithmetic::size(data_type)));
        Comm::ready(comm)?.scalars.lock().unwrap().insert(*op, if residence == 0 { Scalar::At(scalar) } else { copied() })
    }
    fn ncclRedOpDestroy(op: i32, comm: Handle) {
        Comm::find(comm)?.scalars.lock().unwrap().remove(&op).ok_or(INVALID_ARGUMENT)?
    }
    fn ncclMemAlloc(buffer: &mut usize, len: usize) { *buffer = cuda::allocate(len)? }
    fn ncclMemFree(buffer: usize) { cuda::free(buffer)? }
    fn ncclCommRegister(comm: Handle, buffer: usize, _len: usize, registration: &mut usize) {
        *registration = Comm::ready(comm).map(|_| buffer)?
    }
    fn ncclCommDeregister(comm: Handle, _registration: usize) { Comm::ready(comm)? }
    fn ncclGroupStart() { group::start() }
}

#[unsafe(no_mangle)]
pub extern "C" fn ncclGroupEnd() -> i32 {
    group::end("ncclGroupEnd", control::enter("ncclGroupEnd")).err().unwrap_or(0)
}

macro_rules! operations {
    ($($name:ident $kind:ident($($buffer:ident),*; $(op $op:ident)? $(root $root:ident)?) $buffers:expr;)*) => {$(
        #[unsafe(no_mangle)]
        pub extern "C" fn $name(
            $($buffer: usize,)* count: usize, data_type: i32, $($op: i32,)? $($root: i32,)? comm: Handle, stream: usize,
        ) -> i32 {
            let kind = Kind::$kind;
            // A function that has no such argument gets 0.
            let op = 0 $(+ $op)?;
            let root = 0 $(+ $root)?;
            let operation = Operation { kind, buffers: $buffers, count, data_type, op, root, stream, scalar: None };
            submit(stringify!($name), comm, operation).err().unwrap_or(0)
        }
    )*};
}

pub fn submit(call: &'static str, comm: Handle, operation: Operation) -> Status {
    let comm = control::enter(call).and_then(|()| Comm::ready(comm));
    group::submit(call, comm.and_then(|comm| operation.checked(&comm).map(|operation| (comm, Some(operation)))))
}

operations! {
    ncclAllReduce AllReduce(send, recv; op op) [send, recv];
    ncclReduce Reduce(send, recv; op op root root) [send, recv];
    ncclReduceScatter ReduceScatter(send, recv; op op) [send, recv];
    ncclBroadcast Broadcast(send, recv; root root) [send, recv];
    ncclAllGather AllGather(send, recv;) [send, recv];
    ncclAlltoAll AllToAll(send, recv;) [send, recv];
    ncclGather Gather(send, recv; root root) [send, recv];
    ncclScatter Scatter(send, recv; root root) [send, recv];
    ncclSend Send(send; root peer) [send, 0];
    ncclRecv Recv(recv; root peer) [0, recv];
}

#[unsafe(no_mangle)]
pub extern "C" fn ncclGetErrorString(code: i32) -> *const c_char {
    let texts = [
        c"no error",
        c"unhandled cuda error",
        c"unhandled system error",
        c"internal error",
        c"invalid argument",
        c"invalid usage",
        c"remote error",
        c"in progress",
    ];
    texts.get(code as usize).unwrap_or(&c"unknown result code").as_ptr()
}

#[unsafe(no_mangle)]
pub extern "C" fn ncclGetLastError(_comm: Handle) -> *const c_char {
    control::last_error().as_ptr()
}
