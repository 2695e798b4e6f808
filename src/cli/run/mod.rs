//! `nccl-stub run`: starts ranks on this host, and sees that all of them end.

mod event;
mod preload;
mod supervisor;
#[cfg_attr(not(unix), path = "portable.rs")]
#[cfg_attr(unix, path = "unix.rs")]
mod system;

use std::ffi::OsString;
use std::io::{self, ErrorKind};
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::sync::mpsc;
use std::time::Duration;

use super::text::complain;
use crate::config::{LONGEST_WAIT, launcher};
use crate::{Error, Result};
use supervisor::Supervisor;
use system::Processes;

#[derive(clap::Args)]
pub(super) struct RunOptions {
    /// How many ranks to start
    #[arg(short = 'n', long, value_parser = super::text::rank_count)]
    ranks: usize,
    /// Let the other ranks go on when one fails. If it was killed and they then succeed, so does the job
    #[arg(long)]
    keep_going: bool,
    /// Start a rank that fails again, up to this many times in all, for the others to admit with `replace`
    #[arg(long, value_name = "N", default_value_t = 0)]
    max_restarts: usize,
    /// How long ranks that were asked to end have before they are killed
    #[arg(long, value_name = "SECONDS", default_value = "5", value_parser = seconds, allow_negative_numbers = true)]
    grace: Duration,
    /// Have the ranks use nccl-stub's libnccl in place of NVIDIA's: the one in FOLDER, or that came with this command
    #[arg(long, value_name = "FOLDER", require_equals = true)]
    // This is how clap spells a flag whose value is optional: `Some(None)` is the flag without a folder.
    preload: Option<Option<PathBuf>>,
    /// The program and its arguments
    #[arg(required = true, trailing_var_arg = true)]
    command: Vec<OsString>,
}

fn seconds(text: &str) -> Result<Duration, &'static str> {
    let duration = text.trim().parse().ok().and_then(|seconds| Duration::try_from_secs_f64(seconds).ok());
    duration.map(|duration| duration.min(LONGEST_WAIT)).ok_or("expected a number of seconds, 0 or more")
}

/// Runs the job to its end, and returns its exit status.
pub(super) fn run(options: &RunOptions, drop_in_folder: &Path) -> Result<u8> {
    let preload_variables = match &options.preload {
        Some(folder) => preload::variables(folder.as_deref().unwrap_or(drop_in_folder))?.into(),
        None => Vec::new(),
    };
    let mut key = [0; 16];
    getrandom::fill(&mut key).map_err(|cause| Error::system("make the job's key", cause.into()))?;
    let starter = RankStarter { options, job_key: hex::encode(key), preload_variables };

    let (sender, events) = mpsc::channel();
    let mut processes = Processes::new(sender).map_err(|cause| Error::system("prepare to watch the ranks", cause))?;
    for rank in 0..options.ranks {
        if let Err(cause) = starter.start(&mut processes, rank) {
            return Ok(status_of_failed_start(&cause));
        }
    }
    Ok(Supervisor::new(options, &starter, &mut processes).supervise(&events))
}

/// Starts the program as any rank of one job.
struct RankStarter<'a> {
    options: &'a RunOptions,
    /// The random text by which the job's ranks find and trust each other.
    job_key: String,
    preload_variables: Vec<(&'static str, OsString)>,
}

impl RankStarter<'_> {
    /// Starts `rank`. If that fails, the user has been told why when this returns.
    fn start(&self, processes: &mut Processes, rank: usize) -> io::Result<()> {
        let program = &self.options.command[0];
        let mut command = Command::new(program);
        command.args(&self.options.command[1..]);
        command.env(launcher::JOB, &self.job_key);
        command.env(launcher::RANK, rank.to_string());
        command.env(launcher::RANKS, self.options.ranks.to_string());
        command.envs(self.preload_variables.clone());
        // Only rank 0 gets this process's input.
        if rank > 0 {
            command.stdin(Stdio::null());
        }
        let started = processes.start(rank, command);
        if let Err(cause) = &started {
            complain(format_args!("cannot start {program:?} as rank {rank}: {cause}"));
        }
        started
    }
}

/// The status that a shell gives: 127 for a program that is not found, and 126 for one that cannot be run.
fn status_of_failed_start(cause: &io::Error) -> u8 {
    if cause.kind() == ErrorKind::NotFound { 127 } else { 126 }
}
