//! Device and pinned memory, and the copies between them.

use std::collections::BTreeMap;
use std::sync::{Mutex, RwLock};

use crate::capture::permit_unsafe_call;
use crate::device::{current, device_of, devices};
use crate::stream::{Handle, Stream, finish_all};
use crate::{INVALID_VALUE, Status, require};

/// Added to a host address, this gives a device address: one that no process can map.
pub const ON_DEVICE: usize = 1 << 54;

struct Block {
    len: usize,
    device: u32,
    /// Empty if the block's owner has registered or mapped it.
    _memory: Vec<u128>,
}

static BLOCKS: RwLock<BTreeMap<usize, Block>> = RwLock::new(BTreeMap::new());
/// What tests want called before a copy, by the address that the copy reads or writes.
static HOOKS: Mutex<BTreeMap<usize, extern "C" fn()>> = Mutex::new(BTreeMap::new());

fn allocate(len: usize, tag: usize) -> Status<usize> {
    // Every byte is junk, and the wide elements give the block the alignment of any type.
    let mut memory = vec![u128::from_ne_bytes([0xa5; 16]); len / 16 + 1];
    let address = memory.as_mut_ptr().expose_provenance() | tag;
    let block = Block { len, device: device_of(current()?), _memory: memory };
    BLOCKS.write().unwrap().insert(address, block);
    Ok(address)
}

/// Takes in memory that the caller keeps.
pub fn adopt(address: usize, len: usize) -> Status {
    let block = Block { len, device: device_of(current()?), _memory: Vec::new() };
    BLOCKS.write().unwrap().insert(address, block);
    Ok(())
}

pub fn forget(address: usize) -> Status {
    BLOCKS.write().unwrap().remove(&address).map(drop).ok_or(INVALID_VALUE)
}

/// As the driver does, waits for the whole device first.
fn free(address: usize) -> Status {
    finish_all(current()?);
    forget(address)
}

/// The device of the block that holds all `len` bytes at `address`.
fn owner(address: usize, len: usize) -> Option<u32> {
    let blocks = BLOCKS.read().unwrap();
    let (start, block) = blocks.range(..=address).next_back()?;
    (address + len <= start + block.len).then_some(block.device)
}

pub fn is_pinned(address: usize, len: usize) -> bool {
    address & ON_DEVICE == 0 && owner(address, len).is_some()
}

/// The host's way to `len` bytes of device or host memory, for work that is running on a stream.
#[unsafe(no_mangle)]
pub extern "C" fn fakeCudaReach(address: usize, len: usize) -> *mut u8 {
    if address & ON_DEVICE != 0 && len > 0 && owner(address, len).is_none() {
        eprintln!("fake CUDA: a stream used {len} bytes at {address:#x}, which are not allocated");
        std::process::abort();
    }
    std::ptr::with_exposed_provenance_mut(address & !ON_DEVICE)
}

/// How many bytes are allocated on devices or, with `pinned`, locked on the host.
#[unsafe(no_mangle)]
pub extern "C" fn fakeCudaBytes(pinned: bool) -> usize {
    let blocks = BLOCKS.read().unwrap();
    blocks.iter().filter(|(start, _)| (*start & ON_DEVICE == 0) == pinned).map(|(_, block)| block.len).sum()
}

/// Has the stream call `hook` just before it runs the next copy to or from `address`.
#[unsafe(no_mangle)]
pub extern "C" fn fakeCudaBeforeCopy(address: usize, hook: extern "C" fn()) {
    HOOKS.lock().unwrap().insert(address, hook);
}

/// Pageable memory is read before this returns, or written before it returns. The rest is asynchronous.
unsafe fn copy(to: usize, from: usize, len: usize, stream: Handle) -> Status {
    let stream = Stream::find(stream)?;
    if len == 0 {
        return Ok(());
    }
    let [to_pageable, from_pageable] = [to, from].map(|address| owner(address, len).is_none());
    // A device address that lies in no block is an error, and not pageable memory.
    require(!to_pageable || to & ON_DEVICE == 0, INVALID_VALUE)?;
    require(!from_pageable || from & ON_DEVICE == 0, INVALID_VALUE)?;
    let early = if from_pageable {
        // SAFETY: the caller vouches for pageable memory.
        Some(unsafe { std::slice::from_raw_parts(fakeCudaReach(from, len), len).to_vec() })
    } else {
        None
    };
    let done = stream.push(move || {
        let hooks = [to, from].map(|address| HOOKS.lock().unwrap().remove(&address));
        for hook in hooks.into_iter().flatten() {
            hook();
        }
        assert!(from_pageable || owner(from, len).is_some(), "the source of a copy was released too early");
        assert!(to_pageable || owner(to, len).is_some(), "the target of a copy was released too early");
        let from = match &early {
            Some(bytes) => bytes.as_ptr(),
            None => fakeCudaReach(from, len).cast_const(),
        };
        // SAFETY: both ends have just been checked, or are the caller's, who is waiting.
        unsafe { fakeCudaReach(to, len).copy_from(from, len) }
    });
    if to_pageable {
        done.wait();
    }
    Ok(())
}

exports! {
    fn cuMemAlloc_v2(address: *mut usize, len: usize) {
        require(len > 0, INVALID_VALUE)?;
        permit_unsafe_call()?;
        *address = allocate(len, ON_DEVICE)?
    }
    fn cuMemFree_v2(address: usize) { free(address)? }
    fn cuMemAllocAsync(address: *mut usize, len: usize, _stream: Handle) {
        *address = if len == 0 { 0 } else { allocate(len, ON_DEVICE)? }
    }
    fn cuMemFreeAsync(address: usize, stream: Handle) {
        Stream::find(stream)?.push(move || assert!(address == 0 || forget(address).is_ok(), "a double free"))
    }
    fn cuMemHostAlloc(address: *mut usize, len: usize, _flags: u32) { *address = allocate(len, 0)? }
    fn cuMemFreeHost(address: usize) { free(address)? }
    fn cuMemHostRegister_v2(address: usize, len: usize, _flags: u32) {
        permit_unsafe_call()?;
        adopt(address, len)?
    }
    fn cuMemHostGetDevicePointer_v2(on_device: *mut usize, address: usize, _flags: u32) {
        require(is_pinned(address, 1), INVALID_VALUE)?;
        *on_device = address
    }
    fn cuMemHostUnregister(address: usize) { free(address)? }
    fn cuMemcpyAsync(to: usize, from: usize, len: usize, stream: Handle) { copy(to, from, len, stream)? }
    fn cuMemcpyHtoDAsync_v2(to: usize, from: usize, len: usize, stream: Handle) { copy(to, from, len, stream)? }
    fn cuMemcpyDtoHAsync_v2(to: usize, from: usize, len: usize, stream: Handle) { copy(to, from, len, stream)? }
    fn cuMemcpyDtoDAsync_v2(to: usize, from: usize, len: usize, stream: Handle) { copy(to, from, len, stream)? }
    fn cuMemcpyHtoD_v2(to: usize, from: usize, len: usize) {
        copy(to, from, len, 0)?;
        Stream::find(0)?.push(|| ()).wait()
    }
    fn cuMemcpyDtoH_v2(to: usize, from: usize, len: usize) {
        copy(to, from, len, 0)?;
        Stream::find(0)?.push(|| ()).wait()
    }
    fn cuMemsetD8Async(address: usize, value: u8, len: usize, stream: Handle) {
        Stream::find(stream)?.push(move || fakeCudaReach(address, len).write_bytes(value, len))
    }
    fn cuPointerGetAttributes(count: u32, attributes: *const u32, values: *const *mut i32, address: usize) {
        const MEMORY_TYPE: u32 = 2;
        const DEVICE_ORDINAL: u32 = 9;
        const HOST_MEMORY: i32 = 1;
        const DEVICE_MEMORY: i32 = 2;
        devices()?;
        let device = owner(address, 1);
        for index in 0..count as usize {
            **values.add(index) = match *attributes.add(index) {
                MEMORY_TYPE if device.is_none() => 0,
                MEMORY_TYPE if address & ON_DEVICE == 0 => HOST_MEMORY,
                MEMORY_TYPE => DEVICE_MEMORY,
                DEVICE_ORDINAL => device.map_or(-2, |device| device as i32),
                _ => return Err(INVALID_VALUE),
            }
        }
    }
}
