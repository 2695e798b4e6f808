//! Runs a batch: the ranks compare their lists, and then reduce the buffers in one order.

use std::collections::BTreeMap;

use bytemuck::cast;

use super::key::Name;
use super::{Entry, Fold, Held};
use crate::comm::Communicator;
use crate::comm::buffer::ViewMut;
use crate::comm::buffer::sealed::{Read, Write};
use crate::comm::prepared::Prepared;
use crate::memory::Span;
use crate::operation::{Call, Hasher, Operation, Reduction, Unit};
use crate::{Error, ErrorKind, Op, Result, Transport};

/// Limits on fusing, in bytes.
#[derive(Clone, Copy)]
struct Fusion {
    /// For a longer buffer, copying in and out costs more than a call of its own.
    longest: usize,
    /// The most in one all-reduce.
    total: usize,
}

/// A call costs little here, so the copy is kept within the first-level cache.
const IN_SHARED_MEMORY: Fusion = Fusion { longest: 8 << 10, total: 32 << 10 };
const OVER_TCP: Fusion = Fusion { longest: 128 << 10, total: 512 << 10 };

impl Entry<'_> {
    fn bytes(&self) -> usize {
        self.call.count as usize * self.call.unit().size
    }

    fn on_device(&self) -> bool {
        matches!(self.buffer, Held::Device(_))
    }

    /// `None` for the caller's own reducer.
    fn op(&self) -> Option<Op> {
        match self.fold {
            Fold::BuiltIn(op) => Some(op),
            Fold::Own(_) => None,
        }
    }

    /// What entries that are fused have in common.
    fn arithmetic(&self) -> (Option<u8>, Option<u8>) {
        (self.call.unit().data_type.map(|data_type| data_type as u8), self.op().map(|op| op as u8))
    }

    /// What ranks must agree on beside the key.
    fn shape(&self) -> [u64; 2] {
        let [kind, count, _label]: [u64; 3] = cast(self.call);
        [kind, count << 1 | u64::from(self.on_device())]
    }
}

/// The hash of a list of entries. A run of one shape has that hashed once, since hashing is much of a batch's time.
fn digest(entries: &[&mut Entry<'_>]) -> u64 {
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
    pub(super) fn run_batch(&self, entries: &mut [Entry<'_>]) -> Result<()> {
        let mut entries: Vec<_> = entries.iter_mut().collect();
        entries.sort_unstable_by(|left, right| left.key.cmp(&right.key));
        if let Some(pair) = entries.windows(2).find(|pair| pair[0].key == pair[1].key) {
            return Err(Error::argument(format_args!("batch: {} is used twice", pair[0].key)));
        }
        let bytes = entries.iter().map(|entry| entry.bytes()).sum();
        self.in_steps(Call::bare(Operation::Batch), bytes, |call| {
            let fusion = self.compare_batches(call, &entries)?;
            let (mut small, mut on_device) = (Vec::with_capacity(entries.len()), Vec::new());
            for entry in entries {
                let op = match &mut entry.fold {
                    Fold::BuiltIn(op) => *op,
                    Fold::Own(fold) => {
                        let buffer = entry.buffer.view_mut();
                        fold.run(self, Prepared::in_place(Operation::AllReduce, self.world(), buffer, 0)?)?;
                        continue;
                    }
                };
                match entry.bytes() {
                    _ if entry.on_device() => {
                        on_device.push(self.batch_step(entry.call, op, entry.buffer.view_mut())?)
                    }
                    bytes if bytes <= fusion.longest => small.push(entry),
                    _ => self.dispatcher.run(&self.batch_step(entry.call, op, entry.buffer.view_mut())?.task)?,
                }
            }
            small.sort_by_key(|entry| entry.arithmetic());
            let mut fused = Vec::with_capacity(bytes.min(fusion.total));
            for alike in small.chunk_by_mut(|left, right| left.arithmetic() == right.arithmetic()) {
                self.reduce_fused(alike, &mut fused, fusion.total)?;
            }
            // NCCL fuses the calls of a group itself.
            let tasks: Vec<_> = on_device.iter().map(|prepared| prepared.task.clone()).collect();
            if tasks.is_empty() { Ok(()) } else { self.dispatcher.run_group(&tasks) }
        })
    }

    /// Reduces small host buffers of one type and operator, end to end in `fused`.
    fn reduce_fused(&self, mut entries: &mut [&mut Entry<'_>], fused: &mut Vec<u8>, most: usize) -> Result<()> {
        while let Some(&&mut Entry { call, fold: Fold::BuiltIn(op), .. }) = entries.first() {
            fused.clear();
            let mut count = 0;
            while let Some(entry) = entries.get_mut(count).filter(|entry| fused.len() + entry.bytes() <= most) {
                let span = *entry.buffer.view_mut().span;
                self.dispatcher.executor.await_memory(span, span)?;
                span.read(|bytes| fused.extend_from_slice(bytes));
                count += 1;
            }
            self.dispatcher.run(&self.batch_step(call, op, fused.view_mut())?.task)?;
            let (done, rest) = entries.split_at_mut(count);
            let mut offset = 0;
            for entry in done {
                let target = entry.buffer.view_mut().span;
                target.copy_from(Span::of(fused).part(offset, target.len()));
                offset += target.len();
            }
            entries = rest;
        }
        Ok(())
    }

    /// An all-reduce of `buffer`, whose elements are those of `like`.
    fn batch_step<'a>(&self, like: Call, op: Op, mut buffer: ViewMut<'a>) -> Result<Prepared<'a>> {
        buffer.unit = like.unit();
        let mut prepared = Prepared::in_place(Operation::AllReduce, self.world(), buffer, 0)?;
        prepared.task.reduce_with(Reduction::BuiltIn(op))?;
        prepared.task.call = self.as_batch_step(prepared.task.call);
        Ok(prepared)
    }

    pub(super) fn as_batch_step(&self, all_reduce: Call) -> Call {
        all_reduce.renamed(Operation::Batch).with_label(self.account.label)
    }

    /// Checks that every rank has the same entries, and agrees on how to fuse them.
    fn compare_batches(&self, call: Call, entries: &[&mut Entry<'_>]) -> Result<Fusion> {
        let own = digest(entries);
        let uses_tcp = self.world().peers().any(|peer| self.transport(peer) == Some(Transport::Tcp));
        let mut highest = [own, !own, uses_tcp.into()];
        let words = Call::new(Operation::Batch, Unit::of::<u64>(), highest.len());
        self.dispatcher.run(&self.batch_step(words, Op::Max, highest.view_mut())?.task)?;
        if highest[0] == !highest[1] {
            return Ok(if highest[2] == 0 { IN_SHARED_MEMORY } else { OVER_TCP });
        }
        self.find_difference(call, entries)?;
        // Some rank has found one, and its failure ends this wait.
        self.dispatcher.engine().agree(call)?;
        Err(Error::new(ErrorKind::Mismatch, "ranks disagree on a batch's calls"))
    }

    /// Fails with the first key on which this rank differs from rank 0.
    #[cold]
    fn find_difference(&self, call: Call, entries: &[&mut Entry<'_>]) -> Result<()> {
        let place = |entry: &Entry<'_>| if entry.on_device() { " on a device" } else { "" };
        let own: BTreeMap<Name, String> =
            entries.iter().map(|entry| (entry.key.clone(), format!("{}{}", entry.call, place(entry)))).collect();
        let encoded = postcard::to_stdvec(&own).unwrap_or_default();
        let first = self.spread(call, &encoded, encoded.view(), 0)?;
        let first: BTreeMap<Name, String> = postcard::from_bytes(&first).unwrap_or_default();
        let Some(key) = own.keys().chain(first.keys()).filter(|key| own.get(key) != first.get(key)).min() else {
            return Ok(());
        };
        let [ours, theirs] = [&own, &first].map(|calls| calls.get(key).map_or("nothing", String::as_str));
        Err(Error::mismatch((self.rank(), ours), (0, theirs)).context(key))
    }
}
