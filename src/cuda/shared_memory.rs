//! Device memory that several processes map, through the driver's virtual memory calls.
//!
//! The driver counts the mappings and descriptors of such memory in all processes, and frees it after the last. So a
//! mapping stays sound whatever becomes of the process that made the memory.

use std::ffi::c_int;
use std::fs::File;
use std::ptr;

use nccl_stub_loader::cuda::driver::{AllocationProperties, MemoryAccess, MemoryLocation};

use super::context::Context;
use super::driver::{Driver, call};
use super::graph::ignore_captures;
use crate::memory::{Span, SpanMut};
use crate::{Error, Result, os};

const POSIX_FILE_DESCRIPTOR: u32 = 1;
const READ: u32 = 1;
const READ_WRITE: u32 = 3;

/// Memory that this process made. Drop it through [`release`](super::release), once the work that uses it has ended.
pub(crate) struct ExportedMemory(DeviceMapping);

impl ExportedMemory {
    /// Allocates memory, and gives with it the file by which other processes [map](PeerMemory::open) it. `len` is a
    /// whole number of the GPU's pages.
    pub fn new(context: &Context, len: usize) -> Result<(Self, File)> {
        const PINNED: u32 = 1;
        let driver = context.driver;
        let _entered = context.enter()?;
        let properties = AllocationProperties {
            kind: PINNED,
            handle_types: POSIX_FILE_DESCRIPTOR,
            location: location_of(context)?,
            unused: [0; 2],
        };
        let mut handle = 0;
        // SAFETY: the call writes a handle to the local.
        unsafe { call!(driver, cuMemCreate(&mut handle, len, &properties, 0))? };
        let allocation = PhysicalMemory { driver, handle };
        let mut descriptor: c_int = -1;
        // SAFETY: the call writes to the local a new descriptor, which nothing else owns.
        let file = unsafe {
            call!(
                driver,
                cuMemExportToShareableHandle((&raw mut descriptor).cast(), handle, POSIX_FILE_DESCRIPTOR, 0)
            )?;
            os::file_of(descriptor).map_err(|cause| Error::system("export device memory", cause))?
        };
        Ok((Self(DeviceMapping::new(context, &allocation, len, READ_WRITE)?), file))
    }

    /// # Safety
    /// No byte is written while another stream or process uses it.
    pub unsafe fn span(&self) -> SpanMut<'_> {
        // SAFETY: the mapping outlives the work that uses it. The rest is passed on to the caller.
        unsafe { SpanMut::device(self.0.address, self.0.len) }
    }
}

/// Another process's [`ExportedMemory`], which the GPU lets this one only read.
/// Drop it through [`release`](super::release), once the work that uses it has ended.
pub(crate) struct PeerMemory(DeviceMapping);

impl PeerMemory {
    /// Maps the memory of `file`. `len` is what its maker allocated.
    pub fn open(context: &Context, file: &File, len: usize) -> Result<Self> {
        let driver = context.driver;
        let _entered = context.enter()?;
        let descriptor = os::descriptor_of(file).map_err(|cause| Error::system("import device memory", cause))?;
        let descriptor = ptr::without_provenance_mut(descriptor as usize);
        let mut handle = 0;
        // SAFETY: the driver checks the descriptor, and writes a handle to the local.
        unsafe { call!(driver, cuMemImportFromShareableHandle(&mut handle, descriptor, POSIX_FILE_DESCRIPTOR))? };
        DeviceMapping::new(context, &PhysicalMemory { driver, handle }, len, READ).map(Self)
    }

    /// # Safety
    /// No byte is read while its maker writes it.
    pub unsafe fn span(&self) -> Span<'_> {
        // SAFETY: the mapping outlives the work that uses it. The rest is passed on to the caller.
        unsafe { Span::device(self.0.address, self.0.len) }
    }
}

/// The GPU of `context`, which is current.
fn location_of(context: &Context) -> Result<MemoryLocation> {
    const DEVICE: u32 = 1;
    let mut location = MemoryLocation { kind: DEVICE, id: 0 };
    // SAFETY: the call writes a device, which is its ordinal, to the local.
    unsafe { call!(context.driver, cuCtxGetDevice(&mut location.id))? };
    Ok(location)
}

/// A handle to physical memory. A mapping does not need it to last.
struct PhysicalMemory {
    driver: &'static Driver,
    handle: u64,
}

impl Drop for PhysicalMemory {
    fn drop(&mut self) {
        // SAFETY: the handle is ours.
        unsafe { (self.driver.cuMemRelease)(self.handle) };
    }
}

/// Device addresses of this process, at which physical memory is mapped.
struct DeviceMapping {
    context: Context,
    address: u64,
    len: usize,
    /// Until this is set, the addresses are only reserved.
    is_mapped: bool,
}

impl DeviceMapping {
    /// Maps `allocation` at new addresses. `context` is current.
    fn new(context: &Context, allocation: &PhysicalMemory, len: usize, protection: u32) -> Result<Self> {
        let driver = context.driver;
        let access = MemoryAccess { location: location_of(context)?, protection };
        let mut address = 0;
        // SAFETY: the call writes an address to the local.
        unsafe { call!(driver, cuMemAddressReserve(&mut address, len, 0, 0, 0))? };
        let mut mapping = Self { context: context.clone(), address, len, is_mapped: false };
        // SAFETY: the addresses are ours, and the driver checks the length against the allocation's.
        unsafe { call!(driver, cuMemMap(address, len, 0, allocation.handle, 0))? };
        mapping.is_mapped = true;
        // SAFETY: the addresses have just been mapped.
        unsafe { call!(driver, cuMemSetAccess(address, len, &access, 1))? };
        Ok(mapping)
    }
}

impl Drop for DeviceMapping {
    fn drop(&mut self) {
        let Ok(_entered) = self.context.enter() else { return };
        let _ignoring = ignore_captures();
        // SAFETY: the addresses are ours, and are no longer used.
        unsafe {
            if self.is_mapped {
                (self.context.driver.cuMemUnmap)(self.address, self.len);
            }
            (self.context.driver.cuMemAddressFree)(self.address, self.len);
        }
    }
}
