//! Builds and finds `stubs/fake-cuda` and `stubs/fake-nccl`. Their `lib.rs` files list what they can be told to do.

use std::ffi::{CString, c_char};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::LazyLock;
use std::{env, fs};

/// Tells a child process where its parent built the fakes.
const BUILT: &str = "NCCL_STUB_TEST_FAKES";

static FOLDER: LazyLock<PathBuf> = LazyLock::new(|| env::var_os(BUILT).map_or_else(build, PathBuf::from));

fn build() -> PathBuf {
    let folder = Path::new(env!("CARGO_TARGET_TMPDIR")).join("fakes");
    let mut cargo = Command::new(env!("CARGO"));
    cargo.args(["build", "--quiet", "-p", "fake-cuda", "-p", "fake-nccl", "--target-dir"]).arg(&folder);
    assert!(cargo.current_dir(env!("CARGO_MANIFEST_DIR")).status().unwrap().success(), "the fakes do not build");
    // Each has a folder of its own, so that a test can have either one found without the other.
    for (name, link) in [("cuda", "libcuda.so.1"), ("nccl", "libnccl.so.2")] {
        fs::create_dir_all(folder.join(name)).unwrap();
        let _exists = std::os::unix::fs::symlink(format!("../debug/libfake_{name}.so"), folder.join(name).join(link));
    }
    folder
}

/// A folder for `LD_LIBRARY_PATH`, which holds only `libcuda.so.1`.
pub fn cuda_folder() -> PathBuf {
    FOLDER.join("cuda")
}

/// The fake `libnccl.so.2`, alone in its folder.
pub fn nccl() -> PathBuf {
    FOLDER.join("nccl/libnccl.so.2")
}

/// Writes to `path` a copy of the fake NCCL that lacks `symbols`.
pub fn nccl_without(symbols: &[&str], path: &Path) {
    let mut library = fs::read(nccl()).unwrap();
    for symbol in symbols {
        // The first place where the name stands alone is the dynamic string table.
        let name = format!("\0{symbol}\0");
        let at = library.windows(name.len()).position(|bytes| bytes == name.as_bytes()).expect(symbol);
        library[at + 1] = b'_';
    }
    fs::write(path, library).unwrap();
}

/// Gives a child process the fake driver.
pub fn with_cuda(command: &mut Command) -> &mut Command {
    command.env(BUILT, &*FOLDER).env("LD_LIBRARY_PATH", cuda_folder())
}

/// Gives a child process the fake driver, and the fake NCCL as the one library to try.
pub fn with_nccl(command: &mut Command) -> &mut Command {
    with_cuda(command).env("NCCL_STUB_LIBRARY", nccl())
}

/// Loads the fake driver into this process, where whoever asks for `libcuda.so.1` then gets it.
pub fn load_cuda() {
    open(&cuda_folder().join("libcuda.so.1"), libc::RTLD_NOW);
}

fn open(library: &Path, flags: i32) -> *mut libc::c_void {
    // SAFETY: the fakes run no code when they are loaded.
    let handle = unsafe { libc::dlopen(CString::new(library.as_os_str().as_bytes()).unwrap().as_ptr(), flags) };
    assert!(!handle.is_null(), "{library:?} is not loaded");
    handle
}

/// A function of a library that is already in this process.
///
/// # Safety
/// `F` is the function's type.
pub unsafe fn function<F: Copy>(library: &str, name: &str) -> F {
    let library = open(library.as_ref(), libc::RTLD_NOW | libc::RTLD_NOLOAD);
    // SAFETY: the handle is live, and the caller vouches for the type.
    unsafe {
        let address = libc::dlsym(library, CString::new(name).unwrap().as_ptr());
        assert!(!address.is_null(), "there is no {name}");
        std::mem::transmute_copy(&address)
    }
}

/// How often this process's fake NCCL has seen an entry point, a `"use after free"` or an `"early use"`.
pub fn nccl_count(name: &str) -> u64 {
    // SAFETY: this is the function's type.
    let count: extern "C" fn(*const c_char) -> u64 = unsafe { function("libnccl.so.2", "fakeNcclCount") };
    count(CString::new(name).unwrap().as_ptr())
}
