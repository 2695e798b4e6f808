//! `nccl-stub bench`: times a collective over a range of sizes, with the flags and columns of nccl-tests.

mod case;
mod memory;
mod options;
mod pattern;
mod sweep;

use std::thread;

use crate::config::launcher;
use crate::{Communicator, Config, Error, ErrorKind, Result};
pub(super) use case::{BenchBuffers, BenchCase, BufferMode, Collective};
pub(super) use options::BenchOptions;
use sweep::sweep;

/// Runs the benchmark, and returns the exit status: 1 if any result was wrong.
pub(super) fn run(options: &BenchOptions) -> Result<u8> {
    if options.minbytes > options.last_size() {
        return Err(Error::argument("the first size (-b) is larger than the last (-e)"));
    }
    if options.kinds().next().is_none() {
        return Err(Error::argument("a bitwise operator (-o) needs an integer type (-d)"));
    }
    if options.local_register > 0 && options.ngpus > 0 {
        return Err(Error::argument("shared buffers (-R) are on the host, so they cannot go with -g 1"));
    }
    let launched = launcher::placement()?.filter(|placement| placement.ranks > 1);
    let wrong = if let Some(placement) = launched {
        if options.nthreads.is_some_and(|threads| threads != 1) {
            return Err(Error::argument(format_args!("{} has started the ranks, so -t cannot", placement.launcher)));
        }
        let comm = Communicator::from_env(options.config(placement.local_rank.unwrap_or(0))?)?;
        or_abort(&comm, sweep(options, &comm))?
    } else {
        let ranks = options.nthreads.unwrap_or(2);
        let configs = (0..ranks).map(|rank| options.config(rank)).collect::<Result<_>>()?;
        on_threads(configs, |comm| sweep(options, comm))?
    };
    Ok((wrong > 0).into())
}

/// Passes `outcome` on. If it is an error, the peers are told, so that they do not wait for this rank.
fn or_abort<T>(comm: &Communicator, outcome: Result<T>) -> Result<T> {
    outcome.inspect_err(|error| comm.abort(&error.to_string()))
}

/// Runs `work` as one rank for each of `configs`. Returns rank 0's result, or the error of the rank at fault.
pub(super) fn on_threads<T: Send>(configs: Vec<Config>, work: impl Fn(&Communicator) -> Result<T> + Sync) -> Result<T> {
    let ranks = configs.len();
    let work = &work;
    thread::scope(|scope| {
        let mut threads = Vec::new();
        for (rank, config) in configs.into_iter().enumerate() {
            let spawned = thread::Builder::new().spawn_scoped(scope, move || {
                let comm = Communicator::join_named("the nccl-stub command", rank, ranks, config)?;
                or_abort(&comm, work(&comm))
            });
            threads.push(spawned.map_err(|cause| Error::system("start a thread", cause))?);
        }
        let mut outcomes = Vec::new();
        for thread in threads {
            outcomes.push(thread.join().unwrap_or_else(|_| Err(Error::new(ErrorKind::Aborted, "a rank panicked"))));
        }
        // The rank at fault has the first-hand error. The others only heard that it aborted.
        let at_fault =
            outcomes.iter().position(|outcome| outcome.as_ref().is_err_and(|error| error.kind() != ErrorKind::Aborted));
        outcomes.swap_remove(at_fault.unwrap_or(0))
    })
}
