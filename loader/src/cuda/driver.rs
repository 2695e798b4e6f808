//! The table of the driver's entry points that the probe and nccl-stub call. It is not stable.

use std::ffi::{CStr, c_char, c_int, c_uint, c_void};
use std::ptr;
use std::sync::OnceLock;

use super::presence::{CUDA_DRIVER, has_cuda_driver};
use crate::Unavailable;

/// A `CUresult`.
pub type Code = c_uint;
pub const SUCCESS: Code = 0;

/// A context, stream, event or graph. The driver's handles are pointers that only it follows.
pub type Handle = usize;
/// What the driver calls back, on a thread of its own. It must not call the driver.
pub type HostFunction = unsafe extern "system" fn(*mut c_void);
pub type BatchMemOp = unsafe extern "system" fn(Handle, c_uint, *const c_void, c_uint) -> Code;

/// A `CUmemLocation`.
#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub struct MemoryLocation {
    pub kind: c_uint,
    pub id: c_int,
}

/// A `CUmemAllocationProp`.
#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub struct AllocationProperties {
    pub kind: c_uint,
    pub handle_types: c_uint,
    pub location: MemoryLocation,
    pub unused: [u64; 2],
}

/// A `CUmemAccessDesc`.
#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub struct MemoryAccess {
    pub location: MemoryLocation,
    pub protection: c_uint,
}

macro_rules! entry_points {
    ($($name:ident($($argument:ty),*);)*) => {
        /// Entry points that every driver since CUDA 11.4 has.
        #[derive(Clone, Copy, Debug)]
        #[allow(non_snake_case, reason = "the fields are the symbols")]
        pub struct Driver {
            $(pub $name: unsafe extern "system" fn($($argument),*) -> Code,)*
            /// Since CUDA 11.7.
            pub cuStreamBatchMemOp_v2: Option<BatchMemOp>,
        }

        impl Driver {
            #[cfg(feature = "load")]
            fn open() -> Result<Self, Box<dyn std::error::Error>> {
                // SAFETY: the driver is made to be loaded this way, and each type is that of its symbol.
                unsafe {
                    // The table outlives everything, and the driver starts threads: it is never closed.
                    let library = std::mem::ManuallyDrop::new(libloading::Library::new(CUDA_DRIVER)?);
                    Ok(Self {
                        $($name: *library.get(stringify!($name))?,)*
                        cuStreamBatchMemOp_v2: library.get("cuStreamBatchMemOp_v2").ok().map(|symbol| *symbol),
                    })
                }
            }
        }
    };
}

entry_points! {
    cuInit(c_uint);
    cuDriverGetVersion(*mut c_int);
    cuGetErrorName(Code, *mut *const c_char);
    cuGetErrorString(Code, *mut *const c_char);
    cuDeviceGetCount(*mut c_int);
    cuDeviceGet(*mut c_int, c_int);
    cuDeviceGetName(*mut c_char, c_int, c_int);
    cuDeviceGetUuid_v2(*mut [u8; 16], c_int);
    cuDeviceGetAttribute(*mut c_int, c_uint, c_int);
    cuDevicePrimaryCtxRetain(*mut Handle, c_int);
    cuDevicePrimaryCtxRelease_v2(c_int);
    cuCtxGetCurrent(*mut Handle);
    cuCtxGetDevice(*mut c_int);
    cuCtxPushCurrent_v2(Handle);
    cuCtxPopCurrent_v2(*mut Handle);
    cuStreamGetCtx(Handle, *mut Handle);
    cuStreamGetCaptureInfo_v2(Handle, *mut c_uint, *mut u64, *mut Handle, *mut *const Handle, *mut usize);
    cuStreamQuery(Handle);
    cuStreamWaitEvent(Handle, Handle, c_uint);
    cuThreadExchangeStreamCaptureMode(*mut c_uint);
    cuLaunchHostFunc(Handle, HostFunction, *mut c_void);
    cuUserObjectCreate(*mut Handle, *mut c_void, HostFunction, c_uint, c_uint);
    cuGraphRetainUserObject(Handle, Handle, c_uint, c_uint);
    cuEventCreate(*mut Handle, c_uint);
    cuEventRecordWithFlags(Handle, Handle, c_uint);
    cuEventQuery(Handle);
    cuEventDestroy_v2(Handle);
    cuMemAlloc_v2(*mut u64, usize);
    cuMemFree_v2(u64);
    cuMemHostRegister_v2(*mut c_void, usize, c_uint);
    cuMemHostGetDevicePointer_v2(*mut u64, *mut c_void, c_uint);
    cuMemHostUnregister(*mut c_void);
    cuMemcpyAsync(u64, u64, usize, Handle);
    cuMemsetD8Async(u64, u8, usize, Handle);
    cuMemCreate(*mut u64, usize, *const AllocationProperties, u64);
    cuMemRelease(u64);
    cuMemExportToShareableHandle(*mut c_void, u64, c_uint, u64);
    cuMemImportFromShareableHandle(*mut u64, *mut c_void, c_uint);
    cuMemAddressReserve(*mut u64, usize, usize, u64, u64);
    cuMemAddressFree(u64, usize);
    cuMemMap(u64, usize, usize, u64, u64);
    cuMemUnmap(u64, usize);
    cuMemSetAccess(u64, usize, *const MemoryAccess, usize);
    cuModuleLoadData(*mut Handle, *const c_void);
    cuModuleGetFunction(*mut Handle, Handle, *const c_char);
    cuModuleUnload(Handle);
    cuLaunchKernel(Handle, c_uint, c_uint, c_uint, c_uint, c_uint, c_uint, c_uint, Handle, *mut *mut c_void, *mut *mut c_void);
    cuPointerGetAttributes(c_uint, *const c_uint, *mut *mut c_void, u64);
}

impl Driver {
    #[cfg(not(feature = "load"))]
    fn open() -> Result<Self, Box<dyn std::error::Error>> {
        Err(Unavailable::WITHOUT_FEATURE.into())
    }

    /// Loads the driver if need be. This does not initialise it.
    pub fn get() -> Result<&'static Self, Unavailable> {
        static DRIVER: OnceLock<Driver> = OnceLock::new();
        if let Some(driver) = DRIVER.get() {
            return Ok(driver);
        }
        let driver = Self::open().map_err(|error| {
            // libloading keeps the system's reason in the source.
            let reason = error.source().unwrap_or(&*error);
            Unavailable(format!("the CUDA driver ({CUDA_DRIVER}) cannot be loaded: {reason}"))
        })?;
        Ok(DRIVER.get_or_init(|| driver))
    }

    /// Whether something has loaded the driver into this process.
    #[inline]
    pub fn is_loaded() -> bool {
        has_cuda_driver()
    }

    /// Says that `function` returned `code`, in the driver's own words.
    #[cold]
    pub fn describe_failure(&self, function: &str, code: Code) -> String {
        let [name, meaning] = [self.cuGetErrorName, self.cuGetErrorString].map(|describe| {
            let mut text = ptr::null();
            // SAFETY: the driver writes a pointer to a static C string, or null for a code it does not know.
            unsafe {
                describe(code, &mut text);
                if text.is_null() { format!("code {code}").into() } else { CStr::from_ptr(text).to_string_lossy() }
            }
        });
        format!("{function} failed: {meaning} ({name})")
    }
}
