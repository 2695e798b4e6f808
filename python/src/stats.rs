//! The crate's statistics as plain values, from which the package makes its own classes.

use std::time::Duration;

/// The operation, label, calls, bytes, and seconds waiting and moving.
type Row = (&'static str, String, u64, u64, f64, f64);

/// The rows, the seconds waited for each rank, the slowest rank with its seconds, and the table.
pub type Fields = (Vec<Row>, Vec<f64>, Option<(usize, f64)>, String);

pub fn fields(stats: &nccl_stub::Stats) -> Fields {
    (
        stats.rows.iter().map(row).collect(),
        stats.waited_for.iter().map(Duration::as_secs_f64).collect(),
        stats.slowest().map(|(rank, waited)| (rank, waited.as_secs_f64())),
        stats.to_string(),
    )
}

fn row(row: &nccl_stub::CallStats) -> Row {
    (row.operation, row.label.clone(), row.calls, row.bytes, row.waiting.as_secs_f64(), row.moving.as_secs_f64())
}
