//! Devices, and the stack of contexts that each thread has.

use std::cell::RefCell;
use std::ffi::c_void;
use std::sync::atomic::{AtomicIsize, AtomicU32, AtomicUsize, Ordering::SeqCst};

use crate::{INVALID_CONTEXT, INVALID_DEVICE, NO_DEVICE, NOT_INITIALIZED, Status, require, setting, stream};

/// A context's handle: a serial number, which is 1 for a primary context, then a byte for the device.
pub type Context = usize;

static DEVICES: AtomicU32 = AtomicU32::new(0);
static NEXT_SERIAL: AtomicUsize = AtomicUsize::new(2);
static RETAINED: AtomicIsize = AtomicIsize::new(0);

thread_local! {
    static STACK: RefCell<Vec<Context>> = const { RefCell::new(Vec::new()) };
}

pub fn devices() -> Status<u32> {
    let count = DEVICES.load(SeqCst);
    require(count > 0, NOT_INITIALIZED)?;
    Ok(count)
}

pub fn current() -> Status<Context> {
    devices()?;
    STACK.with_borrow(|stack| stack.last().copied()).ok_or(INVALID_CONTEXT)
}

pub fn device_of(context: Context) -> u32 {
    context as u32 & 0xff
}

fn checked(device: u32) -> Status<u32> {
    require(device < devices()?, INVALID_DEVICE)?;
    Ok(device)
}

/// How many retains of primary contexts have not been released.
#[unsafe(no_mangle)]
pub extern "C" fn fakeCudaRetained() -> isize {
    RETAINED.load(SeqCst)
}

exports! {
    fn cuInit(_flags: u32) {
        DEVICES.store(setting("FAKE_CUDA_DEVICES", 16), SeqCst);
        devices().map_err(|_| NO_DEVICE)?
    }
    fn cuDeviceGetCount(count: *mut u32) { *count = devices()? }
    fn cuDeviceGet(device: *mut u32, ordinal: u32) { *device = checked(ordinal)? }
    fn cuDeviceGetName(name: *mut u8, len: u32, device: u32) {
        let text = format!("Fake GPU {}\0", checked(device)?);
        name.copy_from(text.as_ptr(), text.len().min(len as usize))
    }
    fn cuDeviceGetUuid_v2(uuid: *mut [u8; 16], device: u32) { *uuid = [checked(device)? as u8 + 1; 16] }
    fn cuDeviceGetAttribute(value: *mut u32, attribute: u32, device: u32) {
        const COMPUTE_CAPABILITY_MAJOR: u32 = 75;
        const MEMORY_POOLS_SUPPORTED: u32 = 115;
        const CAN_USE_64_BIT_STREAM_MEM_OPS: u32 = 122;
        checked(device)?;
        *value = match attribute {
            COMPUTE_CAPABILITY_MAJOR => setting("FAKE_CUDA_MAJOR", 9),
            MEMORY_POOLS_SUPPORTED => 1,
            CAN_USE_64_BIT_STREAM_MEM_OPS => setting("FAKE_CUDA_MEM_OPS", 1),
            _ => 0,
        }
    }
    fn cuDevicePrimaryCtxRetain(context: *mut Context, device: u32) {
        *context = 1 << 8 | checked(device)? as usize;
        RETAINED.fetch_add(1, SeqCst)
    }
    fn cuDevicePrimaryCtxRelease_v2(_device: u32) { RETAINED.fetch_sub(1, SeqCst) }
    fn cuCtxCreate_v4(context: *mut Context, _parameters: *mut c_void, _flags: u32, device: u32) {
        *context = NEXT_SERIAL.fetch_add(1, SeqCst) << 8 | checked(device)? as usize;
        STACK.with_borrow_mut(|stack| stack.push(*context))
    }
    fn cuCtxDestroy_v2(context: Context) { STACK.with_borrow_mut(|stack| stack.pop_if(|top| *top == context)) }
    fn cuCtxGetCurrent(context: *mut Context) {
        devices()?;
        *context = current().unwrap_or(0)
    }
    fn cuCtxSetCurrent(context: Context) {
        STACK.with_borrow_mut(|stack| {
            stack.pop();
            if context != 0 {
                stack.push(context);
            }
        })
    }
    fn cuCtxPushCurrent_v2(context: Context) {
        require(context != 0, INVALID_CONTEXT)?;
        STACK.with_borrow_mut(|stack| stack.push(context))
    }
    fn cuCtxPopCurrent_v2(context: *mut Context) { *context = STACK.with_borrow_mut(Vec::pop).ok_or(INVALID_CONTEXT)? }
    fn cuCtxGetDevice(device: *mut u32) { *device = device_of(current()?) }
    fn cuCtxSynchronize() { stream::finish_all(current()?) }
}
