//! Copies of the config structs that callers pass, whatever their release, to give to NVIDIA's library later.
#![allow(unsafe_code)]

use std::ffi::{CStr, CString, c_char};
use std::mem::offset_of;
use std::ptr;
use std::sync::Arc;

use super::abi::{CallConfig, CommConfig, Version};
use crate::{Error, Result};

/// A config that claims to be longer than this is refused. The larger of NCCL 2.32's two configs has 120 bytes.
const MOST_BYTES: usize = 1 << 16;

/// A struct that starts with its size, with copies of the strings that it points to.
#[derive(Clone)]
struct Copied {
    /// The struct's bytes, kept as words so that its pointers are aligned.
    words: Vec<usize>,
    /// The strings that `words` points to. Clones share them, so the pointers stay valid in a clone.
    _strings: Arc<[CString]>,
}

impl Copied {
    /// Copies `theirs`, and pads it with zeros to at least the size of `T`.
    ///
    /// # Safety
    /// `theirs` is as long as it says. Those of the `string_offsets` that lie inside it hold C strings or null.
    unsafe fn of<T>(theirs: *const T, string_offsets: &[usize]) -> Result<Self> {
        // SAFETY: the caller's promise.
        let size = unsafe { theirs.cast::<usize>().read() };
        if size > MOST_BYTES {
            return Err(Error::argument(format_args!("the config has {size} bytes: expected at most {MOST_BYTES}")));
        }
        let mut words = vec![0_usize; size.max(size_of::<T>()).div_ceil(size_of::<usize>())];
        debug_assert!(size <= size_of_val(&words[..]));
        // SAFETY: the caller's struct and `words` both hold `size` bytes.
        unsafe { ptr::copy_nonoverlapping(theirs.cast::<u8>(), words.as_mut_ptr().cast(), size) };
        let mut strings = Vec::new();
        for offset in string_offsets.iter().filter(|&offset| offset + size_of::<usize>() <= size) {
            debug_assert!(offset.is_multiple_of(size_of::<usize>()));
            let field = &mut words[offset / size_of::<usize>()];
            if *field != 0 {
                // SAFETY: the caller's promise.
                let string = unsafe { CStr::from_ptr(ptr::with_exposed_provenance::<c_char>(*field)) }.to_owned();
                *field = string.as_ptr().expose_provenance();
                strings.push(string);
            }
        }
        Ok(Self { words, _strings: strings.into() })
    }
}

/// An `ncclConfig_t` that is non-blocking, whatever else it says: only in that mode can a wait have a deadline.
#[derive(Clone)]
pub(crate) struct InitConfig(Copied);

impl InitConfig {
    /// # Safety
    /// `theirs` is an `ncclConfig_t` of some release.
    pub unsafe fn copy_of(theirs: *const CommConfig) -> Result<Self> {
        /// The offset of the string `commName`, which newer releases have past the end of [`CommConfig`].
        const COMM_NAME: usize = 48;
        // SAFETY: the caller's promise.
        let mut copy = Self(unsafe { Copied::of(theirs, &[offset_of!(CommConfig, net_name), COMM_NAME]) }?);
        // SAFETY: the copy is at least as long as a `CommConfig`, of which any bytes make one.
        let config = unsafe { &mut *copy.as_mut_ptr() };
        config.blocking = 0;
        // NCCL ignores `blocking` in a config that is older than the field.
        config.version = config.version.max(Version::new(2, 14, 3).code());
        config.size = config.size.max(offset_of!(CommConfig, cga_cluster_size));
        Ok(copy)
    }

    pub fn as_mut_ptr(&mut self) -> *mut CommConfig {
        self.0.words.as_mut_ptr().cast()
    }
}

impl Default for InitConfig {
    fn default() -> Self {
        // SAFETY: the argument is a whole config, with no strings.
        unsafe { Self::copy_of(&CommConfig::new(false)) }.expect("the default config is short")
    }
}

/// A copy of an `ncclCollConfig_t`, with which a caller tunes one collective.
pub(crate) struct Tuning(Copied);

impl Tuning {
    /// # Safety
    /// `theirs` is an `ncclCollConfig_t` of some release.
    pub unsafe fn copy_of(theirs: *const CallConfig) -> Result<Self> {
        /// The offset of the config's only string, which selects algorithms.
        const ALG_SELECTION: usize = 40;
        // SAFETY: the caller's promise.
        unsafe { Copied::of(theirs, &[ALG_SELECTION]) }.map(Self)
    }

    pub fn as_ptr(&self) -> *const CallConfig {
        self.0.words.as_ptr().cast()
    }

    /// Whether the caller wants an event recorded when the collective has been launched.
    pub fn has_launch_event(&self) -> bool {
        // SAFETY: the copy is at least as long as a `CallConfig`, and what the caller's lacked is zero.
        !unsafe { (*self.as_ptr()).launch_completion_event }.is_null()
    }
}
