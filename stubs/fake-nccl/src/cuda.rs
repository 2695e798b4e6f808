//! The fake driver, which is loaded at the first init, as NCCL loads the real one.

use std::sync::OnceLock;

use libloading::Library;

use crate::control::refuse;
use crate::{CUDA_ERROR, Status};

type Work = Box<dyn Fn() + Send>;

/// Calls one of the driver's functions, whose arguments all fit a register.
fn call<const N: usize>(name: &str, arguments: [usize; N]) -> Status<usize> {
    static DRIVER: OnceLock<Option<Library>> = OnceLock::new();
    let [a, b, c, d] = std::array::from_fn(|index| arguments.get(index).copied().unwrap_or(0));
    // SAFETY: this module passes each function its own arguments, and spare ones do no harm in the C ABI.
    unsafe {
        let driver = DRIVER.get_or_init(|| Library::new("libcuda.so.1").ok()).as_ref();
        match driver.and_then(|driver| driver.get::<extern "C" fn(usize, usize, usize, usize) -> usize>(name).ok()) {
            Some(function) => Ok(function(a, b, c, d)),
            None => refuse(CUDA_ERROR, "no CUDA driver"),
        }
    }
}

fn checked<const N: usize>(name: &str, arguments: [usize; N]) -> Status {
    if call(name, arguments)? as u32 == 0 { Ok(()) } else { refuse(CUDA_ERROR, &format!("{name} failed")) }
}

/// The value that a function writes through its first argument.
fn output(name: &str, argument: usize) -> Status<usize> {
    let mut value = 0_usize;
    checked(name, [(&raw mut value).expose_provenance(), argument]).map(|()| value)
}

/// The thread's device, which is 0 until it chooses one.
pub fn current_device() -> Status<usize> {
    checked("cuInit", [0])?;
    Ok(output("cuCtxGetDevice", 0).unwrap_or(0))
}

fn on_device<T>(device: usize, work: impl FnOnce() -> Status<T>) -> Status<T> {
    checked("cuCtxPushCurrent_v2", [output("cuDevicePrimaryCtxRetain", device)?])?;
    let result = work();
    output("cuCtxPopCurrent_v2", 0)?;
    checked("cuDevicePrimaryCtxRelease_v2", [device])?;
    result
}

pub fn is_capturing(device: usize, stream: usize) -> Status<bool> {
    // The status, the id and the graph.
    let mut answers = [0_usize; 3];
    let [status, id, graph] = answers.each_mut().map(|answer| std::ptr::from_mut(answer).expose_provenance());
    on_device(device, || checked("cuStreamGetCaptureInfo_v2", [stream, status, id, graph])).map(|()| answers[0] != 0)
}

pub fn launch(device: usize, stream: usize, work: Work) -> Status {
    extern "C" fn run_once(work: *mut Work) {
        // SAFETY: `launch` leaked this box for this one call.
        unsafe { Box::from_raw(work)() }
    }
    extern "C" fn replay(work: *mut Work) {
        // SAFETY: `launch` leaked this box for good.
        unsafe { (*work)() }
    }
    let run = if is_capturing(device, stream)? { replay } else { run_once };
    let work = Box::into_raw(Box::new(work)).expose_provenance();
    on_device(device, || checked("cuLaunchHostFunc", [stream, (run as *const ()).expose_provenance(), work]))
}

pub fn allocate(len: usize) -> Status<usize> {
    on_device(current_device()?, || output("cuMemAlloc_v2", len))
}

pub fn free(address: usize) -> Status {
    on_device(current_device()?, || checked("cuMemFree_v2", [address]))
}

fn reach(address: usize, len: usize) -> *mut u8 {
    std::ptr::with_exposed_provenance_mut(call("fakeCudaReach", [address, len]).unwrap())
}

pub fn read(address: usize, len: usize) -> Vec<u8> {
    // SAFETY: the driver checks device memory, and host memory is the caller's to vouch for.
    if len == 0 { Vec::new() } else { unsafe { std::slice::from_raw_parts(reach(address, len), len) }.to_vec() }
}

pub fn write(address: usize, bytes: &[u8]) {
    // SAFETY: as for `read`.
    unsafe { reach(address, bytes.len()).copy_from(bytes.as_ptr(), bytes.len()) }
}
