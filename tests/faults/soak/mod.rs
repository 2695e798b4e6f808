//! Seeded jobs with random faults: even seeds have one, and odd seeds several.
//!
//! `cargo test --test faults -- --ignored --nocapture soak::` runs 1,000, as root, since some have their network
//! cut. `SOAK_SEED` gives the first seed and `SOAK_JOBS` the count, and a job that fails is named by its plan. A seed
//! fixes the plan, though not how the processes are scheduled.

mod several;
mod single;

use std::collections::BTreeMap;
use std::fmt::Debug;
use std::sync::Mutex;
use std::sync::atomic::{AtomicU64, Ordering};
use std::{env, thread};

use crate::harness::each;

#[test]
fn a_few_jobs() {
    soak(0, 24, 6, false);
}

#[test]
#[ignore = "takes minutes, and needs root"]
fn a_thousand_jobs() {
    let setting = |name, default| env::var(name).map_or(default, |value| value.parse().expect("a whole number"));
    soak(setting("SOAK_SEED", 0), setting("SOAK_JOBS", 1000), 12, true);
}

fn run<P: Debug + Sync, T: Send>(plan: &P, run: fn(&P) -> T) -> T {
    let named = thread::Builder::new().name(format!("{plan:?}"));
    thread::scope(|scope| named.spawn_scoped(scope, || run(plan)).unwrap().join().expect("the job went wrong"))
}

fn soak(first_seed: u64, jobs: u64, at_once: usize, may_cut: bool) {
    let next = AtomicU64::new(0);
    let delays = Mutex::new(BTreeMap::<_, Vec<_>>::new());
    let record = |what: String, delay| delays.lock().unwrap().entry(what).or_default().push(delay);
    each(&vec![(); at_once], |()| {
        let numbers = std::iter::repeat_with(|| next.fetch_add(1, Ordering::Relaxed)).take_while(|&job| job < jobs);
        for seed in numbers.map(|job| first_seed + job) {
            if seed % 2 == 0 {
                let plan = single::Plan::new(seed);
                record(format!("{:?} in {:?}", plan.fault, plan.phase), run(&plan, single::Plan::run));
            } else {
                let plan = several::Plan::new(seed, may_cut);
                run(&plan, several::Plan::run);
                for fault in plan.faults.iter() {
                    record(format!("{:?} in training", fault.kind), None);
                }
            }
        }
    });
    for (what, mut delays) in delays.into_inner().unwrap() {
        let count = delays.len();
        delays.sort();
        let delays: Vec<_> = delays.into_iter().flatten().collect();
        let spread = delays
            .last()
            .map(|worst| format!(", known to all in {:.1?}, at worst {worst:.1?}", delays[delays.len() / 2]));
        println!("{what}: {count} times{}", spread.unwrap_or_default());
    }
}
