//! Opens shared libraries on Linux, and lists those that are loaded and where the system keeps others.
#![allow(unsafe_code)]

use std::error::Error;
use std::ffi::{CStr, OsStr, c_char, c_int, c_void};
use std::mem::ManuallyDrop;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::ptr::NonNull;
use std::{env, fs};

use libloading::os::unix::{self, RTLD_LOCAL, RTLD_NOW};

use super::binding;

/// A shared library that is never unloaded, since its threads may outlive any owner.
#[derive(Debug)]
pub(super) struct Library(ManuallyDrop<unix::Library>);

impl Library {
    /// Loads the file, or gives the loader's reason.
    ///
    /// # Safety
    /// The library's initialisers run.
    pub unsafe fn open(path: &Path) -> Result<Self, String> {
        // SAFETY: the caller accepts the initialisers.
        unsafe { Self::open_with(path, 0) }
    }

    /// Binds this library's calls of its own entry points to itself, if another library in the process offers
    /// `own_symbol` and so would receive them.
    pub fn bind_own_calls(&self, own_symbol: &str) -> Result<(), String> {
        let offered = Self(ManuallyDrop::new(unix::Library::this())).symbol(own_symbol);
        match self.symbol(own_symbol).zip(offered) {
            // SAFETY: the library is never unloaded.
            Some((own, offered)) if own != offered => unsafe { binding::bind_to_itself(own.addr().get()) }
                .map_err(|cause| format!("its inner calls would reach another library of its name: {cause}")),
            _ => Ok(()),
        }
    }

    /// The library at `path` if the process already holds it, whatever has since become of the file.
    pub fn held(path: &Path) -> Option<Self> {
        // SAFETY: nothing is loaded, so no initialiser runs.
        unsafe { Self::open_with(path, libc::RTLD_NOLOAD) }.ok()
    }

    unsafe fn open_with(path: &Path, flags: c_int) -> Result<Self, String> {
        // SAFETY: the caller accepts the initialisers. Finalisers run only when the process ends.
        match unsafe { unix::Library::open(Some(path), RTLD_NOW | RTLD_LOCAL | flags) } {
            Ok(library) => Ok(Self(ManuallyDrop::new(library))),
            Err(error) => Err(error.source().map_or_else(|| error.to_string(), ToString::to_string)),
        }
    }

    pub fn symbol(&self, name: &str) -> Option<NonNull<c_void>> {
        // SAFETY: only the address is taken.
        NonNull::new(unsafe { self.0.get::<*mut c_void>(name) }.ok()?.into_raw())
    }
}

/// # Safety
/// `text` is a C string.
unsafe fn path_at(text: *const c_char) -> PathBuf {
    // SAFETY: the caller's promise.
    OsStr::from_bytes(unsafe { CStr::from_ptr(text) }.to_bytes()).into()
}

/// The libraries in this process, in the order in which they were loaded.
pub(super) fn loaded() -> Vec<PathBuf> {
    unsafe extern "C" fn visit(info: *mut libc::dl_phdr_info, _size: usize, paths: *mut c_void) -> c_int {
        // SAFETY: the loader passes a valid record, and `paths` is the vector below.
        unsafe {
            if !(*info).dlpi_name.is_null() {
                (*paths.cast::<Vec<PathBuf>>()).push(path_at((*info).dlpi_name));
            }
        }
        0
    }
    let mut paths = Vec::<PathBuf>::new();
    // SAFETY: `visit` reads its last argument as this vector, which outlives the call.
    unsafe { libc::dl_iterate_phdr(Some(visit), (&raw mut paths).cast()) };
    paths
}

/// The folders in which the system's loader would look for `name`. Asking it to search by itself would skip
/// the check of the file, and would give any loaded library of that name.
pub(super) fn system_folders(name: &str) -> Vec<PathBuf> {
    let variable = env::var_os("LD_LIBRARY_PATH").unwrap_or_default();
    let mut folders: Vec<_> = env::split_paths(&variable).collect();
    // Whichever format the cache has, it holds each library's full path as a C string.
    let cache = fs::read("/etc/ld.so.cache").unwrap_or_default();
    let cached = cache.split(|&byte| byte == 0).map(|text| Path::new(OsStr::from_bytes(text)));
    let cached = cached.filter(|path| path.is_absolute() && path.ends_with(name));
    folders.extend(cached.filter_map(Path::parent).map(Path::to_owned));
    folders.extend(loader_folders());
    folders
}

/// The program's run path and the loader's default folders.
#[cfg(target_env = "gnu")]
fn loader_folders() -> Vec<PathBuf> {
    /// `Dl_serinfo` is a header followed by `Dl_serpath`s, and both have this layout.
    #[derive(Clone, Copy, Default)]
    #[repr(C)]
    struct Record {
        size_or_name: usize,
        count_or_flags: u32,
    }

    let program = unix::Library::this().into_raw();
    let mut header = [Record::default(); 2];
    // SAFETY: the first call fills a header. The second gets a buffer of the size that it stated, which starts
    // with that header, and fills it with records that point to C strings inside the buffer.
    unsafe {
        if libc::dlinfo(program, libc::RTLD_DI_SERINFOSIZE, header.as_mut_ptr().cast()) != 0 {
            return Vec::new();
        }
        let Record { size_or_name: size, count_or_flags: count } = header[0];
        let mut records = vec![header[0]; size / size_of::<Record>() + 1];
        if libc::dlinfo(program, libc::RTLD_DI_SERINFO, records.as_mut_ptr().cast()) != 0 {
            return Vec::new();
        }
        records[1..].iter().take(count as usize).map(|record| path_at(record.size_or_name as *const c_char)).collect()
    }
}

#[cfg(not(target_env = "gnu"))]
fn loader_folders() -> Vec<PathBuf> {
    ["/lib", "/usr/local/lib", "/usr/lib"].map(PathBuf::from).into()
}
