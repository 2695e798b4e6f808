//! A `libcuda.so.1` for tests: enough of the driver for nccl-stub, and for cudarc's streams and buffers.
//!
//! Streams run on threads, so work really is asynchronous, and can be captured into graphs. Device addresses fault when the host follows
//! them, fresh memory holds junk, and work on memory that is freed or too short ends the process.
//!
//! | Variable | Effect |
//! |---|---|
//! | `FAKE_CUDA_DEVICES` | The number of devices; 16 by default, and with 0 `cuInit` fails |
//! | `FAKE_CUDA_MAJOR` | The compute capability; 9 by default |
//! | `FAKE_CUDA_DELAY_US` | A pause before each piece of a stream's work |
//! | `FAKE_CUDA_ONE_QUEUE` | With 1, a context's streams share a hardware queue, so one that waits holds up the rest |
//! | `FAKE_CUDA_MEM_OPS` | With 0, there are no stream memory operations, as on an old driver |
//! | `FAKE_CUDA_KERNELS` | With 0, no module can be loaded |
//! | `FAKE_CUDA_EXPORTS`, `FAKE_CUDA_IMPORTS` | With 0, no memory can be made for other processes, or none of theirs mapped |
//!
//! nccl-stub's kernel runs from its own source. Tests launch other "kernels" with `cuLaunchHostFunc`, and reach device memory there with `fakeCudaReach`.
#![allow(non_snake_case, clippy::missing_safety_doc, reason = "the names and contracts are the driver's")]

/// Exports functions whose bodies give a [`Status`].
macro_rules! exports {
    ($(fn $name:ident($($argument:ident: $type:ty),*) $body:block)*) => {$(
        #[unsafe(no_mangle)]
        #[allow(unused_unsafe, clippy::redundant_closure_call)]
        pub unsafe extern "C" fn $name($($argument: $type),*) -> u32 {
            // SAFETY: callers keep the driver's contract for their pointers.
            let status: $crate::Status = (|| unsafe { $body; Ok(()) })();
            status.err().unwrap_or(0)
        }
    )*};
}

mod capture;
mod device;
mod flags;
mod kernel;
mod memory;
mod queue;
mod stream;
mod virtual_memory;

use std::ffi::{CStr, c_char};

type Status<T = ()> = Result<T, u32>;

const INVALID_VALUE: u32 = 1;
const NOT_INITIALIZED: u32 = 3;
const NO_DEVICE: u32 = 100;
const INVALID_DEVICE: u32 = 101;
const INVALID_CONTEXT: u32 = 201;
const INVALID_HANDLE: u32 = 400;
const NOT_READY: u32 = 600;
const NOT_SUPPORTED: u32 = 801;
const CAPTURE_UNSUPPORTED: u32 = 900;
const CAPTURE_INVALIDATED: u32 = 901;
const CAPTURE_ISOLATION: u32 = 905;
const CAPTURED_EVENT: u32 = 907;

fn require(condition: bool, code: u32) -> Status {
    if condition { Ok(()) } else { Err(code) }
}

fn setting(name: &str, default: u32) -> u32 {
    std::env::var(name).map_or(default, |value| value.parse().expect(name))
}

/// The name of an error, and its description.
fn describe(code: u32) -> Status<[&'static CStr; 2]> {
    Ok(match code {
        INVALID_VALUE => [c"CUDA_ERROR_INVALID_VALUE", c"invalid argument"],
        NOT_INITIALIZED => [c"CUDA_ERROR_NOT_INITIALIZED", c"not initialised"],
        NO_DEVICE => [c"CUDA_ERROR_NO_DEVICE", c"no device"],
        INVALID_DEVICE => [c"CUDA_ERROR_INVALID_DEVICE", c"invalid device"],
        INVALID_CONTEXT => [c"CUDA_ERROR_INVALID_CONTEXT", c"invalid context"],
        INVALID_HANDLE => [c"CUDA_ERROR_INVALID_HANDLE", c"invalid handle"],
        NOT_READY => [c"CUDA_ERROR_NOT_READY", c"not ready"],
        NOT_SUPPORTED => [c"CUDA_ERROR_NOT_SUPPORTED", c"not supported"],
        CAPTURE_UNSUPPORTED => [c"CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED", c"not permitted during a capture"],
        CAPTURE_INVALIDATED => [c"CUDA_ERROR_STREAM_CAPTURE_INVALIDATED", c"the capture was spoiled"],
        CAPTURE_ISOLATION => [c"CUDA_ERROR_STREAM_CAPTURE_ISOLATION", c"a dependency crosses the capture's bounds"],
        CAPTURED_EVENT => [c"CUDA_ERROR_CAPTURED_EVENT", c"the event was recorded in a capture"],
        _ => return Err(INVALID_VALUE),
    })
}

exports! {
    fn cuGetErrorName(code: u32, text: *mut *const c_char) { *text = describe(code)?[0].as_ptr() }
    fn cuGetErrorString(code: u32, text: *mut *const c_char) { *text = describe(code)?[1].as_ptr() }
    fn cuDriverGetVersion(version: *mut i32) { *version = 13000 }
}
