//! `nccl-stub bench`: times a collective over a range of sizes, with the flags and columns of nccl-tests.

mod case;
mod memory;
mod pattern;

use std::time::Instant;
use std::{iter, thread};

use clap::builder::RangedU64ValueParser;

use super::text::print;
use crate::config::launcher;
use crate::{Communicator, Config, DataType, Error, ErrorKind, Op, Result};
pub(super) use case::{Case, Collective, Workspace};

/// The largest size that may be asked for. Each rank holds two buffers of it.
const MAX_BYTES: f64 = (16_u64 << 30) as f64;
/// Each time that is printed is the median of this many batches.
const BATCHES: usize = 5;

#[derive(clap::Args)]
pub(super) struct Options {
    /// The operation to time
    #[arg(value_enum, ignore_case = true, default_value_t = Collective::AllReduce)]
    collective: Collective,
    /// The first size, in bytes or with K, M or G for powers of 1024
    #[arg(short = 'b', long, default_value = "8", value_parser = size)]
    minbytes: usize,
    /// The last size [default: 32M, or the first size if that is larger]
    #[arg(short = 'e', long, value_parser = size)]
    maxbytes: Option<usize>,
    /// Multiply the size by this at each step
    #[arg(short = 'f', long, default_value_t = 2, value_parser = at_least(2))]
    stepfactor: usize,
    /// Add this to the size at each step, instead of multiplying
    #[arg(short = 'i', long, value_parser = size, conflicts_with = "stepfactor")]
    stepbytes: Option<usize>,
    /// Calls in each timed batch
    #[arg(short = 'n', long, default_value_t = 20, value_parser = at_least(1))]
    iters: usize,
    /// Calls before timing starts
    #[arg(short = 'w', long = "warmup_iters", default_value_t = 5)]
    warmup_iters: usize,
    /// sum, prod, max, min, avg, bit_and, bit_or, bit_xor, or all
    #[arg(short = 'o', long, default_value = "sum", value_parser = operators)]
    op: &'static [Op],
    /// A data type such as f32, float, i64 or bfloat16, or all
    #[arg(short = 'd', long, default_value = "f32", value_parser = data_types)]
    datatype: &'static [DataType],
    /// The root rank
    #[arg(short = 'r', long, default_value_t = 0)]
    root: usize,
    /// How many times to check the results at each size
    #[arg(short = 'c', long, default_value_t = 1)]
    check: usize,
    /// Run this many ranks as threads [default: the launcher's ranks, or else 2]
    #[arg(short = 't', long, value_parser = super::text::rank_count)]
    nthreads: Option<usize>,
    /// GPUs for each rank: 1 for device buffers, 0 for host buffers
    #[arg(short = 'g', long, default_value_t = 0, value_parser = clap::value_parser!(u8).range(..=1))]
    ngpus: u8,
    /// 1 or 2 for shared host buffers, 0 for ordinary ones
    #[arg(short = 'R', long = "local_register", default_value_t = 0, value_parser = clap::value_parser!(u8).range(..=2))]
    local_register: u8,
}

fn at_least(least: u64) -> RangedU64ValueParser<usize> {
    (least..=u32::MAX.into()).into()
}

fn size(text: &str) -> Result<usize, String> {
    let text = text.trim().to_ascii_lowercase();
    let (number, unit) = text.split_at(text.find(char::is_alphabetic).unwrap_or(text.len()));
    let power = [["", "b", "b"], ["k", "kb", "kib"], ["m", "mb", "mib"], ["g", "gb", "gib"]]
        .iter()
        .position(|names| names.contains(&unit));
    let bytes =
        power.zip(number.trim().parse::<f64>().ok()).map(|(power, number)| number * f64::from(1 << (10 * power)));
    let bytes = bytes.filter(|bytes| (1.0..=MAX_BYTES).contains(bytes));
    bytes.map(|bytes| bytes as usize).ok_or_else(|| "expected a size from 1 to 16G, such as 4096 or 64K".into())
}

/// The one of `all` that `name` parses as, or all of them.
fn one_or_all<T: PartialEq + std::str::FromStr<Err = Error>>(name: &str, all: &'static [T]) -> Result<&'static [T]> {
    if name.trim().eq_ignore_ascii_case("all") {
        return Ok(all);
    }
    let chosen: T = name.parse()?;
    Ok(all.chunks(1).find(|one| one[0] == chosen).unwrap_or_default())
}

fn operators(name: &str) -> Result<&'static [Op]> {
    one_or_all(name, Op::ALL)
}

fn data_types(name: &str) -> Result<&'static [DataType]> {
    // The names that nccl-tests gives the first of them.
    const ALIASES: [&str; 10] =
        ["int8", "uint8", "int32", "uint32", "int64", "uint64", "half", "float", "double", "bfloat16"];
    match ALIASES.iter().position(|alias| alias.eq_ignore_ascii_case(name.trim())) {
        Some(index) => Ok(&DataType::ALL[index..=index]),
        None => one_or_all(name, DataType::ALL),
    }
}

impl Options {
    fn last_size(&self) -> usize {
        self.maxbytes.unwrap_or(self.minbytes.max(32 << 20))
    }

    fn sizes(&self) -> impl Iterator<Item = usize> {
        let next =
            |&size: &usize| self.stepbytes.map_or(size.checked_mul(self.stepfactor), |step| size.checked_add(step));
        iter::successors(Some(self.minbytes), next).take_while(|&size| size <= self.last_size())
    }

    fn kinds(&self) -> impl Iterator<Item = (DataType, Op)> {
        let operators = if self.collective.reduces() { self.op } else { &[Op::Sum] };
        let pairs = self.datatype.iter().flat_map(move |&data_type| operators.iter().map(move |&op| (data_type, op)));
        pairs.filter(|(data_type, op)| !(data_type.is_float() && op.is_bitwise()))
    }

    fn config(&self, local_rank: usize) -> Result<Config> {
        Ok(match self.ngpus {
            0 => Config::new(),
            _ => Config::new().device(local_rank % crate::cuda::probe(0)?.device_count),
        })
    }
}

pub(super) fn run(options: &Options) -> Result<u8> {
    if options.minbytes > options.last_size() {
        return Err(Error::argument("the first size (-b) is larger than the last (-e)"));
    }
    if options.kinds().next().is_none() {
        return Err(Error::argument("a bitwise operator (-o) needs an integer type (-d)"));
    }
    if options.local_register > 0 && options.ngpus > 0 {
        return Err(Error::argument("shared buffers (-R) are on the host, so they cannot go with -g 1"));
    }
    let wrong = match (launcher::placement()?.filter(|placement| placement.ranks > 1), options.nthreads) {
        (Some(placement), None | Some(1)) => {
            let comm = Communicator::from_env(options.config(placement.local_rank.unwrap_or(0))?)?;
            or_abort(&comm, sweep(options, &comm))?
        }
        (Some(placement), Some(_)) => {
            return Err(Error::argument(format_args!("{} has started the ranks, so -t cannot", placement.launcher)));
        }
        (None, ranks) => {
            let configs = (0..ranks.unwrap_or(2)).map(|rank| options.config(rank)).collect::<Result<_>>()?;
            on_threads(configs, |comm| sweep(options, comm))?
        }
    };
    Ok((wrong > 0).into())
}

fn or_abort<T>(comm: &Communicator, outcome: Result<T>) -> Result<T> {
    outcome.inspect_err(|error| comm.abort(&error.to_string()))
}

/// Runs `work` as one rank for each of `configs`. Returns rank 0's result, or the error of the rank at fault.
pub(super) fn on_threads<T: Send>(configs: Vec<Config>, work: impl Fn(&Communicator) -> Result<T> + Sync) -> Result<T> {
    let (ranks, work) = (configs.len(), &work);
    let mut outcomes = thread::scope(|scope| {
        let start = |(rank, config)| {
            thread::Builder::new().spawn_scoped(scope, move || {
                let comm = Communicator::join_named("the nccl-stub command", rank, ranks, config)?;
                or_abort(&comm, work(&comm))
            })
        };
        let threads = configs.into_iter().enumerate().map(start).collect::<Result<Vec<_>, _>>();
        let threads = threads.map_err(|cause| Error::system("start a thread", cause))?;
        let panicked = |_| Err(Error::new(ErrorKind::Aborted, "a rank panicked"));
        Ok::<Vec<_>, Error>(threads.into_iter().map(|thread| thread.join().unwrap_or_else(panicked)).collect())
    })?;
    let at_fault =
        outcomes.iter().position(|outcome| outcome.as_ref().is_err_and(|error| error.kind() != ErrorKind::Aborted));
    outcomes.swap_remove(at_fault.unwrap_or(0))
}

/// Prints the table on rank 0, and returns the number of wrong elements on all ranks.
fn sweep(options: &Options, comm: &Communicator) -> Result<u64> {
    let (collective, ranks, root) = (options.collective, comm.ranks(), options.root);
    if root >= ranks {
        return Err(Error::argument(format_args!("the root (-r) is {root}, but the ranks are 0 to {}", ranks - 1)));
    }
    let allocate = if options.local_register > 0 { Workspace::shared } else { Workspace::new };
    let mut workspace = allocate(comm, options.last_size())?;
    let say = |line: String| if comm.rank() == 0 { print(&line) } else { Ok(()) };
    let over = |transport| (1..ranks).filter(|&peer| comm.transport(peer) == Some(transport)).count();
    say(format!("# nccl-stub {}: {collective} on {ranks} ranks", env!("CARGO_PKG_VERSION")))?;
    say(format!("# backend: {} ({})", comm.backend(), comm.backend_reason()))?;
    say(format!(
        "# rank 0's peers: {} over shm, {} over tcp",
        over(crate::Transport::Shm),
        over(crate::Transport::Tcp)
    ))?;
    say(format!("# time: the slowest rank's, in the median of {BATCHES} batches of {} calls\n#", options.iters))?;
    say(format!("#{:49}{:^35}{:^35}", "", "out-of-place", "in-place"))?;
    let row = |margin: char, [size, count, data_type, op, root]: [&str; 5], halves: &str| {
        format!("{margin}{size:>12} {count:>12} {data_type:>7} {op:>8} {root:>5}{halves}")
    };
    let half = |[time, algbw, busbw, wrong]: [&str; 4]| format!(" {time:>10} {algbw:>7} {busbw:>7} {wrong:>7}");
    say(row('#', ["size", "count", "type", "redop", "root"], &half(["time", "algbw", "busbw", "#wrong"]).repeat(2)))?;
    say(row('#', ["(B)", "(elements)", "", "", ""], &half(["(us)", "(GB/s)", "(GB/s)", ""]).repeat(2)))?;

    let (mut all_wrong, mut bus_sum, mut timings) = (0, 0.0, 0);
    for ((data_type, op), size) in options.kinds().flat_map(|kind| options.sizes().map(move |size| (kind, size))) {
        let case = Case::new(collective, data_type, op, root, size, ranks);
        let mut halves = String::new();
        for in_place in [false, true] {
            if in_place && collective == Collective::SendRecv {
                halves += &half(["N/A"; 4]);
                continue;
            }
            let wrong = (0..options.check).map(|_| workspace.check(&case, in_place)).sum::<Result<u64>>()?;
            let seconds = time(options, &mut workspace, &case, in_place)?;
            let algbw = case.bytes() as f64 / seconds / 1e9;
            let busbw = algbw * collective.bus_factor(ranks);
            (all_wrong, bus_sum, timings) = (all_wrong + wrong, bus_sum + busbw, timings + 1);
            let [time, algbw, busbw] = [seconds * 1e6, algbw, busbw].map(|figure| format!("{figure:.2}"));
            halves += &half([&time, &algbw, &busbw, &if options.check > 0 { wrong.to_string() } else { "N/A".into() }]);
        }
        let op = if collective.reduces() { op.to_string() } else { "none".into() };
        let root = if collective.has_root() { root.to_string() } else { "-1".into() };
        say(row(
            ' ',
            [&case.bytes().to_string(), &case.count.to_string(), &data_type.to_string(), &op, &root],
            &halves,
        ))?;
    }
    if options.check > 0 {
        say(format!("# Out of bounds values : {all_wrong} {}", if all_wrong == 0 { "OK" } else { "FAILED" }))?;
    }
    say(format!("# Avg bus bandwidth    : {:.4}", bus_sum / f64::from(timings)))?;
    Ok(all_wrong)
}

/// Seconds for one call.
fn time(options: &Options, workspace: &mut Workspace, case: &Case, in_place: bool) -> Result<f64> {
    let comm = workspace.comm;
    workspace.fill(case)?;
    workspace.run(case, in_place, options.warmup_iters)?;
    let mut batches = [0.0; BATCHES];
    for batch in &mut batches {
        comm.barrier()?;
        let start = Instant::now();
        workspace.run(case, in_place, options.iters)?;
        *batch = start.elapsed().as_secs_f64() / options.iters as f64;
    }
    comm.all_reduce_in_place(&mut batches, Op::Max)?;
    batches.sort_by(f64::total_cmp);
    Ok(batches[BATCHES / 2])
}
