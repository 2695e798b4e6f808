//! Trains gradient-boosted trees on several ranks. The model is the same for every rank count, transport and
//! backend, and also when a rank dies on the way.
//!
//! ```text
//! cargo run --release --example gbdt
//! cargo run --release --example gbdt -- --ranks 4 --rows 1000000 --kill 0
//! cargo run --release --example gbdt -- --ranks 4 --kill 2 --replace
//! mpirun -n 3 target/release/examples/gbdt
//! ```

mod data;
mod histogram;
mod train;
mod tree;

use std::process::{Command, ExitCode};
use std::time::Duration;
use std::{env, io};

use clap::Parser;
use clap::builder::RangedU64ValueParser;
use nccl_stub::{Communicator, Config, ErrorKind, MAX_RANKS};

use data::Table;
use train::{Result, Score};

/// How long the survivors wait for a replacement before they go on without it.
const REPLACEMENT_WAIT: Duration = Duration::from_secs(30);

/// Trains gradient-boosted trees on several ranks.
#[derive(Parser)]
struct Options {
    /// Start this many ranks on this host [default: the launcher's ranks, or else 2]
    #[arg(long, value_parser = between(1, MAX_RANKS))]
    ranks: Option<usize>,
    /// Train on this many synthetic rows, and not on the breast cancer data
    #[arg(long, value_parser = between(5, 1_000_000_000))]
    rows: Option<usize>,
    /// How many trees to grow
    #[arg(long, default_value_t = 40, value_parser = between(2, 100_000))]
    trees: usize,
    /// Kill this rank half-way through. The others take over its rows
    #[arg(long, value_name = "RANK")]
    kill: Option<usize>,
    /// Start the killed rank again, and have the others wait for it
    #[arg(long)]
    replace: bool,
    /// Let NCCL run the ranks started here on one GPU, by giving each its own NCCL_HOSTID
    #[arg(long)]
    share_gpu: bool,
    /// Print what rank 0's calls cost
    #[arg(long)]
    stats: bool,
    /// Marks the ranks that this program starts
    #[arg(long, hide = true)]
    started: bool,
}

fn between(least: usize, most: usize) -> RangedU64ValueParser<usize> {
    (least as u64..=most as u64).into()
}

fn main() -> ExitCode {
    run(&Options::parse()).map_or_else(
        |error| {
            eprintln!("gbdt: {error}");
            ExitCode::FAILURE
        },
        |()| ExitCode::SUCCESS,
    )
}

fn run(options: &Options) -> Result<()> {
    if let Some(ranks) = options.ranks.filter(|_| !options.started) {
        return start_ranks(options, ranks);
    }
    let (local_rank, mut config) = (nccl_stub::local_rank()?, Config::new());
    if cfg!(feature = "cuda") {
        config = config.device(local_rank.unwrap_or(0) % nccl_stub::device_count().max(1));
    }
    let comm = Communicator::from_env(config)?;
    if local_rank.is_none() && comm.ranks() == 1 {
        drop(comm);
        return start_ranks(options, 2);
    }
    be_a_rank(options, comm)
}

/// Does what a launcher does, so that the ranks can use `from_env` either way.
fn start_ranks(options: &Options, ranks: usize) -> Result<()> {
    check_victim(options, ranks)?;
    let job = format!("{:x}{:x}", getrandom::u64()?, getrandom::u64()?);
    let start = |rank: usize| {
        let mut command = Command::new(env::current_exe()?);
        command.args(env::args_os().skip(1)).arg("--started").env("NCCL_STUB_JOB", &job);
        command.env("NCCL_STUB_RANK", rank.to_string()).env("NCCL_STUB_RANKS", ranks.to_string());
        if options.share_gpu {
            command
                .env("NCCL_HOSTID", format!("gbdt-{rank}"))
                .env("NCCL_SOCKET_IFNAME", "lo")
                .env("NCCL_IB_DISABLE", "1");
        }
        command.spawn()
    };
    let mut children = Vec::new();
    let mut started: io::Result<()> = (0..ranks).try_for_each(|rank| start(rank).map(|child| children.push(child)));
    if let Some(victim) = options.kill.filter(|_| options.replace && started.is_ok()) {
        // Only a signal gives no exit code. A rank that failed in any other way would fail again.
        if children[victim].wait()?.code().is_none() || cfg!(windows) {
            started = start(victim).map(|child| children[victim] = child);
        }
    }
    let mut finished = false;
    for mut child in children {
        if started.is_err() {
            child.kill()?;
        }
        finished |= child.wait()?.success();
    }
    started?;
    if finished { Ok(()) } else { Err("no rank finished the training".into()) }
}

fn check_victim(options: &Options, ranks: usize) -> Result<()> {
    match options.kill {
        Some(victim) if victim >= ranks => Err(format!("--kill {victim}: the ranks are 0 to {}", ranks - 1).into()),
        Some(_) if ranks == 1 => Err("--kill needs a second rank to finish the training".into()),
        _ => Ok(()),
    }
}

fn be_a_rank(options: &Options, mut comm: Communicator) -> Result<()> {
    check_victim(options, comm.ranks())?;
    let is_victim = options.kill == Some(comm.rank()) && !comm.is_replacement();
    rayon::ThreadPoolBuilder::new().num_threads(comm.core_share()).build_global()?;
    let mut table = Table::new(options.rows, comm.ranks());
    let mut model = Vec::new();
    say(&comm, format!("data: {}, {} rows of {} features", table.name, table.rows, table.features));
    loop {
        let over = comm.transport(1).map(|transport| format!(", over {transport}")).unwrap_or_default();
        say(&comm, format!("ranks: {}{over}", comm.ranks()));
        say(&comm, format!("backend: {} ({})", comm.backend(), comm.backend_reason()));
        let own = comm.original_ranks()[comm.rank()];
        for lost in table.load(&comm).into_iter().filter(|&shard| shard != own) {
            println!("rank {own} takes over the rows of rank {lost}");
        }
        let outcome = train::train(&comm, &table, &mut model, options.trees, |trees, Score { right, rows, auc }| {
            if trees % options.trees.div_ceil(8) == 0 || trees == options.trees {
                let percent = 100.0 * right as f64 / rows as f64;
                say(
                    &comm,
                    format!("tree {trees:>3}: held-out accuracy {percent:.1}% ({right} of {rows}), AUC {auc:.4}"),
                );
            }
            if is_victim && trees == options.trees / 2 {
                die();
            }
        });
        let Err(error) = outcome else { break };
        if !comm.failure().is_some_and(|failure| failure.kind() == ErrorKind::RankLost) {
            comm.abort(&error.to_string());
            return Err(error);
        }
        comm = if options.replace { comm.replace(REPLACEMENT_WAIT, None)? } else { comm.shrink()? };
        say(&comm, format!("recovering: {error}"));
    }
    if options.stats {
        say(&comm, comm.stats().to_string());
    }
    say(&comm, format!("model {}", tree::hash(&model)));
    Ok(())
}

fn say(comm: &Communicator, line: String) {
    if comm.rank() == 0 {
        println!("{line}");
    }
}

/// Ends this process with no chance to tell the others.
fn die() -> ! {
    #[cfg(unix)]
    let _ = rustix::process::kill_process(rustix::process::getpid(), rustix::process::Signal::KILL);
    std::process::abort()
}
