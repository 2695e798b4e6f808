//! Measures every case that the options ask for, and prints the table of nccl-tests.

use std::time::Instant;

use super::case::{BenchBuffers, BenchCase, BufferMode, Collective};
use super::options::BenchOptions;
use crate::cli::text::print;
use crate::{Communicator, Error, Op, Result, Transport};

/// Each time that is printed is the median of this many batches.
const BATCHES: usize = 5;
/// What a cell shows for a figure that was not measured.
const NOT_MEASURED: &str = "N/A";

/// One rank's run through all the cases.
struct SizeSweep<'a> {
    options: &'a BenchOptions,
    comm: &'a Communicator,
    buffers: BenchBuffers<'a>,
    /// The wrong elements so far, on all ranks.
    wrong: u64,
    /// The sum and the number of the bus bandwidths so far, for their mean.
    bus_bandwidth_sum: f64,
    timings: u32,
}

/// Prints the table on rank 0, and returns the number of wrong elements on all ranks.
pub(super) fn sweep(options: &BenchOptions, comm: &Communicator) -> Result<u64> {
    let ranks = comm.ranks();
    let root = options.root;
    if root >= ranks {
        return Err(Error::argument(format_args!("the root (-r) is {root}, but the ranks are 0 to {}", ranks - 1)));
    }
    let buffers = if options.local_register > 0 {
        BenchBuffers::shared(comm, options.last_size())?
    } else {
        BenchBuffers::new(comm, options.last_size())?
    };
    let mut sweep = SizeSweep { options, comm, buffers, wrong: 0, bus_bandwidth_sum: 0.0, timings: 0 };
    sweep.print_header()?;
    for (data_type, op) in options.kinds() {
        for size in options.sizes() {
            sweep.print_case(&BenchCase::new(options.collective, data_type, op, root, size, ranks))?;
        }
    }
    sweep.print_footer()?;
    Ok(sweep.wrong)
}

impl SizeSweep<'_> {
    /// Prints `line` on rank 0.
    fn say(&self, line: String) -> Result<()> {
        if self.comm.rank() == 0 { print(&line) } else { Ok(()) }
    }

    fn peers_over(&self, transport: Transport) -> usize {
        (1..self.comm.ranks()).filter(|&peer| self.comm.transport(peer) == Some(transport)).count()
    }

    fn print_header(&self) -> Result<()> {
        let BenchOptions { collective, iters, .. } = self.options;
        let comm = self.comm;
        self.say(format!("# nccl-stub {}: {collective} on {} ranks", env!("CARGO_PKG_VERSION"), comm.ranks()))?;
        self.say(format!("# backend: {} ({})", comm.backend(), comm.backend_reason()))?;
        let over_shm = self.peers_over(Transport::Shm);
        let over_tcp = self.peers_over(Transport::Tcp);
        self.say(format!("# rank 0's peers: {over_shm} over shm, {over_tcp} over tcp"))?;
        self.say(format!("# time: the slowest rank's, in the median of {BATCHES} batches of {iters} calls\n#"))?;
        self.say(format!("#{:49}{:^35}{:^35}", "", "out-of-place", "in-place"))?;

        let case_names = case_cells(["size", "count", "type", "redop", "root"]);
        let timing_names = timing_cells(["time", "algbw", "busbw", "#wrong"]);
        self.say(format!("#{case_names}{timing_names}{timing_names}"))?;
        let case_units = case_cells(["(B)", "(elements)", "", "", ""]);
        let timing_units = timing_cells(["(us)", "(GB/s)", "(GB/s)", ""]);
        self.say(format!("#{case_units}{timing_units}{timing_units}"))
    }

    /// Measures `case` out of place and in place, and prints its line.
    fn print_case(&mut self, case: &BenchCase) -> Result<()> {
        let collective = self.options.collective;
        let out_of_place = self.measure(case, BufferMode::OutOfPlace)?;
        let in_place = if collective == Collective::SendRecv {
            timing_cells([NOT_MEASURED; 4])
        } else {
            self.measure(case, BufferMode::InPlace)?
        };
        let op = if collective.reduces() { case.op.to_string() } else { "none".into() };
        let root = if collective.has_root() { self.options.root.to_string() } else { "-1".into() };
        let described =
            case_cells([&case.bytes().to_string(), &case.count.to_string(), &case.data_type.to_string(), &op, &root]);
        self.say(format!(" {described}{out_of_place}{in_place}"))
    }

    /// Checks and times `case`, adds the figures to the totals, and returns them as cells of the table.
    fn measure(&mut self, case: &BenchCase, mode: BufferMode) -> Result<String> {
        let mut wrong = 0;
        for _ in 0..self.options.check {
            wrong += self.buffers.check(case, mode)?;
        }
        let seconds = self.seconds_per_call(case, mode)?;
        let bandwidth = case.bytes() as f64 / seconds / 1e9;
        let bus_bandwidth = bandwidth * self.options.collective.bus_factor(self.comm.ranks());
        self.wrong += wrong;
        self.bus_bandwidth_sum += bus_bandwidth;
        self.timings += 1;

        let microseconds = seconds * 1e6;
        let wrong = if self.options.check > 0 { wrong.to_string() } else { NOT_MEASURED.into() };
        Ok(timing_cells([
            &format!("{microseconds:.2}"),
            &format!("{bandwidth:.2}"),
            &format!("{bus_bandwidth:.2}"),
            &wrong,
        ]))
    }

    /// The time of one call in the median batch, where a batch takes as long as its slowest rank.
    fn seconds_per_call(&mut self, case: &BenchCase, mode: BufferMode) -> Result<f64> {
        self.buffers.fill(case)?;
        self.buffers.run(case, mode, self.options.warmup_iters)?;
        let mut batches = [0.0; BATCHES];
        for batch in &mut batches {
            self.comm.barrier()?;
            let start = Instant::now();
            self.buffers.run(case, mode, self.options.iters)?;
            *batch = start.elapsed().as_secs_f64() / self.options.iters as f64;
        }
        self.comm.all_reduce_in_place(&mut batches, Op::Max)?;
        batches.sort_by(f64::total_cmp);
        Ok(batches[BATCHES / 2])
    }

    fn print_footer(&self) -> Result<()> {
        if self.options.check > 0 {
            let verdict = if self.wrong == 0 { "OK" } else { "FAILED" };
            self.say(format!("# Out of bounds values : {} {verdict}", self.wrong))?;
        }
        self.say(format!("# Avg bus bandwidth    : {:.4}", self.bus_bandwidth_sum / f64::from(self.timings)))
    }
}

/// The columns that describe a case.
fn case_cells([size, count, data_type, op, root]: [&str; 5]) -> String {
    format!("{size:>12} {count:>12} {data_type:>7} {op:>8} {root:>5}")
}

/// The columns of one timing. A line has them twice: out of place, and in place.
fn timing_cells([time, bandwidth, bus_bandwidth, wrong]: [&str; 4]) -> String {
    format!(" {time:>10} {bandwidth:>7} {bus_bandwidth:>7} {wrong:>7}")
}
