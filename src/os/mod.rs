//! All code that depends on the operating system.
//!
//! Code above this module waits, tells the time and reaches the network only through it, so that the simulator can put
//! a pretend system in its place.
#![cfg_attr(nccl_stub_simulated, allow(dead_code, unused_imports, reason = "the pretend system replaces some of it"))]

#[cfg_attr(nccl_stub_simulated, path = "simulated/ancestry.rs")]
mod ancestry;
mod descriptors;
mod exclusive;
mod file_offer;
mod fork;
mod fork_copy;
mod interfaces;
mod io_errors;
mod key_file;
mod memory_file;
mod pages;
mod peer;
#[cfg_attr(nccl_stub_simulated, path = "simulated/platform.rs")]
#[cfg_attr(all(target_os = "linux", not(nccl_stub_portable), not(nccl_stub_simulated)), path = "linux.rs")]
#[cfg_attr(not(all(target_os = "linux", not(nccl_stub_portable))), path = "portable.rs")]
mod platform;
#[cfg_attr(nccl_stub_simulated, path = "simulated/poller.rs")]
mod poller;
mod program;
mod quota;
#[cfg_attr(nccl_stub_simulated, path = "simulated/random.rs")]
mod random;
mod records;
mod share;
#[cfg(nccl_stub_simulated)]
pub mod simulated;
#[cfg_attr(nccl_stub_simulated, path = "simulated/socket.rs")]
mod socket;
#[cfg_attr(nccl_stub_simulated, path = "simulated/sync.rs")]
mod sync;
#[cfg_attr(nccl_stub_simulated, path = "simulated/thread.rs")]
mod thread;
#[cfg(not(nccl_stub_simulated))]
mod user;
mod yielding;

pub(crate) use ancestry::Mark;
pub(crate) use descriptors::descriptor_limit;
pub(crate) use exclusive::{Exclusive, Turn, reentry};
pub(crate) use file_offer::{FileOffer, FileRequest, FileTicket};
pub(crate) use fork::ForkGeneration;
pub(crate) use fork_copy::CopiedAtFork;
pub(crate) use interfaces::NetworkInterface;
pub(crate) use io_errors::is_out_of_descriptors;
pub(crate) use key_file::read_or_create_key;
pub(crate) use memory_file::{committed_memory_file, descriptor_of, file_of, receive_file, send_file};
pub(crate) use pages::Pages;
pub(crate) use peer::socket_maker;
pub(crate) use platform::*;
pub(crate) use poller::{Interest, PollList, Poller};
pub(crate) use program::output_of;
pub(crate) use quota::{CpuQuota, MemoryLimit};
pub(crate) use random::random;
pub(crate) use records::Keys;
pub(crate) use share::{Allowance, HostShare};
pub(crate) use socket::Socket;
pub(crate) use sync::{Condvar, lock, wait_until};
pub(crate) use thread::{JoinHandle, now, process_token, sleep, spawn, thread_token, yield_now};
pub(crate) use yielding::{Yielding, yield_or_nap};
#[cfg(not(nccl_stub_simulated))]
pub(crate) use {
    interfaces::network_interfaces, quota::cpu_quota, quota::memory_limits, std::env::var_os as variable,
    user::can_recognise_user, user::is_same_user,
};
