//! `ncclConfig_t` and `ncclCollConfig_t`, each in the one layout that we use.

use std::ffi::{c_char, c_int, c_uint, c_void};
use std::ptr;

use super::Version;

/// `ncclConfig_t` as of NCCL 2.18.1. It states its own size and version, so every library from 2.14 on accepts it.
#[derive(Clone, Copy, Debug)]
#[repr(C)]
#[allow(missing_docs, reason = "the fields are NCCL's")]
pub struct CommConfig {
    pub size: usize,
    pub magic: c_uint,
    pub version: c_uint,
    pub blocking: c_int,
    pub cga_cluster_size: c_int,
    pub min_ctas: c_int,
    pub max_ctas: c_int,
    pub net_name: *const c_char,
    pub split_share: c_int,
    /// Newer libraries keep a field here, so these bytes must say "unset" too.
    pub padding: c_int,
}

impl CommConfig {
    /// What `magic` holds in a config that was initialised.
    pub const MAGIC: c_uint = 0xcafe_beef;
    /// What an integer field holds when the caller leaves the choice to the library.
    pub const UNSET: c_int = c_int::MIN;

    /// A config that sets only the blocking mode. Libraries before 2.17 refuse one that leaves it unset.
    pub const fn new(blocking: bool) -> Self {
        Self {
            size: size_of::<Self>(),
            magic: Self::MAGIC,
            version: Version::new(2, 18, 1).code(),
            blocking: blocking as c_int,
            cga_cluster_size: Self::UNSET,
            min_ctas: Self::UNSET,
            max_ctas: Self::UNSET,
            net_name: ptr::null(),
            split_share: Self::UNSET,
            padding: Self::UNSET,
        }
    }
}

#[cfg(target_pointer_width = "64")]
const _: () = {
    use std::mem::offset_of;
    assert!(size_of::<CommConfig>() == 48 && offset_of!(CommConfig, blocking) == 16);
    assert!(offset_of!(CommConfig, net_name) == 32 && offset_of!(CommConfig, split_share) == 40);
};

/// `ncclCollConfig_t`, the settings for one collective, as of NCCL 2.32.
#[derive(Clone, Copy, Debug)]
#[repr(C)]
#[allow(missing_docs, reason = "the fields are NCCL's")]
pub struct CallConfig {
    pub size: usize,
    pub magic: c_uint,
    pub version: c_uint,
    /// Choices among GPU kernels, which mean nothing on the CPU.
    pub tuning: [u64; 6],
    pub launch_completion_event: *mut c_void,
}

/// `ncclEncryptionConfig_t`, as of NCCL 2.32.
#[derive(Clone, Copy)]
#[repr(C)]
#[allow(missing_docs, missing_debug_implementations, reason = "the fields are NCCL's, and one is a secret")]
pub struct EncryptionConfig {
    pub size: usize,
    pub magic: c_uint,
    pub version: c_uint,
    /// 0 means no encryption.
    pub mode: c_int,
    pub key: *const c_char,
}
