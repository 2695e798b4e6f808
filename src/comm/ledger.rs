//! Counts and times calls, for each label and operation, and gives each a `tracing` span.
//!
//! Reading the clock twice would add a third to the smallest call. So waits are timed by the engine, which reads the
//! clock then anyway, and of the small calls only a sample is timed as a whole.

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use tracing::level_filters::LevelFilter;
use tracing::span::EnteredSpan;

use super::stats::{CallStats, Stats};
use crate::engine::Waits;
use crate::operation::{LabelHash, Operation, World};
use crate::os::lock;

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
    calls: AtomicU64,
    bytes: AtomicU64,
    waiting: AtomicU64,
    moving: AtomicU64,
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
    accounts: Mutex<BTreeMap<LabelHash, Account>>,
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
        Self { label, text: label.remember(text), rows: Arc::new(std::array::from_fn(|_| Counters::default())) }
    }

    /// Adds to a call's bytes, once it has learnt how many it receives.
    pub fn add_bytes(&self, operation: Operation, bytes: usize) {
        self.rows[operation as usize].bytes.fetch_add(bytes as u64, Relaxed);
    }
}

impl Ledger {
    pub fn new(world: World, waits: Arc<Waits>) -> Self {
        Self { world, waits, accounts: Mutex::default() }
    }

    pub fn account(&self, text: &str) -> Account {
        let (label, mut accounts) = (LabelHash::of(text), lock(&self.accounts));
        if accounts.len() <= MAX_LABELS || accounts.contains_key(&label) {
            return accounts.entry(label).or_insert_with(|| Account::new(text)).clone();
        }
        let others = accounts.entry(LabelHash::of(OTHER_LABELS)).or_insert_with(|| Account::new(OTHER_LABELS));
        Account { label, text: label.remember(text), rows: others.rows.clone() }
    }

    /// Runs `call`, which is one task, and counts it.
    #[inline(always)]
    pub fn measure<T>(&self, account: &Account, operation: Operation, bytes: usize, call: impl FnOnce() -> T) -> T {
        let row = &account.rows[operation as usize];
        // Such collectives do not overlap, which spares them two locked instructions.
        let is_alone = operation.is_collective_with_data() && self.world.ranks > 1;
        let add = |counter: &AtomicU64, more: u64| {
            if !is_alone {
                return counter.fetch_add(more, Relaxed);
            }
            let before = counter.load(Relaxed);
            counter.store(before + more, Relaxed);
            before
        };
        let (earlier, _) = (add(&row.calls, 1), add(&row.bytes, bytes as u64));
        let is_timed = earlier < SAMPLE_PERIOD || bytes >= ALWAYS_TIMED || LevelFilter::current() >= LevelFilter::DEBUG;
        let timer = (is_timed || earlier.is_multiple_of(SAMPLE_PERIOD))
            .then(|| self.start(account, operation.describe().name, bytes, if is_timed { 1 } else { SAMPLE_PERIOD }));
        let waited_before = self.waits.total();
        let outcome = call();
        if timer.is_some() || self.waits.total() != waited_before {
            self.stop(timer, waited_before, std::iter::once(row));
        }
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
            account.rows[operation as usize].calls.fetch_add(1, Relaxed);
            account.add_bytes(operation, bytes);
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
            let used = Operation::ALL.iter().zip(account.rows.iter()).filter(|(_, row)| row.calls.load(Relaxed) > 0);
            rows.extend(used.map(|(operation, row)| CallStats {
                operation: operation.describe().name,
                label: account.text.to_string(),
                calls: row.calls.load(Relaxed),
                bytes: row.bytes.load(Relaxed),
                waiting: Duration::from_nanos(row.waiting.load(Relaxed)),
                moving: Duration::from_nanos(row.moving.load(Relaxed)),
            }));
        }
        rows.sort_by(|left, right| (left.operation, &left.label).cmp(&(right.operation, &right.label)));
        Stats { rank: self.world.rank, rows, waited_for: self.waits.by_rank() }
    }
}
