//! What the integration tests share.
#![allow(dead_code, reason = "each test binary uses a part")]

#[cfg(target_os = "linux")]
pub mod fakes;
#[cfg(all(feature = "cuda", target_os = "linux"))]
pub mod gpu;
pub mod placement;
pub mod process;
