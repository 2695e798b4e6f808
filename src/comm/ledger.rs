//! Counts and times calls, for each label and operation, and gives each a `tracing` span.
//!
//! Reading the clock twice would add a third to the smallest call. So waits are timed by the engine, which reads the
//! clock then anyway, and of the small calls only a sample is timed as a whole.

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicU64, AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use tracing::level_filters::LevelFilter;
use tracing::span::EnteredSpan;

use super::stats::{CallStats, Stats};
use crate::engine::Waits;
use crate::operation::{LabelHash, Operation, Task, World};
use crate::os::{lock, thread_token};

/// After this many calls, one small call in this many is timed. A prime keeps out of step with a program's loops.
const SAMPLE_PERIOD: u64 = 127;
/// Calls of this many bytes are always timed.
const ALWAYS_TIMED: usize = 64 << 10;
/// Labels past this many share one set of counters, so that a label for each round does not fill the memory.
const MAX_LABELS: usize = 1024;
const OTHER_LABELS: &str = "(others)";

/// Times are in nanoseconds. Relaxed throughout, since they guard no data.
#[derive(Default)]
struct Counters {
    /// Has one writer at a time, which spares most calls two locked instructions.
    sole: Tally,
    /// Where calls may overlap, the thread that writes `sole`.
    first_thread: AtomicUsize,
    /// For all other threads.
    shared: Tally,
    waiting: AtomicU64,
    moving: AtomicU64,
}

#[derive(Default)]
struct Tally {
    calls: AtomicU64,
    bytes: AtomicU64,
}

impl Counters {
    fn calls(&self) -> u64 {
        self.sole.calls.load(Relaxed) + self.shared.calls.load(Relaxed)
    }
}

/// Both count a call, and return how many came before it.
impl Tally {
    fn add(&self, bytes: usize) -> u64 {
        self.bytes.fetch_add(bytes as u64, Relaxed);
        self.calls.fetch_add(1, Relaxed)
    }

    #[inline(always)]
    fn add_alone(&self, bytes: usize) -> u64 {
        let earlier = self.calls.load(Relaxed);
        self.calls.store(earlier + 1, Relaxed);
        self.bytes.store(self.bytes.load(Relaxed) + bytes as u64, Relaxed);
        earlier
    }
}

/// How many calls' time a call stands for, after `earlier` others. With 0 it is not timed.
#[inline(always)]
fn weight(earlier: u64, bytes: usize) -> u64 {
    if earlier < SAMPLE_PERIOD || bytes >= ALWAYS_TIMED || LevelFilter::current() >= LevelFilter::DEBUG {
        return 1;
    }
    if earlier.is_multiple_of(SAMPLE_PERIOD) { SAMPLE_PERIOD } else { 0 }
}

type Rows = [Counters; Operation::ALL.len()];

/// A label, and where its calls are counted.
#[derive(Clone)]
pub(super) struct Account {
    pub label: LabelHash,
    text: Arc<str>,
    rows: Arc<Rows>,
}

/// One communicator's accounts.
pub(super) struct Ledger {
    world: World,
    waits: Arc<Waits>,
    /// By the label's whole text, so that a label that is used again is not hashed again.
    accounts: Mutex<BTreeMap<Box<str>, Account>>,
}

struct Timer {
    began: Instant,
    /// How many calls this one stands for.
    weight: u64,
    _span: EnteredSpan,
}

impl Account {
    fn new(text: &str) -> Self {
        let label = LabelHash::of(text);
        Self { label, text: label.remember(text, 0), rows: Arc::new(std::array::from_fn(|_| Counters::default())) }
    }

    /// Adds to a call's bytes, once it has learnt how many it receives.
    pub fn add_bytes(&self, operation: Operation, bytes: usize) {
        self.rows[operation as usize].shared.bytes.fetch_add(bytes as u64, Relaxed);
    }
}

impl Ledger {
    pub fn new(world: World, waits: Arc<Waits>) -> Self {
        Self { world, waits, accounts: Mutex::default() }
    }

    pub fn account(&self, text: &str) -> Account {
        let mut accounts = lock(&self.accounts);
        if let Some(account) = accounts.get(text) {
            return account.clone();
        }
        if accounts.len() <= MAX_LABELS {
            return accounts.entry(text.into()).or_insert(Account::new(text)).clone();
        }
        let others = accounts.entry(OTHER_LABELS.into()).or_insert_with(|| Account::new(OTHER_LABELS));
        let label = LabelHash::of(text);
        Account { label, text: label.remember(text, 0), rows: others.rows.clone() }
    }

    /// Runs `task` with `call`, and counts it.
    #[inline(always)]
    pub fn measure<T>(&self, account: &Account, task: &Task<'_>, call: impl Fn(&Task<'_>) -> T) -> T {
        let (row, bytes) = (&account.rows[task.operation as usize], task.bytes());
        // Collectives with data do not overlap, unless the world is of one.
        let is_sole_writer = task.operation.is_collective_with_data() && self.world.ranks > 1
            || row.first_thread.load(Relaxed) == thread_token();
        let earlier = row.sole.calls.load(Relaxed);
        if !is_sole_writer || weight(earlier, bytes) != 0 {
            return self.measure_slowly(account, task, is_sole_writer, &call);
        }
        row.sole.add_alone(bytes);
        let waited_before = self.waits.total();
        let outcome = call(task);
        if self.waits.total() != waited_before {
            row.waiting.fetch_add(self.waits.total() - waited_before, Relaxed);
        }
        outcome
    }

    #[cold]
    #[inline(never)]
    fn measure_slowly<T>(
        &self,
        account: &Account,
        task: &Task<'_>,
        is_sole_writer: bool,
        call: &dyn Fn(&Task<'_>) -> T,
    ) -> T {
        let (row, bytes) = (&account.rows[task.operation as usize], task.bytes());
        let is_first = || {
            row.first_thread.load(Relaxed) == 0
                && row.first_thread.compare_exchange(0, thread_token(), Relaxed, Relaxed).is_ok()
        };
        let earlier = if is_sole_writer || is_first() { row.sole.add_alone(bytes) } else { row.shared.add(bytes) };
        let weight = weight(earlier, bytes);
        let timer = (weight != 0).then(|| self.start(account, task.operation.describe().name, bytes, weight));
        let waited_before = self.waits.total();
        let outcome = call(task);
        self.stop(timer, waited_before, std::iter::once(row));
        outcome
    }

    /// Runs `call`, and counts it as `parts`, each an operation and its bytes. They share its time equally.
    pub fn measure_parts<T>(
        &self,
        account: &Account,
        name: &str,
        parts: impl ExactSizeIterator<Item = (Operation, usize)> + Clone,
        call: impl FnOnce() -> T,
    ) -> T {
        for (operation, bytes) in parts.clone() {
            account.rows[operation as usize].shared.add(bytes);
        }
        let timer = self.start(account, name, parts.clone().map(|(_, bytes)| bytes).sum(), 1);
        let waited_before = self.waits.total();
        let outcome = call();
        self.stop(Some(timer), waited_before, parts.map(|(operation, _)| &account.rows[operation as usize]));
        outcome
    }

    #[cold]
    fn start(&self, account: &Account, operation: &str, bytes: usize, weight: u64) -> Timer {
        let span = tracing::debug_span!("call", operation, label = &*account.text, bytes, rank = self.world.rank);
        Timer { _span: span.entered(), weight, began: Instant::now() }
    }

    #[cold]
    fn stop<'a>(&self, timer: Option<Timer>, waited_before: u64, rows: impl ExactSizeIterator<Item = &'a Counters>) {
        let (waiting, shares) = (self.waits.total() - waited_before, rows.len() as u64);
        let moving =
            timer.map_or(0, |timer| (timer.began.elapsed().as_nanos() as u64).saturating_sub(waiting) * timer.weight);
        for row in rows {
            row.waiting.fetch_add(waiting / shares, Relaxed);
            row.moving.fetch_add(moving / shares, Relaxed);
        }
    }

    pub fn stats(&self) -> Stats {
        let mut rows = Vec::new();
        for account in lock(&self.accounts).values() {
            let used = Operation::ALL.iter().zip(account.rows.iter()).filter(|(_, row)| row.calls() > 0);
            rows.extend(used.map(|(operation, row)| CallStats {
                operation: operation.describe().name,
                label: account.text.to_string(),
                calls: row.calls(),
                bytes: row.sole.bytes.load(Relaxed) + row.shared.bytes.load(Relaxed),
                waiting: Duration::from_nanos(row.waiting.load(Relaxed)),
                moving: Duration::from_nanos(row.moving.load(Relaxed)),
            }));
        }
        rows.sort_by(|left, right| (left.operation, &left.label).cmp(&(right.operation, &right.label)));
        Stats { rank: self.world.rank, rows, waited_for: self.waits.by_rank() }
    }
}
