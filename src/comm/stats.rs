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
    /// The operation's name. A call on a value counts as `all_reduce`, and a call on an object as the `_bytes`
    /// operation that carries it.
    pub operation: &'static str,
    /// The label, or `""`. Labels after the first 1,024 are counted together as `(others)`.
    pub label: String,
    /// How many calls were made.
    pub calls: u64,
    /// The total length of each call's longer buffer. For unknown lengths, it is what this rank gave and got.
    pub bytes: u64,
    /// The time in which no data moved, because a peer was not ready. A wait's first microseconds count as moving.
    pub waiting: Duration,
    /// The rest of the calls' time. After the first 127 calls, the time of calls under 64 KiB is estimated from one
    /// call in 127. Work that a call leaves on a device's stream is not included.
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
        let mut table = vec![HEADINGS.map(str::to_owned)];
        table.extend(self.rows.iter().map(CallStats::cells));
        write_table(f, &table)?;

        let Some((rank, waited)) = self.slowest() else { return write!(f, "no rank was waited for") };
        let waited = milliseconds(waited);
        if rank == self.rank {
            write!(f, "rank {rank} is the slowest: others waited up to {waited} for it")
        } else {
            write!(f, "rank {rank} is the slowest: this rank waited {waited} for it")
        }
    }
}

const COLUMNS: usize = 6;
const HEADINGS: [&str; COLUMNS] = ["operation", "label", "calls", "bytes", "waiting", "moving"];

impl CallStats {
    /// This row's text under each of the [`HEADINGS`].
    fn cells(&self) -> [String; COLUMNS] {
        [
            self.operation.to_string(),
            self.label.replace(char::is_control, " "),
            self.calls.to_string(),
            self.bytes.to_string(),
            milliseconds(self.waiting),
            milliseconds(self.moving),
        ]
    }
}

/// Writes `table` with its two columns of names aligned to the left, and its numbers to the right.
fn write_table(f: &mut fmt::Formatter<'_>, table: &[[String; COLUMNS]]) -> fmt::Result {
    let widths: [usize; COLUMNS] =
        std::array::from_fn(|column| table.iter().map(|row| row[column].chars().count()).max().unwrap_or(0));
    let [operation_width, label_width, number_widths @ ..] = widths;
    for [operation, label, numbers @ ..] in table {
        write!(f, "{operation:operation_width$}  {label:label_width$}")?;
        for (number, width) in numbers.iter().zip(number_widths) {
            write!(f, "  {number:>width$}")?;
        }
        writeln!(f)?;
    }
    Ok(())
}

fn milliseconds(time: Duration) -> String {
    format!("{:.3} ms", time.as_secs_f64() * 1e3)
}
