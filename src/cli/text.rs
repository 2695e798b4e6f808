//! Text that the subcommands read and write alike.

use std::fmt::Display;
use std::io::{self, Write};

use crate::{Error, MAX_RANKS, Result};

/// Writes a line to the standard output. Unlike `println`, this does not panic when the reader has gone.
pub(super) fn print(line: &str) -> Result<()> {
    writeln!(io::stdout(), "{line}").map_err(|cause| Error::system("write the output", cause))
}

/// Writes a line to the standard error, in one write so that it does not mix with other ranks' output.
pub(super) fn complain(message: impl Display) {
    let _ = io::stderr().write_all(format!("nccl-stub: {message}\n").as_bytes());
}

/// Parses a flag that gives a number of ranks.
pub(super) fn rank_count(text: &str) -> Result<usize, String> {
    let count = text.trim().parse().ok().filter(|count| (1..=MAX_RANKS).contains(count));
    count.ok_or_else(|| format!("expected a number from 1 to {MAX_RANKS}"))
}
