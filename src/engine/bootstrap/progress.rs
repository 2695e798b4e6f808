//! Says whom a slow join is waiting for.

use std::fmt::Display;
use std::time::Duration;

use crate::warning;

/// A join that has waited this long says for whom.
pub const SLOW_JOIN: Duration = Duration::from_secs(30);

pub fn warn_of_slow_join(rank: usize, awaited: impl Display, timeout: Duration) {
    warning::warn(format_args!(
        "rank {rank} has waited {} s to join, and is still waiting for {awaited}. The timeout is {timeout:?}",
        SLOW_JOIN.as_secs()
    ));
}

/// Names the first few of `ranks`, and counts the rest.
pub fn name_ranks(ranks: &[usize]) -> String {
    const MOST_NAMED: usize = 8;

    let named: Vec<_> = ranks.iter().take(MOST_NAMED).map(|rank| format!("rank {rank}")).collect();
    match ranks.len() - named.len() {
        0 => named.join(", "),
        others => format!("{} and {others} more", named.join(", ")),
    }
}
