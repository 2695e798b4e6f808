//! Runs a batch: the ranks compare their lists, and then reduce the buffers in one order.

use std::collections::BTreeMap;

use bytemuck::cast;

use super::key::KeyValue;
use super::{BatchEntry, EntryBuffer, EntryReducer};
use crate::comm::Communicator;
use crate::comm::buffer::ViewMut;
use crate::comm::buffer::sealed::{Read, Write};
use crate::comm::prepared::Prepared;
use crate::memory::Span;
use crate::operation::{Call, Hasher, Operation, Reduction, Unit};
use crate::{Error, ErrorKind, Op, Result, Transport};

/// Limits, in bytes, on *fusing*: copying small buffers end to end, so that one all-reduce serves them all.
#[derive(Clone, Copy)]
struct FusionLimits {
    /// The longest buffer that is fused. For a longer one, copying in and out costs more than a call of its own.
    longest: usize,
    /// The most that is fused into one all-reduce.
    total: usize,
}

/// A call costs little in shared memory, so the fused copy is kept within the first-level cache.
const IN_SHARED_MEMORY: FusionLimits = FusionLimits { longest: 8 << 10, total: 32 << 10 };
/// A call over TCP costs much more than copying, so more is fused.
const OVER_TCP: FusionLimits = FusionLimits { longest: 128 << 10, total: 512 << 10 };

/// The data type and the operator of an entry, as numbers that sort. Only entries of one class can be fused.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct FusionClass {
    data_type: Option<u8>,
    op: Option<u8>,
}

impl BatchEntry<'_> {
    fn bytes(&self) -> usize {
        self.call.count as usize * self.call.unit().size
    }

    fn on_device(&self) -> bool {
        matches!(self.buffer, EntryBuffer::Device(_))
    }

    fn fusion_class(&self) -> FusionClass {
        let op = match self.reducer {
            EntryReducer::BuiltIn(op) => Some(op as u8),
            EntryReducer::Custom(_) => None,
        };
        FusionClass { data_type: self.call.unit().data_type.map(|data_type| data_type as u8), op }
    }

    /// What the ranks must agree on beside the key, packed for hashing: the fingerprint without its label, and the kind
    /// of memory.
    fn shape(&self) -> [u64; 2] {
        let [kind, count, _label]: [u64; 3] = cast(self.call);
        [kind, count << 1 | u64::from(self.on_device())]
    }
}

/// Hashes the keys and shapes of `entries`. Hashing is much of a batch's time, so a run of entries with one shape has
/// that shape hashed only once.
fn digest(entries: &[&mut BatchEntry<'_>]) -> u64 {
    let mut hasher = Hasher::default();
    for run in entries.chunk_by(|left, right| left.shape() == right.shape()) {
        hasher.word(run.len() as u64);
        for word in run[0].shape() {
            hasher.word(word);
        }
        for entry in run {
            entry.key.hash_into(&mut hasher);
        }
    }
    hasher.finish()[0]
}

impl Communicator {
    /// Runs a batch's `entries` as one call. Sorting them by key gives every rank the same order.
    pub(super) fn run_batch(&self, entries: &mut [BatchEntry<'_>]) -> Result<()> {
        let mut entries: Vec<_> = entries.iter_mut().collect();
        entries.sort_unstable_by(|left, right| left.key.cmp(&right.key));
        if let Some(pair) = entries.windows(2).find(|pair| pair[0].key == pair[1].key) {
            return Err(Error::argument(format_args!("batch: {} is used twice", pair[0].key)));
        }
        let bytes = entries.iter().map(|entry| entry.bytes()).sum();
        self.call_in_steps(Call::bare(Operation::Batch), bytes, |call| {
            let limits = self.compare_batches(call, &entries)?;
            self.reduce_entries(entries, bytes, limits)
        })
    }

    /// Reduces `entries`, which hold `bytes` in all. Those that need an all-reduce of their own go first, then the
    /// small host buffers, and last the device buffers.
    fn reduce_entries(&self, entries: Vec<&mut BatchEntry<'_>>, bytes: usize, limits: FusionLimits) -> Result<()> {
        let mut small = Vec::with_capacity(entries.len());
        let mut on_device = Vec::new();
        for entry in entries {
            let op = match &mut entry.reducer {
                EntryReducer::BuiltIn(op) => *op,
                EntryReducer::Custom(reducer) => {
                    let buffer = entry.buffer.view_mut();
                    reducer.run(self, Prepared::in_place(Operation::AllReduce, self.world(), buffer, 0)?)?;
                    continue;
                }
            };
            if entry.on_device() {
                on_device.push(self.batch_step(entry.call, op, entry.buffer.view_mut())?);
            } else if entry.bytes() <= limits.longest {
                small.push(entry);
            } else {
                self.dispatcher.run(&self.batch_step(entry.call, op, entry.buffer.view_mut())?.task)?;
            }
        }

        // The sort is stable, so the entries of one class stay in the order of their keys.
        small.sort_by_key(|entry| entry.fusion_class());
        let mut fused = Vec::with_capacity(bytes.min(limits.total));
        for alike in small.chunk_by_mut(|left, right| left.fusion_class() == right.fusion_class()) {
            self.reduce_fused(alike, &mut fused, limits.total)?;
        }

        if on_device.is_empty() {
            return Ok(());
        }
        // NCCL fuses the calls of a group itself.
        let tasks: Vec<_> = on_device.iter().map(|prepared| prepared.task.clone()).collect();
        self.dispatcher.run_group(&tasks)
    }

    /// Reduces small host buffers of one class by way of `fused`, up to `capacity` bytes of them at a time.
    fn reduce_fused(
        &self,
        mut entries: &mut [&mut BatchEntry<'_>],
        fused: &mut Vec<u8>,
        capacity: usize,
    ) -> Result<()> {
        while let Some(first) = entries.first() {
            let call = first.call;
            let EntryReducer::BuiltIn(op) = first.reducer else { break };
            let packed = self.pack(entries, fused, capacity)?;
            debug_assert!(packed > 0, "any small entry fits by itself");
            self.dispatcher.run(&self.batch_step(call, op, fused.view_mut())?.task)?;
            let (done, rest) = entries.split_at_mut(packed);
            unpack(fused, done);
            entries = rest;
        }
        Ok(())
    }

    /// Fills `fused` with as many of the first `entries` as fit in `capacity` bytes, and returns how many those are.
    fn pack(&self, entries: &mut [&mut BatchEntry<'_>], fused: &mut Vec<u8>, capacity: usize) -> Result<usize> {
        fused.clear();
        let mut packed = 0;
        for entry in entries {
            if fused.len() + entry.bytes() > capacity {
                break;
            }
            let span = *entry.buffer.view_mut().span;
            // The executor sees only `fused`, so it cannot know that an earlier request may still use this buffer.
            self.dispatcher.executor.await_memory(span, span)?;
            span.read(|bytes| fused.extend_from_slice(bytes));
            packed += 1;
        }
        Ok(packed)
    }

    /// Prepares an all-reduce of `buffer` as a step of a batch. Its elements are taken to be those of the call `like`.
    fn batch_step<'a>(&self, like: Call, op: Op, mut buffer: ViewMut<'a>) -> Result<Prepared<'a>> {
        buffer.unit = like.unit();
        let mut prepared = Prepared::in_place(Operation::AllReduce, self.world(), buffer, 0)?;
        prepared.task.reduce_with(Reduction::BuiltIn(op))?;
        prepared.task.call = self.as_batch_step(prepared.task.call);
        Ok(prepared)
    }

    /// Marks the fingerprint of `all_reduce` so that it pairs only with a step of a batch with this label.
    pub(super) fn as_batch_step(&self, all_reduce: Call) -> Call {
        all_reduce.renamed(Operation::Batch).with_label(self.account.label)
    }

    /// Checks that every rank has the same entries, and agrees on how to fuse them.
    fn compare_batches(&self, call: Call, entries: &[&mut BatchEntry<'_>]) -> Result<FusionLimits> {
        let own = digest(entries);
        let uses_tcp = self.world().peers().any(|peer| self.transport(peer) == Some(Transport::Tcp));
        // One maximum answers both questions. The highest complement is the complement of the lowest digest, and the
        // digests are all equal if the lowest is the highest.
        let mut highest = [own, !own, uses_tcp.into()];
        let words = Call::new(Operation::Batch, Unit::of::<u64>(), highest.len());
        self.dispatcher.run(&self.batch_step(words, Op::Max, highest.view_mut())?.task)?;
        let [highest_digest, highest_complement, any_uses_tcp] = highest;
        if highest_digest == !highest_complement {
            return Ok(if any_uses_tcp == 0 { IN_SHARED_MEMORY } else { OVER_TCP });
        }
        self.find_difference(call, entries)?;
        // This rank agrees with rank 0, so another rank has found the difference, and its failure ends this wait.
        self.dispatcher.engine().agree(call)?;
        Err(Error::new(ErrorKind::Mismatch, "ranks disagree on a batch's calls"))
    }

    /// Fails with the first key on which this rank differs from rank 0.
    #[cold]
    fn find_difference(&self, call: Call, entries: &[&mut BatchEntry<'_>]) -> Result<()> {
        let mut own: BTreeMap<KeyValue, String> = BTreeMap::new();
        for entry in entries {
            let place = if entry.on_device() { " on a device" } else { "" };
            own.insert(entry.key.clone(), format!("{}{place}", entry.call));
        }
        let encoded = postcard::to_stdvec(&own).unwrap_or_default();
        let first = self.broadcast_unsized(call, &encoded, encoded.view(), 0)?;
        let first: BTreeMap<KeyValue, String> = postcard::from_bytes(&first).unwrap_or_default();
        let Some(key) = own.keys().chain(first.keys()).filter(|key| own.get(key) != first.get(key)).min() else {
            return Ok(());
        };
        let ours = own.get(key).map_or("nothing", String::as_str);
        let theirs = first.get(key).map_or("nothing", String::as_str);
        Err(Error::mismatch((self.rank(), ours), (0, theirs)).context(key))
    }
}

/// Copies the totals in `fused` back to the buffers of the `entries` that were packed into it.
fn unpack(fused: &[u8], entries: &mut [&mut BatchEntry<'_>]) {
    let mut offset = 0;
    for entry in entries {
        let target = entry.buffer.view_mut().span;
        target.copy_from(Span::of(fused).part(offset, target.len()));
        offset += target.len();
    }
    debug_assert_eq!(offset, fused.len());
}
