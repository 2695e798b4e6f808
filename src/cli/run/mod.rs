//! `nccl-stub run`: starts ranks on this host, and sees that all of them end.

mod event;
mod preload;
#[cfg_attr(not(unix), path = "portable.rs")]
#[cfg_attr(unix, path = "unix.rs")]
mod system;

use std::ffi::OsString;
use std::io::{self, ErrorKind};
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::sync::mpsc::{self, Receiver};
use std::time::{Duration, Instant};

use super::text::complain;
use crate::config::{LONGEST_WAIT, launcher};
use crate::{Error, Result};
use event::Event;
use system::Processes;

/// After a rank fails, the others have this long to say what they saw before they are asked to end.
const TIME_TO_REPORT: Duration = Duration::from_secs(1);

/// A process that a signal ended has the status 128 plus the signal's number, here and from a shell.
const KILLED: std::ops::RangeInclusive<u8> = 129..=192;

#[derive(clap::Args)]
pub(super) struct Options {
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
    preload: Option<Option<PathBuf>>,
    /// The program and its arguments
    #[arg(required = true, trailing_var_arg = true)]
    command: Vec<OsString>,
}

fn seconds(text: &str) -> Result<Duration, &'static str> {
    let duration = text.trim().parse().ok().and_then(|seconds| Duration::try_from_secs_f64(seconds).ok());
    duration.map(|duration| duration.min(LONGEST_WAIT)).ok_or("expected a number of seconds, 0 or more")
}

pub(super) fn run(options: &Options, drop_in_folder: &Path) -> Result<u8> {
    let drop_in = options.preload.as_ref().map(|named| named.as_deref().unwrap_or(drop_in_folder));
    let preloading = drop_in.map(preload::variables).transpose()?;
    let mut key = [0; 16];
    getrandom::fill(&mut key).map_err(|cause| Error::system("make the job's key", cause.into()))?;
    let (sender, events) = mpsc::channel();
    let mut processes = Processes::new(sender).map_err(|cause| Error::system("prepare to watch the ranks", cause))?;
    let start = |processes: &mut Processes, rank: usize| {
        let mut command = Command::new(&options.command[0]);
        command.args(&options.command[1..]).env(launcher::JOB, hex::encode(key));
        command.env(launcher::RANK, rank.to_string()).env(launcher::RANKS, options.ranks.to_string());
        command.envs(preloading.clone().into_iter().flatten());
        if rank > 0 {
            command.stdin(Stdio::null());
        }
        processes.start(rank, command).map_err(|cause| {
            complain(format_args!("cannot start {:?} as rank {rank}: {cause}", options.command[0]));
            status_of_failed_start(&cause)
        })
    };
    if let Err(status) = (0..options.ranks).try_for_each(|rank| start(&mut processes, rank)) {
        return Ok(status);
    }
    Ok(supervise(options, &mut processes, &events, &start))
}

fn status_of_failed_start(cause: &io::Error) -> u8 {
    if cause.kind() == ErrorKind::NotFound { 127 } else { 126 }
}

/// Returns the status of the first failure, when all ranks have ended or the rest are to be killed.
///
/// With `--keep-going`, a rank that is killed before any has finished is no failure if the survivors then finish.
fn supervise(
    options: &Options,
    processes: &mut Processes,
    events: &Receiver<Event>,
    start: &dyn Fn(&mut Processes, usize) -> Result<(), u8>,
) -> u8 {
    let (mut running, mut failure, mut restarts) = (options.ranks, None, 0);
    let (mut deadline, mut ending) = (None::<Instant>, false);
    let mut first_loss = None;
    let mut has_any_finished = false;
    while running > 0 {
        let patience = deadline.map_or(Duration::MAX, |deadline| deadline.saturating_duration_since(Instant::now()));
        match events.recv_timeout(patience) {
            Ok(Event::Ended { rank, status, how }) => {
                // A replacement can be admitted only while every other rank is still there.
                if status != 0 && !ending && running == options.ranks && restarts < options.max_restarts {
                    restarts += 1;
                    complain(format_args!(
                        "rank {rank} {how}: starting it again ({restarts} of {})",
                        options.max_restarts
                    ));
                    if start(processes, rank).is_ok() {
                        continue;
                    }
                }
                running -= 1;
                has_any_finished |= status == 0;
                if status != 0 && !ending {
                    complain(format_args!("rank {rank} {how}"));
                    let is_survivable = options.keep_going && KILLED.contains(&status) && !has_any_finished;
                    let first = if is_survivable { &mut first_loss } else { &mut failure };
                    first.get_or_insert(status);
                    deadline = deadline.or((!options.keep_going).then(|| Instant::now() + TIME_TO_REPORT));
                }
                continue;
            }
            _ if ending => {
                complain(format_args!("killing the {running} remaining of {} ranks", options.ranks));
                break;
            }
            Ok(Event::Interrupted { status }) => _ = failure.get_or_insert(status),
            Err(_) => processes.ask_to_end(),
        }
        (deadline, ending) = (Some(Instant::now() + options.grace), true);
    }
    match failure {
        None if has_any_finished => 0,
        // The survivors may have failed for the loss, and an interrupt has a status of its own.
        _ if !ending => first_loss.or(failure).unwrap_or(0),
        _ => failure.unwrap_or(0),
    }
}
