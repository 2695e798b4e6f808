//! What a communicator's calls have cost.

use std::fmt;
use std::time::Duration;

/// One rank's account of its calls so far, from [`stats`](crate::Communicator::stats). It prints as a table.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Stats {
    /// The rank whose account this is.
    pub rank: usize,
    /// A row for each operation and label that has been used.
    pub rows: Vec<CallStats>,
    /// For each rank, how long this one has waited for it. A wait of a millisecond or more for a peer that was itself
    /// waiting is put down to the rank at the end of that chain.
    ///
    /// This rank's own entry is the longest that any peer has waited for it. Peers report that with later calls.
    pub waited_for: Vec<Duration>,
}

/// The calls of one operation with one label.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct CallStats {
    /// The operation's name. Calls on values count as `all_reduce`, and those on objects as their `_bytes` twins.
    pub operation: &'static str,
    /// The label, or `""`. Labels after the first 1,024 are counted together as `(others)`.
    pub label: String,
    /// How many calls were made.
    pub calls: u64,
    /// The total length of each call's longer buffer. For unknown lengths, it is what this rank gave and got.
    pub bytes: u64,
    /// The time in which no data moved, because a peer was not ready. A wait's first microseconds count as moving.
    pub waiting: Duration,
    /// The rest of the calls' time. After 127 calls, that of calls under 64 KiB is estimated from one in 127.
    /// Work that a call leaves on a device's stream is not included.
    pub moving: Duration,
}

impl Stats {
    /// The rank that is [waited for](Self::waited_for) the longest, which may be this one, and for how long.
    pub fn slowest(&self) -> Option<(usize, Duration)> {
        self.waited_for.iter().copied().enumerate().filter(|(_, time)| !time.is_zero()).max_by_key(|&(_, time)| time)
    }
}

impl fmt::Display for Stats {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let time = |time: Duration| format!("{:.3} ms", time.as_secs_f64() * 1e3);
        let mut table = vec![["operation", "label", "calls", "bytes", "waiting", "moving"].map(str::to_owned)];
        table.extend(self.rows.iter().map(|CallStats { operation, label, calls, bytes, waiting, moving }| {
            let label = label.replace(char::is_control, " ");
            [operation.to_string(), label, calls.to_string(), bytes.to_string(), time(*waiting), time(*moving)]
        }));
        let width = |column: usize| table.iter().map(|row| row[column].chars().count()).max().unwrap_or(0);
        let widths: [usize; 6] = std::array::from_fn(width);
        for row in &table {
            write!(f, "{:2$}  {:3$}", row[0], row[1], widths[0], widths[1])?;
            row.iter().zip(widths).skip(2).try_for_each(|(cell, width)| write!(f, "  {cell:>width$}"))?;
            writeln!(f)?;
        }
        match self.slowest() {
            Some((rank, waited)) if rank == self.rank => {
                write!(f, "rank {rank} is the slowest: others waited up to {} for it", time(waited))
            }
            Some((rank, waited)) => write!(f, "rank {rank} is the slowest: this rank waited {} for it", time(waited)),
            None => write!(f, "no rank was waited for"),
        }
    }
}
