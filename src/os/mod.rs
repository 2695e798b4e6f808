//! All code that depends on the operating system.

mod ancestry;
mod carrier;
#[cfg(feature = "encrypt")]
mod cipher;
mod descriptors;
mod exclusive;
mod fork;
mod fork_copy;
mod key_file;
mod memory_file;
mod pages;
mod peer;
#[cfg_attr(all(target_os = "linux", not(nccl_stub_portable)), path = "linux.rs")]
#[cfg_attr(not(all(target_os = "linux", not(nccl_stub_portable))), path = "portable.rs")]
mod platform;
mod poller;
mod program;
mod quota;
mod random;
mod share;
mod socket;
mod stopwatch;
mod sync;
mod thread;
mod user;

pub(crate) use ancestry::Mark;
pub(crate) use carrier::interfaces_with_carrier;
pub(crate) use descriptors::descriptor_limit;
pub(crate) use exclusive::{Exclusive, Turn, reentry};
pub(crate) use fork::Birthplace;
pub(crate) use fork_copy::CopiedAtFork;
pub(crate) use key_file::read_or_create_key;
pub(crate) use memory_file::{committed_memory_file, receive_file, send_file};
pub(crate) use pages::Pages;
pub(crate) use peer::socket_maker;
pub(crate) use platform::*;
pub(crate) use poller::{Interest, PollList, Poller};
pub(crate) use program::output_of;
pub(crate) use quota::{CpuQuota, MemoryLimit, cpu_quota, memory_limits};
pub(crate) use random::random;
pub(crate) use share::{Allowance, HostShare};
pub(crate) use socket::{Socket, is_out_of_descriptors, is_reset, silence_limit};
pub(crate) use stopwatch::Stopwatch;
pub(crate) use sync::{lock, wait_until};
pub(crate) use thread::{spawn, thread_token};
pub(crate) use user::{can_recognise_user, is_same_user};
