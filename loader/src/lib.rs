#![doc = include_str!("../README.md")]
#![deny(unsafe_code)]
#![warn(missing_docs, missing_debug_implementations)]

pub mod abi;
pub mod cuda;
mod search;

use std::fmt;

pub use search::{Attempt, Nccl, Origin, Search, Survey};

/// Why NCCL or a GPU cannot be used, in one line.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Unavailable(String);

impl Unavailable {
    #[cfg_attr(all(feature = "load", target_os = "linux"), expect(dead_code, reason = "nothing is left out"))]
    const WITHOUT_FEATURE: &str = "nccl-stub was built without its `nccl` feature (the loader's `load`)";
}

impl fmt::Display for Unavailable {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

impl std::error::Error for Unavailable {}
