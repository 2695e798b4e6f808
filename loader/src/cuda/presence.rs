//! Tells whether the process has loaded the CUDA driver, without loading it.

pub(super) use platform::has_cuda_driver;

/// The driver's file name.
pub(super) const CUDA_DRIVER: &str = if cfg!(windows) { "nvcuda.dll" } else { "libcuda.so.1" };

#[cfg(all(feature = "load", target_os = "linux"))]
mod platform {
    use std::ffi::{c_int, c_void};
    use std::sync::atomic::{AtomicU64, Ordering};

    use libloading::os::unix::{Library, RTLD_LAZY};

    use super::CUDA_DRIVER;

    /// How many libraries had been loaded when the driver was last found absent. Every access is relaxed, since a stale
    /// value only costs another search.
    static ABSENT_AT: AtomicU64 = AtomicU64::new(u64::MAX);

    /// Whether the driver is loaded. Asking the system's loader by name searches the disk, so that is done only after
    /// the process has loaded a new library.
    #[inline(always)]
    pub fn has_cuda_driver() -> bool {
        let loads = loads_so_far();
        ABSENT_AT.load(Ordering::Relaxed) != loads && search(loads)
    }

    #[cold]
    fn search(loads: u64) -> bool {
        // SAFETY: with RTLD_NOLOAD no code runs.
        let loaded = unsafe { Library::open(Some(CUDA_DRIVER), RTLD_LAZY | libc::RTLD_NOLOAD) }.is_ok();
        if !loaded {
            ABSENT_AT.store(loads, Ordering::Relaxed);
        }
        loaded
    }

    /// How many libraries the process has ever loaded.
    #[inline]
    fn loads_so_far() -> u64 {
        unsafe extern "C" fn first(object: *mut libc::dl_phdr_info, _: usize, loads: *mut c_void) -> c_int {
            // SAFETY: the loader passes its own record, and the pointer given below.
            unsafe { *loads.cast::<u64>() = (*object).dlpi_adds };
            1
        }
        let mut loads = 0_u64;
        // SAFETY: `first` writes a `u64` through the pointer, during this call only.
        unsafe { libc::dl_iterate_phdr(Some(first), (&raw mut loads).cast()) };
        loads
    }
}

#[cfg(all(feature = "load", windows))]
mod platform {
    pub fn has_cuda_driver() -> bool {
        libloading::os::windows::Library::open_already_loaded(super::CUDA_DRIVER).is_ok()
    }
}

#[cfg(not(all(feature = "load", any(target_os = "linux", windows))))]
mod platform {
    pub fn has_cuda_driver() -> bool {
        false
    }
}
