//! Modules and launches. The only kernel is nccl-stub's, which `kernel.c` compiles for the host.

use std::ffi::{CStr, c_char};
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};

use crate::capture::permit_unsafe_call;
use crate::device::{Context, current};
use crate::stream::{Handle, Stream, finish_all};
use crate::{INVALID_HANDLE, INVALID_VALUE, NOT_SUPPORTED, require, setting};

unsafe extern "C" {
    safe fn fake_job_bytes() -> usize;
    fn fake_run_job(job: *mut u64);
}

static LAUNCHES: AtomicUsize = AtomicUsize::new(0);

/// How many kernels this process has put on streams or into graphs.
#[unsafe(no_mangle)]
pub extern "C" fn fakeCudaLaunches() -> usize {
    LAUNCHES.load(SeqCst)
}

exports! {
    // A module's handle, and its function's, is its context's. Loading waits for the whole device, as the driver's may.
    fn cuModuleLoadData(module: *mut Context, text: *const c_char) {
        require(setting("FAKE_CUDA_KERNELS", 1) == 1, NOT_SUPPORTED)?;
        permit_unsafe_call()?;
        require(CStr::from_ptr(text).to_string_lossy().contains(".entry fold("), INVALID_VALUE)?;
        *module = current()?;
        finish_all(*module)
    }
    fn cuModuleGetFunction(function: *mut Context, module: Context, name: *const c_char) {
        require(CStr::from_ptr(name) == c"fold", INVALID_VALUE)?;
        *function = module
    }
    fn cuModuleUnload(module: Context) { finish_all(module) }
    fn cuLaunchKernel(
        function: Context, blocks: u32, _y: u32, _z: u32, threads: u32, _height: u32, _depth: u32, _shared: u32,
        stream: Handle, arguments: *const *const u64, _extra: usize
    ) {
        let stream = Stream::find(stream)?;
        require(function == current()? && function == stream.context, INVALID_HANDLE)?;
        require(blocks > 0 && threads > 0, INVALID_VALUE)?;
        let job = std::slice::from_raw_parts(*arguments, fake_job_bytes() / size_of::<u64>()).to_vec();
        LAUNCHES.fetch_add(1, SeqCst);
        stream.push(move || fake_run_job(job.clone().as_mut_ptr()))
    }
}
