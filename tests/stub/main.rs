//! `NcclStub` on both of its tables: the CPU engine, and a fake NCCL that fails and stalls on demand.

#[path = "../common/mod.rs"]
mod common;
mod cpu;
#[cfg(all(feature = "nccl", target_os = "linux"))]
mod nccl;
mod tour;
#[cfg(all(feature = "cuda", target_os = "linux"))]
mod typed;
