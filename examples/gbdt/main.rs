//! Trains gradient-boosted trees on several ranks. The model is the same for every rank count, transport and
//! backend, and also when a rank dies on the way.
//!
//! ```text
//! cargo run --release --example gbdt
//! cargo run --release --example gbdt -- --ranks 4 --rows 1000000 --kill 0
//! cargo run --release --example gbdt -- --ranks 4 --kill 2 --replace
//! mpirun -n 3 target/release/examples/gbdt
//! ```
//!
//! This file joins the job and recovers from a lost rank. `train.rs` and `histogram.rs` have the collectives of the
//! training itself. `data.rs`, `tree.rs` and `launch.rs` are what any trainer has, and make no collectives.

mod data;
mod histogram;
mod launch;
mod train;
mod tree;

use std::process::ExitCode;
use std::time::Duration;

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
    match run(&Options::parse()) {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("gbdt: {error}");
            ExitCode::FAILURE
        }
    }
}

/// Trains as one rank of a job. If nothing has started a job, this starts one instead.
fn run(options: &Options) -> Result<()> {
    if let Some(ranks) = options.ranks
        && !options.started
    {
        return launch::start_ranks(options, ranks);
    }
    let local_rank = nccl_stub::local_rank()?;
    let mut config = Config::new();
    if cfg!(feature = "cuda") {
        // The ranks of a host take its GPUs in turn.
        let gpus = nccl_stub::device_count().max(1);
        config = config.device(local_rank.unwrap_or(0) % gpus);
    }
    let comm = Communicator::from_env(config)?;
    let has_no_launcher = local_rank.is_none() && comm.ranks() == 1;
    if has_no_launcher {
        drop(comm);
        return launch::start_ranks(options, 2);
    }
    run_rank(options, comm)
}

/// Checks that `--kill` names one of the `ranks`, and not the only one.
fn check_victim(options: &Options, ranks: usize) -> Result<()> {
    match options.kill {
        Some(victim) if victim >= ranks => Err(format!("--kill {victim}: the ranks are 0 to {}", ranks - 1).into()),
        Some(_) if ranks == 1 => Err("--kill needs a second rank to finish the training".into()),
        _ => Ok(()),
    }
}

/// Trains to the end. Whenever a rank is lost, the survivors make a new communicator and carry on.
fn run_rank(options: &Options, mut comm: Communicator) -> Result<()> {
    check_victim(options, comm.ranks())?;
    let is_victim = options.kill == Some(comm.rank()) && !comm.is_replacement();
    // Ranks on one host would fight over its cores if each had a thread for every core.
    rayon::ThreadPoolBuilder::new().num_threads(comm.core_share()).build_global()?;
    let mut table = Table::new(options.rows, comm.ranks());
    let mut model = Vec::new();
    say(&comm, format!("data: {}, {} rows of {} features", table.name, table.rows, table.features));
    loop {
        describe_job(&comm);
        load_rows(&comm, &mut table);
        let outcome = train::train(&comm, &table, &mut model, options.trees, |trees, score| {
            report_progress(&comm, trees, options.trees, score);
            if is_victim && trees == options.trees / 2 {
                die();
            }
        });
        let Err(error) = outcome else { break };
        let is_rank_lost = comm.failure().is_some_and(|failure| failure.kind() == ErrorKind::RankLost);
        if !is_rank_lost {
            // Nothing else can be recovered from. The abort tells the other ranks why this one stops.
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

fn describe_job(comm: &Communicator) {
    match comm.transport(1) {
        Some(transport) => say(comm, format!("ranks: {}, over {transport}", comm.ranks())),
        None => say(comm, format!("ranks: {}", comm.ranks())),
    }
    say(comm, format!("backend: {} ({})", comm.backend(), comm.backend_reason()));
}

/// Loads the rows that this rank lacks, and says if they were another rank's.
fn load_rows(comm: &Communicator, table: &mut Table) {
    let own = comm.original_ranks()[comm.rank()];
    for shard in table.load(comm) {
        if shard != own {
            println!("rank {own} takes over the rows of rank {shard}");
        }
    }
}

/// Prints the score after about every eighth of the `total` trees, and after the last.
fn report_progress(comm: &Communicator, trees: usize, total: usize, score: Score) {
    if trees.is_multiple_of(total.div_ceil(8)) || trees == total {
        let Score { right, rows, auc } = score;
        let percent = 100.0 * right as f64 / rows as f64;
        say(comm, format!("tree {trees:>3}: held-out accuracy {percent:.1}% ({right} of {rows}), AUC {auc:.4}"));
    }
}

/// Prints `line` once for the whole job.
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
