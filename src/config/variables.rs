//! The names of our own environment variables, and a search for misspelt ones.

use std::sync::atomic::{AtomicBool, Ordering};
use std::{env, fmt};

const PREFIX: &str = "NCCL_STUB_";

/// Every variable of ours that any part of the project reads. Reading another fails a debug assertion.
const KNOWN: &[&str] = &[
    "NCCL_STUB_ADVERTISE",
    "NCCL_STUB_BACKEND",
    "NCCL_STUB_ENCRYPT",
    "NCCL_STUB_PACK",
    "NCCL_STUB_HOST_TIMEOUT",
    "NCCL_STUB_JOB",
    "NCCL_STUB_LIBRARY",
    "NCCL_STUB_MAX_BYTES",
    "NCCL_STUB_MIN_SURVIVORS",
    "NCCL_STUB_ON_GPU_FROM",
    "NCCL_STUB_ORDER",
    "NCCL_STUB_PORTS",
    "NCCL_STUB_RANK",
    "NCCL_STUB_RANKS",
    "NCCL_STUB_RENDEZVOUS",
    "NCCL_STUB_STAGING",
    "NCCL_STUB_TIMEOUT",
    "NCCL_STUB_TOKEN",
    "NCCL_STUB_TRANSPORT",
    "NCCL_STUB_WARNINGS",
];

/// Whether `name` is ours, as opposed to NCCL's or a launcher's.
pub(super) fn is_ours(name: &str) -> bool {
    let is_ours = name.starts_with(PREFIX);
    debug_assert!(!is_ours || KNOWN.contains(&name), "add {name} to KNOWN in {}", file!());
    is_ours
}

/// A variable that is set and looks like one of ours, but is not.
#[derive(Debug, PartialEq, serde::Serialize)]
pub(crate) struct UnknownVariable {
    name: String,
    /// The known name that the fewest edits lead to.
    nearest: &'static str,
}

impl UnknownVariable {
    /// Returns `None` if `name` is known, or does not look like one of ours.
    fn new(name: String) -> Option<Self> {
        let upper = name.trim().to_ascii_uppercase();
        // Windows ignores the letter case of a variable's name.
        let effective_name = if cfg!(windows) { &upper } else { &name };
        let is_known = KNOWN.contains(&effective_name.as_str());
        let looks_ours = upper.replace(['_', '-'], "").starts_with("NCCLSTUB");
        if is_known || !looks_ours || name.starts_with("NCCL_STUB_TEST_") {
            return None;
        }
        let nearest = KNOWN.iter().min_by_key(|known| strsim::osa_distance(known, &upper))?;
        Some(Self { name, nearest })
    }
}

impl fmt::Display for UnknownVariable {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} is not a setting, and is ignored: did you mean {}?", self.name, self.nearest)
    }
}

static HAS_WARNED: AtomicBool = AtomicBool::new(false);

/// Lists the unknown variables for a caller that shows them itself, and turns the warning about them off.
#[cfg(feature = "cli")]
pub(crate) fn take_unknown() -> Vec<UnknownVariable> {
    HAS_WARNED.store(true, Ordering::Relaxed);
    unknown().collect()
}

fn unknown() -> impl Iterator<Item = UnknownVariable> {
    env::vars_os().filter_map(|(name, _)| UnknownVariable::new(name.to_string_lossy().into_owned()))
}

/// Warns of each unknown variable, once in a process.
pub(super) fn warn_of_unknown() {
    let has_warned = HAS_WARNED.swap(true, Ordering::Relaxed);
    if has_warned {
        return;
    }
    for variable in unknown() {
        crate::warning::warn(variable);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn nearest(name: &str) -> Option<&'static str> {
        UnknownVariable::new(name.into()).map(|unknown| unknown.nearest)
    }

    #[test]
    fn misspelt_names_lead_to_the_one_that_was_meant() {
        for (typed, meant) in [
            ("NCCL_STUB_TIMOUT", "NCCL_STUB_TIMEOUT"),
            ("NCCL_STUB_HOSTTIMEOUT", "NCCL_STUB_HOST_TIMEOUT"),
            ("NCCL_STUB_PORT", "NCCL_STUB_PORTS"),
            ("ncclstub_token", "NCCL_STUB_TOKEN"),
        ] {
            assert_eq!(nearest(typed), Some(meant));
        }
        assert_eq!(["NCCL_STUB_TOKEN", "NCCL_DEBUG", "NCCL_STUB_TEST_ROLE"].map(nearest), [None; 3]);
    }
}
