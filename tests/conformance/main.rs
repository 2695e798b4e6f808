//! One suite, run on every backend and transport, against a serial reference.

// This binary's allocator counts in a thread-local variable, and with MinGW those allocate.
#[cfg(not(all(windows, target_env = "gnu")))]
mod allocation;
#[path = "../common/mod.rs"]
mod common;
mod conveniences;
mod cpu;
#[cfg(all(feature = "cuda", target_os = "linux"))]
mod device;
mod memory;
mod objects;
mod overlap;
mod pairing;
mod panics;
mod place;
mod races;
mod reference;
#[cfg(target_os = "linux")]
mod root;
mod shared;
mod suite;
mod table;
mod toolkit;
mod waits;
