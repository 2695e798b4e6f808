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

/// The first calls, up to this many, are all timed. After them, one small call in this many is timed. The number is
/// prime so that the sample does not fall into step with a program's loops.
const SAMPLE_PERIOD: u64 = 127;
/// Calls of at least this many bytes are always timed.
const ALWAYS_TIMED: usize = 64 << 10;
/// Labels past this many share one set of counters, so that a label for each boosting round does not fill the memory.
const MAX_LABELS: usize = 1024;
/// The label under which those shared counters are reported.
const OTHER_LABELS: &str = "(others)";

/// The counters for one operation with one label. All accesses are relaxed, since the counters guard no data.
#[derive(Default)]
struct Counters {
    /// The calls that have only one writer at a time. Counting those needs no atomic addition, which spares most calls
    /// two locked instructions.
    exclusive: Tally,
    /// For an operation whose calls may overlap, the token of the one thread that may write `exclusive`, or 0 before
    /// the first call.
    first_thread: AtomicUsize,
    /// The calls of all other threads.
    shared: Tally,
    /// Nanoseconds in which the calls waited for a peer.
    waiting: AtomicU64,
    /// Nanoseconds of the rest of the calls' time.
    moving: AtomicU64,
}

/// A number of calls, and their total length.
#[derive(Default)]
struct Tally {
    calls: AtomicU64,
    bytes: AtomicU64,
}

impl Counters {
    fn calls(&self) -> u64 {
        self.exclusive.calls.load(Relaxed) + self.shared.calls.load(Relaxed)
    }

    fn bytes(&self) -> u64 {
        self.exclusive.bytes.load(Relaxed) + self.shared.bytes.load(Relaxed)
    }

    /// Tries to make this thread the one that writes `exclusive`, and returns whether it was the first to try.
    fn claim_exclusive(&self) -> bool {
        if self.first_thread.load(Relaxed) != 0 {
            return false;
        }
        self.first_thread.compare_exchange(0, thread_token(), Relaxed, Relaxed).is_ok()
    }
}

/// Whether a thread may count its call in [`Counters::exclusive`].
#[derive(Clone, Copy)]
enum TallyAccess {
    /// No other thread can be writing the tally.
    Exclusive,
    /// Another thread may be writing it, unless this thread turns out to be the first.
    Unclaimed,
}

impl Tally {
    /// Counts a call from any thread, and returns how many came before it.
    fn add(&self, bytes: usize) -> u64 {
        self.bytes.fetch_add(bytes as u64, Relaxed);
        self.calls.fetch_add(1, Relaxed)
    }

    /// Counts a call while no other thread writes this tally, and returns how many came before it.
    #[inline(always)]
    fn add_exclusively(&self, bytes: usize) -> u64 {
        let earlier = self.calls.load(Relaxed);
        self.calls.store(earlier + 1, Relaxed);
        self.bytes.store(self.bytes.load(Relaxed) + bytes as u64, Relaxed);
        earlier
    }
}

/// Decides whether to time a call that has `earlier` others before it. Returns how many calls its time will stand for,
/// or 0 if it is not to be timed.
#[inline(always)]
fn timing_weight(earlier: u64, bytes: usize) -> u64 {
    if earlier < SAMPLE_PERIOD || bytes >= ALWAYS_TIMED || LevelFilter::current() >= LevelFilter::DEBUG {
        return 1;
    }
    if earlier.is_multiple_of(SAMPLE_PERIOD) { SAMPLE_PERIOD } else { 0 }
}

/// The counters of one label, indexed by operation.
type CounterRows = [Counters; Operation::ALL.len()];

/// A label, and where its calls are counted.
#[derive(Clone)]
pub(super) struct Account {
    /// The label as it goes into each call's fingerprint.
    pub label: LabelHash,
    text: Arc<str>,
    rows: Arc<CounterRows>,
}

/// The statistics of one communicator: an account for each label.
pub(super) struct Ledger {
    world: World,
    waits: Arc<Waits>,
    /// Keyed by the label's whole text, so that a label that is used again is not hashed again.
    accounts: Mutex<BTreeMap<Box<str>, Account>>,
}

/// The clock and the `tracing` span of a call that is being timed.
struct CallTimer {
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

    /// Adds to the bytes of a call that was counted before it learnt how many it receives.
    pub fn add_bytes(&self, operation: Operation, bytes: usize) {
        self.rows[operation as usize].shared.bytes.fetch_add(bytes as u64, Relaxed);
    }
}

impl Ledger {
    pub fn new(world: World, waits: Arc<Waits>) -> Self {
        Self { world, waits, accounts: Mutex::default() }
    }

    /// Returns the account of the label `text`, and opens one if the label is new.
    pub fn account(&self, text: &str) -> Account {
        let mut accounts = lock(&self.accounts);
        if let Some(account) = accounts.get(text) {
            return account.clone();
        }
        if accounts.len() <= MAX_LABELS {
            return accounts.entry(text.into()).or_insert(Account::new(text)).clone();
        }
        // The label still pairs calls and appears in errors as itself. Only its counters are shared.
        let others = accounts.entry(OTHER_LABELS.into()).or_insert_with(|| Account::new(OTHER_LABELS));
        let label = LabelHash::of(text);
        Account { label, text: label.remember(text, 0), rows: others.rows.clone() }
    }

    /// Runs `task` with `call`, and counts it. The body is the path of a small call that is not timed.
    #[inline(always)]
    pub fn measure<T>(&self, account: &Account, task: &Task<'_>, call: impl Fn(&Task<'_>) -> T) -> T {
        let row = &account.rows[task.operation as usize];
        let bytes = task.bytes();
        // Collectives with data do not overlap, because a race fails the communicator. A world of one has no such rule.
        let cannot_overlap = task.operation.is_collective_with_data() && self.world.ranks > 1;
        let is_only_writer = cannot_overlap || row.first_thread.load(Relaxed) == thread_token();
        let earlier = row.exclusive.calls.load(Relaxed);
        if !is_only_writer || timing_weight(earlier, bytes) != 0 {
            let access = if is_only_writer { TallyAccess::Exclusive } else { TallyAccess::Unclaimed };
            return self.measure_slowly(account, task, access, &call);
        }
        row.exclusive.add_exclusively(bytes);
        let waited_before = self.waits.total();
        let outcome = call(task);
        if self.waits.total() != waited_before {
            row.waiting.fetch_add(self.waits.total() - waited_before, Relaxed);
        }
        outcome
    }

    /// The rest of [`measure`](Self::measure): a call that may have to be timed, or that may overlap another.
    #[cold]
    #[inline(never)]
    fn measure_slowly<T>(
        &self,
        account: &Account,
        task: &Task<'_>,
        access: TallyAccess,
        call: &dyn Fn(&Task<'_>) -> T,
    ) -> T {
        let row = &account.rows[task.operation as usize];
        let bytes = task.bytes();
        let is_only_writer = match access {
            TallyAccess::Exclusive => true,
            TallyAccess::Unclaimed => row.claim_exclusive(),
        };
        let earlier = if is_only_writer { row.exclusive.add_exclusively(bytes) } else { row.shared.add(bytes) };
        let timer = match timing_weight(earlier, bytes) {
            0 => None,
            weight => Some(self.start(account, task.operation.describe().name, bytes, weight)),
        };
        let waited_before = self.waits.total();
        let outcome = call(task);
        self.stop(timer, waited_before, std::iter::once(row));
        outcome
    }

    /// Runs `call`, and counts it as `parts`, each an operation and its bytes. The parts share the call's time equally.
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
        let total_bytes = parts.clone().map(|(_, bytes)| bytes).sum();
        let timer = self.start(account, name, total_bytes, 1);
        let waited_before = self.waits.total();
        let outcome = call();
        self.stop(Some(timer), waited_before, parts.map(|(operation, _)| &account.rows[operation as usize]));
        outcome
    }

    /// Starts to time a call that stands for `weight` calls, and enters its `tracing` span.
    #[cold]
    fn start(&self, account: &Account, operation: &str, bytes: usize, weight: u64) -> CallTimer {
        debug_assert!(weight > 0);
        let span = tracing::debug_span!("call", operation, label = &*account.text, bytes, rank = self.world.rank);
        CallTimer { _span: span.entered(), weight, began: Instant::now() }
    }

    /// Divides the time of a call that has ended among `rows`. Without a `timer`, only its waits are known.
    #[cold]
    fn stop<'a>(
        &self,
        timer: Option<CallTimer>,
        waited_before: u64,
        rows: impl ExactSizeIterator<Item = &'a Counters>,
    ) {
        let waiting = self.waits.total() - waited_before;
        let row_count = rows.len() as u64;
        let moving = match timer {
            // The engine times every wait, so only the rest of the time is scaled up for the calls that were not timed.
            Some(timer) => (timer.began.elapsed().as_nanos() as u64).saturating_sub(waiting) * timer.weight,
            None => 0,
        };
        for row in rows {
            row.waiting.fetch_add(waiting / row_count, Relaxed);
            row.moving.fetch_add(moving / row_count, Relaxed);
        }
    }

    /// Reads the counters of every operation and label that has been used.
    pub fn stats(&self) -> Stats {
        let mut rows = Vec::new();
        for account in lock(&self.accounts).values() {
            for (operation, row) in Operation::ALL.iter().zip(account.rows.iter()) {
                if row.calls() == 0 {
                    continue;
                }
                rows.push(CallStats {
                    operation: operation.describe().name,
                    label: account.text.to_string(),
                    calls: row.calls(),
                    bytes: row.bytes(),
                    waiting: Duration::from_nanos(row.waiting.load(Relaxed)),
                    moving: Duration::from_nanos(row.moving.load(Relaxed)),
                });
            }
        }
        rows.sort_by(|left, right| (left.operation, &left.label).cmp(&(right.operation, &right.label)));
        Stats { rank: self.world.rank, rows, waited_for: self.waits.by_rank() }
    }
}
