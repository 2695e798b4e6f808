//! The little of the CUDA driver that collectives need, loaded at run time.
//!
//! The calls do not go through cudarc, because it panics where the driver is absent. Without the `nccl` feature
//! everything fails as `Unavailable`, so callers need no `cfg`.
#![allow(unsafe_code)]

mod context;
mod devices;
mod driver;
mod gates;
mod graph;
mod job;
mod kernel;
mod memory;
mod pinned;
mod place;
mod shared_memory;
mod stream;
mod wait;

pub(crate) use context::{Context, current_device};
#[cfg(feature = "cuda")]
pub use devices::cuda_context;
pub use devices::device_count;
pub(crate) use driver::{has_driver, probe};
pub(crate) use gates::{GateSignals, Gates};
pub(crate) use graph::{Capture, call_from_stream, ignore_captures, refuse_capture};
pub(crate) use job::{KernelJob, SideUse};
pub(crate) use kernel::FoldKernel;
pub(crate) use memory::{DeviceMemory, copy, copy_with_host, fill};
pub(crate) use pinned::Pinned;
pub(crate) use place::{Locator, Place, is_mapped_device_memory};
pub(crate) use shared_memory::{ExportedMemory, PeerMemory};
pub(crate) use stream::{Event, Watch, finish};
pub(crate) use wait::{poll_until, release, within};
