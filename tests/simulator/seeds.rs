//! Runs a range of seeds, and reports those that fail.

use std::cell::RefCell;
use std::ops::Range;
use std::panic::{self, AssertUnwindSafe};
use std::process::ExitCode;
use std::rc::Rc;
use std::thread;
use std::time::Instant;

use nccl_stub::simulated;

use crate::job::Job;
use crate::scenario::Scenario;
use crate::{checks, memory};

const USAGE: &str = "usage: scripts/simulate [SEED | FIRST..END] [--keep-going]";
/// One seed in this many is run twice, to show that it replays.
const REPLAYED: u64 = 200;
/// Seeds that show a rare fault, and so follow every range that starts at 0. They hold while the draws are unchanged.
#[rustfmt::skip]
const RARE: [u64; 12] = [
    20_441,  // A rank exits after its last collective, in which another is paused.
    31_232,  // A rank dies in the last collective, as all its neighbours exit.
    41_192,  // A rank's connection to the rendezvous is reset after the others have joined.
    89_725,  // The survivor that opened the rendezvous dies between a replacement's application and its own.
    117_130, // A cut lies between two ranks that are neighbours only in a child.
    150_112, // The rendezvous's host is stopped after it has let all but one of the ranks go.
    155_284, // Behind a proxy, a data link is reset during an outage, and only the sender sees it.
    290_320, // A rank dies behind a proxy, at the end of a long link.
    317_618, // A rank is paused as it dials, for longer than a firewall remembers an idle connection.
    471_382, // Many threads on a slow host reach their deadlines while a probe is being answered.
    471_521, // One rank needs every kind of scratch memory.
    785_195, // A child waits for the last data of a rank that has left, on a path that the parent has found cut.
];

thread_local!(static FIRST_PANIC: RefCell<Option<String>> = const { RefCell::new(None) });

pub fn run() -> ExitCode {
    let arguments: Vec<_> = std::env::args().skip(1).collect();
    let keeps_going = arguments.get(1).is_some_and(|flag| flag == "--keep-going");
    let Some(seeds) = arguments.first().and_then(|text| parse(text)) else {
        eprintln!("{USAGE}");
        return ExitCode::FAILURE;
    };
    memory::prepare();
    panic::set_hook(Box::new(|panic| FIRST_PANIC.with_borrow_mut(|first| _ = first.get_or_insert(panic.to_string()))));

    let began = Instant::now();
    let is_single = seeds.end == seeds.start + 1;
    let rare = RARE.into_iter().filter(|seed| seeds.start == 0 && !is_single && !seeds.contains(seed));
    let mut remaining = seeds.clone().chain(rare);
    let mut passed = 0;
    let mut failed = 0;
    // A pretend thread that is abandoned as it unwinds leaves the real one panicking for good, so each failure is
    // followed by a new thread.
    loop {
        let first_failure = thread::scope(|scope| {
            scope.spawn(|| run_until_failure(&mut remaining, is_single, &mut passed)).join().unwrap()
        });
        let Some(seed) = first_failure else { break };
        failed += 1;
        if !keeps_going {
            println!("`scripts/simulate {seed}` replays it");
            break;
        }
    }
    println!("the seeds took {:.1} s", began.elapsed().as_secs_f64());
    println!("simulator: {passed} passed, {failed} failed");
    if failed == 0 { ExitCode::SUCCESS } else { ExitCode::FAILURE }
}

/// Counts the seeds that pass, and returns the first that fails.
fn run_until_failure(seeds: &mut impl Iterator<Item = u64>, tells_all: bool, passed: &mut u64) -> Option<u64> {
    for seed in seeds {
        if let Err(cause) = try_seed(seed, tells_all) {
            println!("seed {seed} failed: {}", cause.replace('\n', " "));
            return Some(seed);
        }
        *passed += 1;
    }
    None
}

fn parse(text: &str) -> Option<Range<u64>> {
    match text.split_once("..") {
        Some((first, end)) => Some(first.parse().ok()?..end.parse().ok()?),
        None => text.parse().ok().map(|seed| seed..seed + 1),
    }
}

fn try_seed(seed: u64, tells_all: bool) -> Result<(), String> {
    let (job, turns) = simulate(seed, tells_all)?;
    checks::check(&job.scenario, &job.history.borrow())?;
    if seed.is_multiple_of(REPLAYED) && simulate(seed, false)?.1 != turns {
        return Err("a second run took another course".into());
    }
    Ok(())
}

/// Returns the job once it has ended, and how many turns its threads took.
fn simulate(seed: u64, tells_all: bool) -> Result<(Rc<Job>, u64), String> {
    let scenario = Scenario::new(seed);
    if tells_all {
        println!("{scenario}");
    }
    memory::reset();
    let schedule = scenario.schedule;
    let job = Job::new(scenario, tells_all);
    let conductor = job.clone();
    let run = AssertUnwindSafe(|| simulated::run(schedule, move || conductor.conduct()));
    let turns = panic::catch_unwind(run).unwrap_or_default();
    // The library catches a panic in a request, so the run may have gone on.
    FIRST_PANIC.take().map_or(Ok((job, turns)), Err)
}
