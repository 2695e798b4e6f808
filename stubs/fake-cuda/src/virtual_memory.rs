//! The virtual memory calls. An allocation is a file, which lasts as long as any process maps it or has it open.
//!
//! Work that writes to a mapping that may only be read ends the process.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::Write;
use std::os::fd::{AsRawFd, BorrowedFd, IntoRawFd};
use std::ptr;
use std::sync::Mutex;
use std::sync::atomic::{AtomicU64, AtomicUsize, Ordering::SeqCst};

use crate::capture::permit_unsafe_call;
use crate::device::{current, device_of};
use crate::memory::{self, ON_DEVICE};
use crate::{INVALID_HANDLE, INVALID_VALUE, NOT_SUPPORTED, Status, require, setting};

const PAGE: usize = 2 << 20;
const POSIX_FILE_DESCRIPTOR: u32 = 1;

/// A `CUmemLocation`.
#[repr(C)]
pub struct Location {
    kind: u32,
    id: u32,
}

/// A `CUmemAllocationProp`.
#[repr(C)]
pub struct Properties {
    kind: u32,
    handle_types: u32,
    location: Location,
    unused: [u64; 2],
}

/// A `CUmemAccessDesc`.
#[repr(C)]
pub struct Access {
    location: Location,
    protection: u32,
}

struct Reservation {
    len: usize,
    is_mapped: bool,
}

static ALLOCATIONS: Mutex<BTreeMap<u64, File>> = Mutex::new(BTreeMap::new());
static RESERVATIONS: Mutex<BTreeMap<usize, Reservation>> = Mutex::new(BTreeMap::new());
static NEXT_HANDLE: AtomicU64 = AtomicU64::new(1);
static LAST_WRITABLE: AtomicUsize = AtomicUsize::new(0);

impl Location {
    fn check(&self) -> Status {
        const DEVICE: u32 = 1;
        require(self.kind == DEVICE && self.id == device_of(current()?), INVALID_VALUE)
    }
}

fn on_host(address: usize) -> *mut libc::c_void {
    ptr::with_exposed_provenance_mut(address & !ON_DEVICE)
}

fn add_allocation(file: File) -> u64 {
    let handle = NEXT_HANDLE.fetch_add(1, SeqCst);
    ALLOCATIONS.lock().unwrap().insert(handle, file);
    handle
}

fn file_of(handle: u64) -> Status<File> {
    Ok(ALLOCATIONS.lock().unwrap().get(&handle).ok_or(INVALID_HANDLE)?.try_clone().unwrap())
}

fn with_reservation(address: usize, len: usize, action: impl FnOnce(&mut Reservation) -> Status) -> Status {
    let mut reservations = RESERVATIONS.lock().unwrap();
    action(reservations.get_mut(&address).filter(|reservation| reservation.len == len).ok_or(INVALID_VALUE)?)
}

/// The device address of the last mapping that this process made writable.
#[unsafe(no_mangle)]
pub extern "C" fn fakeCudaLastWritable() -> usize {
    LAST_WRITABLE.load(SeqCst)
}

/// How many allocation handles and address reservations this process holds.
#[unsafe(no_mangle)]
pub extern "C" fn fakeCudaVirtualObjects() -> usize {
    ALLOCATIONS.lock().unwrap().len() + RESERVATIONS.lock().unwrap().len()
}

exports! {
    fn cuMemCreate(handle: *mut u64, len: usize, properties: *const Properties, _flags: u64) {
        const PINNED: u32 = 1;
        require(setting("FAKE_CUDA_EXPORTS", 1) == 1, NOT_SUPPORTED).and_then(|()| permit_unsafe_call())?;
        let properties = &*properties;
        properties.location.check()?;
        require(properties.kind == PINNED && properties.handle_types == POSIX_FILE_DESCRIPTOR, INVALID_VALUE)?;
        require(len > 0 && len.is_multiple_of(PAGE), INVALID_VALUE)?;
        let mut file = tempfile::tempfile().unwrap();
        file.write_all(&vec![0xa5; PAGE]).and_then(|()| file.set_len(len as u64)).unwrap();
        *handle = add_allocation(file)
    }
    fn cuMemExportToShareableHandle(descriptor: *mut i32, handle: u64, kind: u32, _flags: u64) {
        require(kind == POSIX_FILE_DESCRIPTOR, INVALID_VALUE)?;
        *descriptor = file_of(handle)?.into_raw_fd()
    }
    fn cuMemImportFromShareableHandle(handle: *mut u64, descriptor: usize, kind: u32) {
        require(setting("FAKE_CUDA_IMPORTS", 1) == 1, NOT_SUPPORTED).and_then(|()| permit_unsafe_call())?;
        require(kind == POSIX_FILE_DESCRIPTOR, INVALID_VALUE)?;
        *handle = add_allocation(BorrowedFd::borrow_raw(descriptor as i32).try_clone_to_owned().unwrap().into())
    }
    fn cuMemRelease(handle: u64) { ALLOCATIONS.lock().unwrap().remove(&handle).ok_or(INVALID_HANDLE)? }
    fn cuMemAddressReserve(address: *mut usize, len: usize, _alignment: usize, _wish: usize, _flags: u64) {
        let start = libc::mmap(ptr::null_mut(), len, libc::PROT_NONE, libc::MAP_PRIVATE | libc::MAP_ANONYMOUS, -1, 0);
        require(start != libc::MAP_FAILED, INVALID_VALUE)?;
        *address = start.expose_provenance() | ON_DEVICE;
        RESERVATIONS.lock().unwrap().insert(*address, Reservation { len, is_mapped: false })
    }
    fn cuMemMap(address: usize, len: usize, offset: usize, handle: u64, _flags: u64) {
        let file = file_of(handle)?;
        require(offset == 0 && file.metadata().unwrap().len() == len as u64, INVALID_VALUE)?;
        with_reservation(address, len, |reservation| {
            require(!reservation.is_mapped, INVALID_VALUE)?;
            let flags = libc::MAP_SHARED | libc::MAP_FIXED;
            assert!(libc::mmap(on_host(address), len, libc::PROT_NONE, flags, file.as_raw_fd(), 0) != libc::MAP_FAILED);
            reservation.is_mapped = true;
            memory::adopt(address, len)
        })?
    }
    fn cuMemSetAccess(address: usize, len: usize, access: *const Access, count: usize) {
        const READ: u32 = 1;
        const READ_WRITE: u32 = 3;
        require(count == 1, INVALID_VALUE).and_then(|()| (*access).location.check())?;
        with_reservation(address, len, |reservation| require(reservation.is_mapped, INVALID_VALUE))?;
        let protection = match (*access).protection {
            READ => libc::PROT_READ,
            READ_WRITE => {
                LAST_WRITABLE.store(address, SeqCst);
                libc::PROT_READ | libc::PROT_WRITE
            }
            _ => return Err(INVALID_VALUE),
        };
        assert_eq!(libc::mprotect(on_host(address), len, protection), 0)
    }
    fn cuMemUnmap(address: usize, len: usize) {
        with_reservation(address, len, |reservation| {
            memory::forget(address)?;
            reservation.is_mapped = false;
            Ok(())
        })?
    }
    fn cuMemAddressFree(address: usize, len: usize) {
        with_reservation(address, len, |reservation| require(!reservation.is_mapped, INVALID_VALUE))?;
        RESERVATIONS.lock().unwrap().remove(&address);
        libc::munmap(on_host(address), len)
    }
}
