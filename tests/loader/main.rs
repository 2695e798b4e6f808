//! The search for NCCL, tried on libraries that the tests build. Each search runs in a process of its own.
#![cfg(all(feature = "nccl", target_os = "linux"))]

#[path = "../common/mod.rs"]
mod common;
mod linking;
mod order;
mod real;
mod refusals;
mod shell;
