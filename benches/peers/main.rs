//! One rank of the comparison with other libraries. `compare.py` builds the peers' shims and launches it.
//!
//! All contenders run in the same processes, turn by turn, so that each ratio is of two times taken under the
//! same conditions. Both buffers are rewritten before each sample and every result is checked.

mod contenders;

use std::path::PathBuf;
use std::time::Instant;

use clap::{Parser, ValueEnum};
use contenders::{Collective, Contender, DropIn, Peer};
use nccl_stub::{Communicator, Config, Op};

#[derive(Parser)]
struct Arguments {
    /// The peer's shim.
    #[arg(long)]
    peer: Option<PathBuf>,
    #[arg(long)]
    drop_in: Option<PathBuf>,
    /// An empty folder in which a peer's ranks can meet.
    #[arg(long, default_value = ".")]
    folder: PathBuf,
    /// Each a collective and the bytes in the larger of its buffers, such as `all-reduce:1024`.
    #[arg(long, value_delimiter = ',', value_parser = parse_case)]
    cases: Vec<(Collective, usize)>,
    /// Also counts the bytes that leave each host by this network interface.
    #[arg(long)]
    interface: Option<String>,
    /// The fewest samples of each contender, for each case.
    #[arg(long, default_value_t = 11)]
    samples: usize,
    /// Starts the buffers this many floats past a page boundary.
    #[arg(long, default_value_t = 0)]
    offset: usize,
    /// Gives each contender buffers of its own, in its shared memory if it has any.
    #[arg(long)]
    shared: bool,
    /// About how long to spend on each collective and size.
    #[arg(long, default_value_t = 1.0)]
    seconds: f64,
    /// Passed by `cargo bench`.
    #[arg(long, hide = true)]
    bench: bool,
}

fn parse_case(text: &str) -> Result<(Collective, usize), String> {
    let (name, bytes) = text.split_once(':').ok_or("expected COLLECTIVE:BYTES")?;
    Ok((Collective::from_str(name, true)?, bytes.parse().map_err(|error| format!("{error}"))?))
}

/// The bytes that this host has sent by `interface`, with the packets' headers.
fn sent_bytes(interface: Option<&str>) -> f64 {
    let read = |name| std::fs::read_to_string(format!("/sys/class/net/{name}/statistics/tx_bytes")).unwrap();
    interface.map_or(0.0, |name| read(name).trim().parse().unwrap())
}

/// Values repeat after this many floats.
const PERIOD: usize = 1021;

fn value(rank: usize, sample: usize, index: usize) -> f32 {
    ((index + 7 * sample) % PERIOD + rank) as f32
}

/// One collective at one size.
struct Case<'a> {
    comm: &'a Communicator,
    interface: Option<&'a str>,
    collective: Collective,
    /// Floats in one rank's block.
    count: usize,
    /// Calls in a sample. A short call takes little longer than reading the clock does.
    calls: usize,
    send: &'a mut [f32],
    recv: &'a mut [f32],
}

impl Case<'_> {
    /// The microseconds that one call took on this rank, and the bytes that left its host meanwhile.
    fn sample(&mut self, contender: &dyn Contender, sample: usize) -> [f64; 2] {
        let in_place = matches!(self.collective, Collective::AllReduceInPlace | Collective::Broadcast);
        let period: Vec<_> = (0..PERIOD).map(|index| value(self.comm.rank(), sample, index)).collect();
        // Otherwise a contender would start with the output in whichever core's cache the last one left it.
        self.recv.fill(-1.0);
        let input = if in_place { &mut *self.recv } else { &mut *self.send };
        for part in input.chunks_mut(PERIOD) {
            part.copy_from_slice(&period[..part.len()]);
        }
        let before = sent_bytes(self.interface);
        // The second barrier finds every rank awake, so that they all leave it together.
        for _ in 0..2 {
            self.comm.barrier().unwrap();
        }
        let began = Instant::now();
        for _ in 0..self.calls {
            contender.run(self.collective, self.send, self.recv, self.count);
        }
        let elapsed = began.elapsed();
        // Checking must not take a core from a rank that is still being timed.
        self.comm.barrier().unwrap();
        let sent = sent_bytes(self.interface) - before;
        self.check(sample);
        [elapsed.as_secs_f64() * 1e6, sent].map(|total| total / self.calls as f64)
    }

    fn check(&self, sample: usize) {
        let rank = self.comm.rank();
        let ranks = self.comm.ranks();
        let count = self.count;
        let sum = |index| (0..ranks).map(|from| value(from, sample, index)).sum::<f32>();
        for (from, block) in self.recv.chunks(count).enumerate() {
            let (head, rest) = block.split_at(count.min(PERIOD));
            for (index, &found) in head.iter().enumerate() {
                let expected = match self.collective {
                    Collective::AllReduce => sum(index),
                    Collective::AllReduceInPlace => sum(index) * (ranks as f32).powi(self.calls as i32 - 1),
                    Collective::AllGather => value(from, sample, index),
                    Collective::ReduceScatter => sum(rank * count + index),
                    Collective::Broadcast => value(0, sample, index),
                    Collective::AllToAll => value(from, sample, rank * count + index),
                };
                assert!(
                    (found - expected).abs() <= expected * 1e-5,
                    "{:?}: {found} is not {expected}",
                    self.collective
                );
            }
            let head: &[u8] = bytemuck::cast_slice(head);
            assert!(
                rest.chunks(PERIOD).all(|part| head.starts_with(bytemuck::cast_slice(part))),
                "{:?}",
                self.collective
            );
        }
    }
}

fn quantile(mut values: Vec<f64>, fraction: f64) -> f64 {
    values.sort_by(f64::total_cmp);
    values[((values.len() - 1) as f64 * fraction).round() as usize]
}

fn main() {
    let arguments = Arguments::parse();
    let Some(shim) = &arguments.peer else { return println!("Run benches/peers/compare.py, which launches this.") };
    let comm = &Communicator::from_env(Config::new()).unwrap();
    let peer = Peer::start(shim, comm, &arguments.folder);
    let drop_in = arguments.drop_in.as_ref().map(|path| DropIn::start(path, comm));
    let mut contenders: Vec<(&str, &dyn Contender)> = vec![("peer", &peer), ("rust", comm)];
    contenders.extend(drop_in.as_ref().map(|drop_in| ("drop-in", drop_in as _)));

    let most = arguments.cases.iter().map(|case| case.1).max().unwrap() / 4 + comm.ranks() + arguments.offset + 1024;
    let mut buffers: Vec<_> = if arguments.shared {
        contenders.iter().map(|(_, contender)| [(); 2].map(|()| contender.allocate_shared(most))).collect()
    } else {
        vec![[(); 2].map(|()| vec![0.0; most].leak())]
    };
    for &(collective, bytes) in &arguments.cases {
        let blocks = match collective {
            Collective::AllGather => [1, comm.ranks()],
            Collective::ReduceScatter => [comm.ranks(), 1],
            Collective::AllToAll => [comm.ranks(); 2],
            _ => [1, 1],
        };
        let count = (bytes / 4).div_ceil(blocks[0].max(blocks[1]));
        let calls = if bytes <= 4096 { 16 } else { 1 };
        let interface = arguments.interface.as_deref();
        let mut cases = Vec::from_iter(buffers.iter_mut().map(|pair| {
            let [send, recv] = pair.each_mut().map(|buffer| {
                let start = buffer.as_ptr().align_offset(4096) + arguments.offset;
                &mut buffer[start..]
            });
            let send = &mut send[..count * blocks[0]];
            let recv = &mut recv[..count * blocks[1]];
            Case { comm, interface, collective, count, calls, send, recv }
        }));

        let mut times = vec![Vec::new(); contenders.len()];
        let mut traffic = vec![Vec::new(); contenders.len()];
        let began = Instant::now();
        for round in 0.. {
            for turn in 0..contenders.len() {
                let index = (round + turn) % contenders.len();
                let case = &mut cases[if arguments.shared { index } else { 0 }];
                let [time, sent] = case.sample(contenders[index].1, round * contenders.len() + turn);
                // The first rounds warm up.
                if round >= 2 {
                    times[index].push(time);
                    traffic[index].push(sent);
                }
            }
            let mut is_enough =
                [u8::from(round > arguments.samples && began.elapsed().as_secs_f64() > arguments.seconds)];
            comm.broadcast_in_place(&mut is_enough, 0).unwrap();
            if is_enough == [1] {
                break;
            }
        }
        // A collective takes as long as its slowest rank.
        for samples in times.iter_mut().chain(&mut traffic) {
            comm.all_reduce_in_place(samples, Op::Max).unwrap();
        }
        if comm.rank() != 0 {
            continue;
        }
        for (((name, _), own), sent) in contenders.iter().zip(&times).zip(traffic) {
            let speedup = quantile(times[0].iter().zip(own).map(|(peer, own)| peer / own).collect(), 0.5);
            let [median, p99] = [0.5, 0.99].map(|fraction| quantile(own.clone(), fraction));
            println!("result {collective:?} {bytes} {name} {median:.3} {p99:.3} {speedup:.3} {}", quantile(sent, 0.5));
        }
    }
    comm.barrier().unwrap();
}
