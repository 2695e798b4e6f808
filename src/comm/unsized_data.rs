//! Operations on data whose length the receiver does not know. The ranks swap lengths, then the data.

use std::sync::mpsc::{self, RecvTimeoutError};
use std::thread;

use super::Communicator;
use super::buffer::sealed::{Read, Write};
use super::buffer::{Allocate, Buffer, View, ViewMut};
use super::prepared::Prepared;
use super::reducer::guarded;
use crate::config::Settings;
use crate::memory::{Span, SpanMut};
use crate::operation::{self, Blocks, Task};
use crate::operation::{Call, Operation};
use crate::{Error, ErrorKind, Result};

/// Below this many bytes, an exchange is over sooner than a thread could start to overlap it.
const WORTH_A_THREAD: usize = 1 << 20;

/// Operations on data whose length the receiver does not know.
///
/// They return new buffers, in the same kind of memory as the one given. What peers can make one call
/// allocate is bounded by [`Config::max_bytes`](crate::Config::max_bytes); past that, the communicator fails.
impl Communicator {
    /// Returns `bytes` as given at `root`. Elsewhere their contents are not used.
    ///
    /// ```
    /// # let comm = nccl_stub::Communicator::from_env(nccl_stub::Config::new())?;
    /// let model = if comm.rank() == 0 { b"a trained model".to_vec() } else { Vec::new() };
    /// assert_eq!(comm.broadcast_bytes(&model, 0)?, b"a trained model");
    /// # Ok::<(), nccl_stub::Error>(())
    /// ```
    pub fn broadcast_bytes<B: Allocate<Element = u8> + ?Sized>(&self, bytes: &B, root: usize) -> Result<B::Owned> {
        self.world().check("root", root).map_err(|error| error.context(Operation::BroadcastBytes))?;
        let given = if self.rank() == root { count(bytes) } else { 0 };
        self.whole(Operation::BroadcastBytes, root, bytes, given, |call| self.spread(call, bytes, bytes.view(), root))
    }

    /// Returns every rank's `bytes`, in rank order.
    pub fn all_gather_bytes<B: Allocate<Element = u8> + ?Sized>(&self, bytes: &B) -> Result<Vec<B::Owned>> {
        self.whole(Operation::AllGatherBytes, 0, bytes, count(bytes), |call| {
            self.swap_all(call, &vec![bytes; self.ranks()])
        })
    }

    /// Returns every rank's `array`, in rank order. The lengths may differ, and the type of the elements may not.
    ///
    /// Nothing is encoded, so for plain data this costs far less than [`all_gather_object`](Self::all_gather_object).
    ///
    /// ```
    /// # let comm = nccl_stub::Communicator::from_env(nccl_stub::Config::new())?;
    /// let candidates = vec![0.5f32; 3 + comm.rank()];
    /// let all: Vec<f32> = comm.all_gather_arrays(&candidates)?.concat();
    /// assert_eq!(all[..3], [0.5; 3]);
    /// # Ok::<(), nccl_stub::Error>(())
    /// ```
    pub fn all_gather_arrays<B: Allocate + ?Sized>(&self, array: &B) -> Result<Vec<B::Owned>> {
        self.whole(Operation::AllGatherArrays, 0, array, count(array), |call| {
            self.swap_all(call, &vec![array; self.ranks()])
        })
    }

    /// Sends `blocks[r]` to rank `r`, and returns what each rank sent to this one, in rank order.
    pub fn all_to_all_bytes<B: Allocate<Element = u8>>(&self, blocks: &[B]) -> Result<Vec<B::Owned>> {
        self.check_blocks(Operation::AllToAllBytes, blocks)?;
        self.whole(Operation::AllToAllBytes, 0, &blocks[0], blocks.iter().map(count).sum(), |call| {
            self.swap_all(call, blocks)
        })
    }

    /// Sends `blocks[r]` to rank `r`, and calls `each` with every rank's number and block as it arrives, this
    /// rank's own first. Later blocks go on arriving while `each` runs. A device block is ready in the order
    /// of its stream. If `each` panics, the communicator fails.
    pub fn all_to_all_each<B: Allocate + Sync>(
        &self,
        blocks: &[B],
        mut each: impl FnMut(usize, B::Owned),
    ) -> Result<()> {
        self.check_blocks(Operation::AllToAllEach, blocks)?;
        let (world, unit) = (self.world(), blocks[0].view().unit);
        self.whole(Operation::AllToAllEach, 0, &blocks[0], blocks.iter().map(count).sum(), |call| {
            let counts = self.swap_counts(call, blocks)?;
            let exchange = |deliver: &mut dyn FnMut(usize, B::Owned) -> Result<()>| {
                (0..world.ranks).try_for_each(|step| {
                    let (to, from) = (world.after(step), world.after(world.ranks - step));
                    let mut block = blocks[0].make(counts[from])?;
                    self.pass(call, vec![(to, blocks[to].view())], vec![(from, block.view_mut())])?;
                    deliver(from, block)
                })
            };
            let mut deliver = |from, block| guarded(world.rank, "callback", || each(from, block));
            // A stream gives device work its overlap, and the background thread's calls cannot move to another.
            let is_short = counts.iter().sum::<usize>() * unit.size < WORTH_A_THREAD;
            if is_short || blocks[0].view().span.on_device() || self.dispatcher.executor.queue.is_current() {
                return exchange(&mut deliver);
            }
            thread::scope(|scope| {
                let (sender, arrivals) = mpsc::channel();
                // A closed channel means that this rank has failed, which the next step will find.
                let work = move || exchange(&mut |from, block| sender.send((from, block)).or(Ok(())));
                let thread = thread::Builder::new()
                    .spawn_scoped(scope, work)
                    .map_err(|cause| Error::system("start a thread", cause))?;
                let engine = self.dispatcher.engine();
                loop {
                    match arrivals.recv_timeout(Settings::INTERRUPT_PERIOD) {
                        // The scope waits for the thread, so a panic must fail the communicator before it gets there.
                        Ok((from, block)) => engine.fail_on_panic(|| deliver(from, block)),
                        Err(RecvTimeoutError::Timeout) => engine.fail_on_panic(|| engine.check_interrupt()),
                        Err(RecvTimeoutError::Disconnected) => break,
                    }
                    .map_err(|error| engine.fail(error))?;
                }
                thread.join().unwrap_or_else(|_| Err(engine.aborted("it panicked")))
            })
        })
    }

    /// Merges every rank's `bytes`, and returns the result on all. Lengths may differ, and change with
    /// each merge, as those of quantile sketches do.
    ///
    /// `merge` must be associative. Its first argument always comes from lower ranks than its second,
    /// unless the [order](crate::Order) follows the hosts.
    /// If it panics, the operation fails on every rank.
    pub fn all_reduce_bytes<B: Allocate<Element = u8> + ?Sized>(
        &self,
        bytes: &B,
        mut merge: impl FnMut(B::Owned, B::Owned) -> B::Owned,
    ) -> Result<B::Owned> {
        let rank = self.rank();
        self.whole(Operation::AllReduceBytes, 0, bytes, count(bytes), |call| {
            let mut total = bytes.make(count(bytes))?;
            self.pass(call, vec![(rank, bytes.view())], vec![(rank, total.view_mut())])?;
            for level in self.dispatcher.engine().pairs() {
                let to = level.iter().find(|(_, right)| *right == rank).map(|&(left, _)| left);
                let from = level.iter().find(|(left, _)| *left == rank).map(|&(_, right)| right);
                let (sent, mut expected) = ([count(&total)], [0]);
                self.pass(call, one(to, || sent.view()), one(from, || expected.view_mut()))?;
                self.admit_lengths(call, from.map(|from| (from, expected[0])))?;
                // A rank that sits this level out lists an empty buffer, so that it takes the others' backend.
                let mut next = bytes.make(expected[0])?;
                self.pass(call, one(to, || total.view()), vec![(from.unwrap_or(rank), next.view_mut())])?;
                if from.is_some() {
                    total = guarded(rank, "reducer", || merge(total, next))?;
                }
            }
            self.spread(call, bytes, total.view(), 0)
        })
    }

    fn check_blocks(&self, operation: Operation, blocks: &[impl Buffer]) -> Result<()> {
        operation::check_one_each("blocks", blocks, self.world()).map_err(|error| error.context(operation))?;
        let place = |view: View<'_>| (view.span.on_device(), view.stream);
        if blocks.iter().any(|block| place(block.view()) != place(blocks[0].view())) {
            return Err(Error::argument(format_args!("{operation}: the blocks are on different streams")));
        }
        Ok(())
    }

    /// Runs the steps of one operation on buffers like `sample`, to which this rank gives `count` elements.
    fn whole<T>(
        &self,
        operation: Operation,
        root: usize,
        sample: &(impl Buffer + ?Sized),
        count: usize,
        steps: impl FnOnce(Call) -> Result<T>,
    ) -> Result<T> {
        let sample = Prepared::send(self.world(), sample.view(), 0).map_err(|error| error.context(operation))?;
        let call = Call::new(operation, sample.task.call.unit(), 0).with_root(root);
        self.dispatcher.admit(&sample.task)?;
        drop(sample);
        self.in_steps(call, count * call.unit().size, steps)
    }

    /// Broadcasts `source` from `root` into a new buffer like `like`.
    pub(super) fn spread<B: Allocate + ?Sized>(
        &self,
        call: Call,
        like: &B,
        source: View<'_>,
        root: usize,
    ) -> Result<B::Owned> {
        let mut len = [source.span.len()];
        let mut lengths = Prepared::in_place(Operation::Broadcast, self.world(), len.view_mut(), root)?;
        lengths.task.call = call;
        self.dispatcher.run(&lengths.task)?;
        drop(lengths);
        self.admit_lengths(call, Some((root, len[0])))?;
        let mut received = like.make(len[0])?;
        let mut data = Prepared::new(Operation::Broadcast, self.world(), source, received.view_mut(), root)?;
        data.task.call = data.task.call.with_label(call.label());
        self.dispatcher.run(&data.task)?;
        drop(data);
        Ok(received)
    }

    fn swap_all<B: Allocate>(&self, call: Call, blocks: &[B]) -> Result<Vec<B::Owned>> {
        let counts = self.swap_counts(call, blocks)?;
        let mut received = counts.into_iter().map(|count| blocks[0].make(count)).collect::<Result<Vec<_>>>()?;
        let sends = blocks.iter().map(Read::view).enumerate().collect();
        self.pass(call, sends, received.iter_mut().map(Write::view_mut).enumerate().collect())?;
        Ok(received)
    }

    /// Tells each rank how long its block is, and returns how long theirs are.
    fn swap_counts(&self, call: Call, blocks: &[impl Buffer]) -> Result<Vec<usize>> {
        let (sent, mut counts): (Vec<_>, _) = (blocks.iter().map(count).collect(), vec![0; blocks.len()]);
        let pairs = sent.chunks(1).zip(counts.chunks_mut(1));
        let pairs = pairs.map(|(send, recv)| Blocks { send: Span::of(send), recv: SpanMut::of(recv) });
        let mut task = Task::listed(self.world(), call, pairs.collect());
        // Blocks that are known to be equal can share packets.
        task.operation = Operation::AllToAll;
        self.dispatcher.run(&task)?;
        drop(task);
        self.admit_lengths(call, counts.iter().copied().enumerate()).map(|()| counts)
    }

    /// Refuses to allocate for `counts`, each from a rank, if they are too much together. Otherwise they
    /// count toward the statistics.
    pub(super) fn admit_lengths(&self, call: Call, counts: impl IntoIterator<Item = (usize, usize)>) -> Result<()> {
        let (limit, own) = (self.dispatcher.engine().settings().max_bytes, self.rank());
        let sizes = counts
            .into_iter()
            .filter(|&(rank, _)| rank != own)
            .map(|(rank, count)| (count.saturating_mul(call.unit().size), rank));
        let (total, (largest, rank)) =
            sizes.fold((0usize, (0, own)), |(total, most), size| (total.saturating_add(size.0), most.max(size)));
        if total <= limit {
            call.operation().into_iter().for_each(|operation| self.account.add_bytes(operation, total));
            return Ok(());
        }
        let predicate =
            format_args!("sends {largest} of {total} bytes, over rank {own}'s limit of {limit} (NCCL_STUB_MAX_BYTES)");
        Err(Error::of_rank(ErrorKind::LimitExceeded, rank, predicate))
    }

    /// One collective step, in which this rank sends to and receives from the listed ranks.
    pub(super) fn pass(
        &self,
        call: Call,
        sends: Vec<(usize, View<'_>)>,
        receives: Vec<(usize, ViewMut<'_>)>,
    ) -> Result<()> {
        let mut blocks = vec![Blocks::EMPTY; self.ranks()];
        sends.iter().for_each(|(to, view)| blocks[*to].send = view.span);
        receives.iter().for_each(|(from, view)| blocks[*from].recv = view.span);
        let mut task = Task::listed(self.world(), call, blocks);
        task.stream = sends
            .first()
            .map(|(_, view)| view.stream)
            .or(receives.first().map(|(_, view)| view.stream))
            .unwrap_or_default();
        self.dispatcher.run(&task)
    }
}

fn count(buffer: &(impl Read + ?Sized)) -> usize {
    let view = buffer.view();
    // Elements of no size are refused later.
    view.span.len().checked_div(view.unit.size).unwrap_or(0)
}

fn one<V>(rank: Option<usize>, view: impl FnOnce() -> V) -> Vec<(usize, V)> {
    rank.map(|rank| (rank, view())).into_iter().collect()
}
