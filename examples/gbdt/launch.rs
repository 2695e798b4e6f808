//! Starts the ranks as copies of this program, so that the example runs without a launcher.
//!
//! It sets the variables that `nccl-stub run` sets, so the ranks can use `Communicator::from_env` either way.

use std::process::{Child, Command};
use std::{env, io};

use super::train::Result;
use super::{Options, check_victim};

/// Runs a job of `ranks` processes. It succeeds if any rank finishes, since one may have been killed on purpose.
pub fn start_ranks(options: &Options, ranks: usize) -> Result<()> {
    check_victim(options, ranks)?;
    let job = Job { options, ranks, key: format!("{:x}{:x}", getrandom::u64()?, getrandom::u64()?) };
    let mut children = Vec::new();
    let mut started = job.start_all(&mut children);
    if let Some(victim) = options.kill
        && options.replace
        && started.is_ok()
    {
        let status = children[victim].wait()?;
        // Only a signal gives no exit code. A rank that failed in any other way would fail again.
        if status.code().is_none() || cfg!(windows) {
            match job.start(victim) {
                Ok(replacement) => children[victim] = replacement,
                Err(error) => started = Err(error),
            }
        }
    }

    let mut has_any_finished = false;
    for mut child in children {
        // The others would wait for a rank that could not be started.
        if started.is_err() {
            child.kill()?;
        }
        let status = child.wait()?;
        has_any_finished |= status.success();
    }
    started?;
    if has_any_finished { Ok(()) } else { Err("no rank finished the training".into()) }
}

struct Job<'a> {
    options: &'a Options,
    ranks: usize,
    /// The random text by which the job's ranks find each other.
    key: String,
}

impl Job<'_> {
    /// Starts every rank. Those that did start are in `children` even if a later one fails.
    fn start_all(&self, children: &mut Vec<Child>) -> io::Result<()> {
        for rank in 0..self.ranks {
            children.push(self.start(rank)?);
        }
        Ok(())
    }

    fn start(&self, rank: usize) -> io::Result<Child> {
        let mut command = Command::new(env::current_exe()?);
        command.args(env::args_os().skip(1)).arg("--started");
        command.env("NCCL_STUB_JOB", &self.key);
        command.env("NCCL_STUB_RANK", rank.to_string());
        command.env("NCCL_STUB_RANKS", self.ranks.to_string());
        if self.options.share_gpu {
            // NCCL refuses two ranks of one host on one GPU. So each rank poses as a host, and they talk over loopback.
            command.env("NCCL_HOSTID", format!("gbdt-{rank}"));
            command.env("NCCL_SOCKET_IFNAME", "lo");
            command.env("NCCL_IB_DISABLE", "1");
        }
        command.spawn()
    }
}
