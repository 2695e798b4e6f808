//! All code that depends on the operating system.

#[cfg(all(feature = "nccl", target_os = "linux"))]
pub(crate) mod elf;
#[cfg(all(feature = "nccl", target_os = "linux"))]
pub(crate) mod library;
