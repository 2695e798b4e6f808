//! The CPU engine's figures that have no peer: start-up, memory, waiting, custom reducers and overlap.
//!
//! Ranks are processes, made by running this program again. It reads `/proc`, so it needs Linux.

use std::hint::black_box;
use std::io::{BufRead, BufReader, Write};
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};
use std::{env, fs, thread};

use nccl_stub::{Communicator, Config, Op, UniqueId};

const MIB: usize = 1 << 20;

fn main() {
    if let Ok(role) = env::var("ENGINE_BENCH_ROLE") {
        let [case, rank, ranks] = role.split(' ').collect::<Vec<_>>()[..] else { panic!("a bad role") };
        return rank_main(case, rank.parse().unwrap(), ranks.parse().unwrap());
    }
    let joins = (0..21).map(|_| world("start-up", 8)[0]).collect();
    println!("8 ranks join and finish an all-reduce: {:.1} ms (median of 21)", median(joins));
    for (case, ranks, size) in [("memory-1024", 2, "1 GiB"), ("memory-16", 8, "16 MiB"), ("memory-16", 64, "16 MiB")] {
        let figures = world(case, ranks);
        println!(
            "{ranks} ranks, {size}: at most {:.1} MiB shared and {:.1} MiB private for a rank",
            figures[0], figures[1]
        );
    }
    println!("A rank that waits 5 s uses {:.2}% of a core", world("waiting", 2)[0]);
    for (case, way) in [("custom", "out of place"), ("custom-in-place", "in place")] {
        println!("A closure's f32 sum at 1 MiB, {way}, takes {:.2} times the built-in's time", world(case, 2)[0]);
    }
    for (case, work) in [("overlap-sleep", "waits, as on a GPU or a disk"), ("overlap-compute", "computes")] {
        let figures = world(case, 2);
        println!(
            "A background all-reduce of 16 MiB ({:.1} ms) is {:.0}% hidden while the caller {work}",
            figures[1], figures[0]
        );
    }
}

/// Runs a case, and returns the largest value of each figure that the ranks print.
fn world(case: &str, ranks: usize) -> Vec<f64> {
    let start = |rank| {
        let mut command = Command::new(env::current_exe().unwrap());
        command.env("ENGINE_BENCH_ROLE", format!("{case} {rank} {ranks}")).stdin(Stdio::piped()).stdout(Stdio::piped());
        let mut child = command.spawn().unwrap();
        let mut lines = BufReader::new(child.stdout.take().unwrap()).lines().map(Result::unwrap);
        assert_eq!(lines.next().unwrap(), "started");
        (child, lines)
    };
    let mut children: Vec<_> = (0..ranks).map(start).collect();
    let began = Instant::now();
    let id = UniqueId::new().unwrap();
    for (child, _) in children.iter_mut() {
        writeln!(child.stdin.as_mut().unwrap(), "{id}").unwrap();
    }
    let lines: Vec<_> = children.iter_mut().map(|(_, lines)| lines.next().unwrap()).collect();
    let elapsed = began.elapsed().as_secs_f64() * 1e3;
    for (mut child, _) in children {
        assert!(child.wait().unwrap().success());
    }
    let figures =
        lines.iter().map(|line| line.split_whitespace().map(|word| word.parse().unwrap()).collect::<Vec<f64>>());
    let largest = figures.reduce(|most, next| most.iter().zip(next).map(|(most, next)| most.max(next)).collect());
    if case == "start-up" { vec![elapsed] } else { largest.unwrap() }
}

fn rank_main(case: &str, rank: usize, ranks: usize) {
    println!("started");
    let mut input = std::io::stdin().lines();
    let id = input.next().unwrap().unwrap().parse().unwrap();
    let private_before = status("RssAnon");
    let comm = &Communicator::join(&id, rank, ranks, Config::new().timeout(Duration::from_secs(120))).unwrap();
    let figures = match case.split_once('-').unwrap_or((case, "")) {
        ("start", _) => comm.all_reduce_in_place(&mut [1.0f32], Op::Sum).map(|()| Vec::new()).unwrap(),
        ("memory", mebibytes) => memory(comm, mebibytes.parse().unwrap(), private_before),
        ("waiting", _) => waiting(comm),
        ("custom", way) => custom(comm, way == "in-place"),
        (_, work) => overlap(comm, work == "sleep"),
    };
    println!("{}", figures.iter().map(f64::to_string).collect::<Vec<_>>().join(" "));
    // Leaving early would take a core from the ranks that are still being timed.
    input.next();
}

/// A figure of `/proc/self/status`, in MiB.
fn status(name: &str) -> f64 {
    let status = fs::read_to_string("/proc/self/status").unwrap();
    let line = status.lines().find(|line| line.starts_with(name)).unwrap();
    line.split_whitespace().nth(1).unwrap().parse::<f64>().unwrap() / 1024.0
}

fn memory(comm: &Communicator, mebibytes: usize, private_before: f64) -> Vec<f64> {
    let mut data = vec![1.0f32; mebibytes * MIB / 4];
    for len in [data.len(), 100_000, 10] {
        comm.all_reduce_in_place(&mut data[..len], Op::Avg).unwrap();
    }
    comm.all_to_all_in_place(&mut data).unwrap();
    comm.broadcast_in_place(&mut data, 0).unwrap();
    vec![status("RssShmem"), status("RssAnon") - private_before - mebibytes as f64]
}

fn waiting(comm: &Communicator) -> Vec<f64> {
    let nanoseconds = || -> f64 {
        let stat = |task: fs::DirEntry| fs::read_to_string(task.path().join("schedstat")).unwrap();
        let tasks = fs::read_dir("/proc/self/task").unwrap().map(|task| stat(task.unwrap()));
        tasks.map(|stat| stat.split(' ').next().unwrap().parse::<f64>().unwrap()).sum()
    };
    let before = nanoseconds();
    thread::sleep(Duration::from_secs(if comm.rank() == 1 { 5 } else { 0 }));
    comm.barrier().unwrap();
    vec![(nanoseconds() - before) / 5e9 * 100.0]
}

/// The seconds that `work` takes on the slowest rank.
fn time(comm: &Communicator, work: impl FnOnce()) -> f64 {
    comm.barrier().unwrap();
    let began = Instant::now();
    work();
    let mut elapsed = [began.elapsed().as_secs_f64()];
    comm.all_reduce_in_place(&mut elapsed, Op::Max).unwrap();
    elapsed[0]
}

fn custom(comm: &Communicator, in_place: bool) -> Vec<f64> {
    let mut send = vec![0.0f32; MIB / 4];
    let mut recv = vec![0.0; MIB / 4];
    let add = |total: &mut [f32], next: &[f32]| total.iter_mut().zip(next).for_each(|(total, next)| *total += next);
    let mut sample = |is_custom| {
        if in_place {
            recv.fill(1.0)
        } else {
            send.fill(1.0)
        }
        let seconds = time(comm, || {
            match (is_custom, in_place) {
                (true, true) => comm.all_reduce_in_place(&mut recv, add),
                (true, false) => comm.all_reduce(&send, &mut recv, add),
                (false, true) => comm.all_reduce_in_place(&mut recv, Op::Sum),
                (false, false) => comm.all_reduce(&send, &mut recv, Op::Sum),
            }
            .unwrap();
        });
        assert!(recv.iter().all(|&sum| sum == 2.0));
        seconds
    };
    vec![median((0..1000).map(|_| sample(true) / sample(false)).collect())]
}

/// The share of an all-reduce's time that disappears behind 10 ms of other work.
fn overlap(comm: &Communicator, sleeps: bool) -> Vec<f64> {
    let compute = |steps: u64| (0..steps).fold(0u64, |state, step| black_box(state ^ step).wrapping_mul(31));
    let steps = (1e7 * 0.01 / time(comm, || _ = compute(10_000_000))) as u64;
    let work = || if sleeps { thread::sleep(Duration::from_millis(10)) } else { _ = compute(steps) };
    let mut data = vec![0.0f32; 4 * MIB];
    let mut hidden_percentages = Vec::new();
    let mut milliseconds_alone = Vec::new();
    for _ in 0..51 {
        let alone = time(comm, || comm.all_reduce_in_place(&mut data, Op::Sum).unwrap());
        let together = time(comm, || {
            let request = comm.start_all_reduce(std::mem::take(&mut data), Op::Sum);
            work();
            data = request.wait().unwrap();
        });
        let hidden = alone + time(comm, work) - together;
        hidden_percentages.push(hidden / alone * 100.0);
        milliseconds_alone.push(alone * 1e3);
    }
    vec![median(hidden_percentages), median(milliseconds_alone)]
}

fn median(mut values: Vec<f64>) -> f64 {
    values.sort_by(f64::total_cmp);
    values[values.len() / 2]
}
