//! The names of our own environment variables, and a search for misspelt ones.

const PREFIX: &str = "NCCL_STUB_";

/// Every variable of ours that any part of the project reads. Reading another fails a debug assertion.
const KNOWN: &[&str] = &[
    "NCCL_STUB_ADVERTISE",
    "NCCL_STUB_BACKEND",
    "NCCL_STUB_HOST_TIMEOUT",
    "NCCL_STUB_JOB",
    "NCCL_STUB_LIBRARY",
    "NCCL_STUB_MAX_BYTES",
    "NCCL_STUB_PORTS",
    "NCCL_STUB_RANK",
    "NCCL_STUB_RANKS",
    "NCCL_STUB_RENDEZVOUS",
    "NCCL_STUB_TIMEOUT",
    "NCCL_STUB_TOKEN",
    "NCCL_STUB_TRANSPORT",
];

/// Whether `name` is ours, as opposed to NCCL's or a launcher's.
pub(super) fn is_ours(name: &str) -> bool {
    let is_ours = name.starts_with(PREFIX);
    debug_assert!(!is_ours || KNOWN.contains(&name), "add {name} to KNOWN in {}", file!());
    is_ours
}
