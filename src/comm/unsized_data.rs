//! Operations on data whose length the receiver does not know. The ranks swap lengths, then the data.

use std::sync::mpsc::{self, RecvTimeoutError};
use std::thread;

use super::Communicator;
use super::buffer::sealed::{Read, Write};
use super::buffer::{Allocate, Buffer, View};
use super::prepared::Prepared;
use super::reducer::catch_panic;
use super::unsized_steps::element_count;
use crate::config::Settings;
use crate::memory::Stream;
use crate::operation::{self, Call, Operation};
use crate::{Error, Result};

/// Below this many bytes, an exchange is over sooner than a thread could start to overlap it.
const WORTH_A_THREAD: usize = 1 << 20;

/// Operations on data whose length the receiver does not know.
///
/// They return new buffers, in the same kind of memory as the one given. What peers can make one call
/// allocate is bounded by [`Config::max_bytes`](crate::Config::max_bytes); past that, the communicator fails.
impl Communicator {
    /// Returns on every rank a copy of the `bytes` given at `root`. On other ranks the contents of `bytes` are not
    /// used.
    ///
    /// ```
    /// # let comm = nccl_stub::Communicator::from_env(nccl_stub::Config::new())?;
    /// let model = if comm.rank() == 0 { b"a trained model".to_vec() } else { Vec::new() };
    /// assert_eq!(comm.broadcast_bytes(&model, 0)?, b"a trained model");
    /// # Ok::<(), nccl_stub::Error>(())
    /// ```
    pub fn broadcast_bytes<B: Allocate<Element = u8> + ?Sized>(&self, bytes: &B, root: usize) -> Result<B::Owned> {
        self.world().check("root", root).map_err(|error| error.context(Operation::BroadcastBytes))?;
        let given = if self.rank() == root { element_count(bytes) } else { 0 };
        self.unsized_call(Operation::BroadcastBytes, root, bytes, given, |call| {
            self.broadcast_unsized(call, bytes, bytes.view(), root)
        })
    }

    /// Returns every rank's `bytes`, in rank order.
    pub fn all_gather_bytes<B: Allocate<Element = u8> + ?Sized>(&self, bytes: &B) -> Result<Vec<B::Owned>> {
        self.unsized_call(Operation::AllGatherBytes, 0, bytes, element_count(bytes), |call| {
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
        self.unsized_call(Operation::AllGatherArrays, 0, array, element_count(array), |call| {
            self.swap_all(call, &vec![array; self.ranks()])
        })
    }

    /// Sends `blocks[r]` to rank `r`, and returns what each rank sent to this one, in rank order.
    pub fn all_to_all_bytes<B: Allocate<Element = u8>>(&self, blocks: &[B]) -> Result<Vec<B::Owned>> {
        self.check_blocks(Operation::AllToAllBytes, blocks)?;
        self.unsized_call(Operation::AllToAllBytes, 0, &blocks[0], blocks.iter().map(element_count).sum(), |call| {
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
        let rank = self.rank();
        let unit = blocks[0].view().unit;
        self.unsized_call(Operation::AllToAllEach, 0, &blocks[0], blocks.iter().map(element_count).sum(), |call| {
            let counts = self.swap_counts(call, blocks)?;
            let mut deliver = |from, block| catch_panic(rank, "callback", || each(from, block));
            // A stream gives device work its overlap, and the background thread's calls cannot move to another thread.
            let is_short = counts.iter().sum::<usize>() * unit.size < WORTH_A_THREAD;
            if is_short || blocks[0].view().span.on_device() || self.dispatcher.executor.queue.is_current() {
                self.swap_one_by_one(call, blocks, &counts, &mut deliver)
            } else {
                self.swap_on_thread(call, blocks, &counts, &mut deliver)
            }
        })
    }

    /// Swaps blocks with one rank after another, and gives `deliver` each block as soon as it has arrived. The block
    /// from rank `r` has `counts[r]` elements.
    fn swap_one_by_one<B: Allocate>(
        &self,
        call: Call,
        blocks: &[B],
        counts: &[usize],
        deliver: &mut dyn FnMut(usize, B::Owned) -> Result<()>,
    ) -> Result<()> {
        let world = self.world();
        debug_assert!(blocks.len() == world.ranks && counts.len() == world.ranks);
        // In each step every rank sends `distance` places up the ring of ranks, and so receives from as far down.
        for distance in 0..world.ranks {
            let to = world.after(distance);
            let from = world.after(world.ranks - distance);
            let mut block = blocks[0].make(counts[from])?;
            self.exchange_step(call, vec![(to, blocks[to].view())], vec![(from, block.view_mut())])?;
            deliver(from, block)?;
        }
        Ok(())
    }

    /// Runs [`swap_one_by_one`](Self::swap_one_by_one) on a new thread, so that later blocks go on arriving while this
    /// thread is in `deliver`.
    fn swap_on_thread<B: Allocate + Sync>(
        &self,
        call: Call,
        blocks: &[B],
        counts: &[usize],
        deliver: &mut impl FnMut(usize, B::Owned) -> Result<()>,
    ) -> Result<()> {
        thread::scope(|scope| {
            let (sender, arrivals) = mpsc::channel();
            let spawned = thread::Builder::new().spawn_scoped(scope, move || {
                self.swap_one_by_one(call, blocks, counts, &mut |from, block| {
                    // A closed channel means that this rank has failed, which the next step will find.
                    let _ = sender.send((from, block));
                    Ok(())
                })
            });
            let thread = spawned.map_err(|cause| Error::system("start a thread", cause))?;
            let engine = self.dispatcher.engine();
            loop {
                // The scope waits for the thread. So an error or a panic here must fail the communicator first, which
                // ends the thread's waits.
                let outcome = match arrivals.recv_timeout(Settings::INTERRUPT_PERIOD) {
                    Ok((from, block)) => engine.fail_on_panic(|| deliver(from, block)),
                    Err(RecvTimeoutError::Timeout) => engine.fail_on_panic(|| engine.check_interrupt()),
                    Err(RecvTimeoutError::Disconnected) => break,
                };
                outcome.map_err(|error| engine.fail(error))?;
            }
            thread.join().unwrap_or_else(|_| Err(engine.aborted("it panicked")))
        })
    }

    /// Merges every rank's `bytes`, and returns the result on every rank. Lengths may differ, and change with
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
        self.unsized_call(Operation::AllReduceBytes, 0, bytes, element_count(bytes), |call| {
            // A send to this rank itself copies `bytes`, in whichever kind of memory they are.
            let mut total = bytes.make(element_count(bytes))?;
            self.exchange_step(call, vec![(rank, bytes.view())], vec![(rank, total.view_mut())])?;
            // At each level of the tree, the right rank of a pair sends its total to the left. Rank 0 ends with all.
            for level in self.dispatcher.engine().pairs() {
                let to = level.iter().find(|(_, right)| *right == rank).map(|&(left, _)| left);
                let from = level.iter().find(|(left, _)| *left == rank).map(|&(_, right)| right);
                let own_len = [element_count(&total)];
                let mut next_len = [0];
                self.exchange_step(call, list_of(to, || own_len.view()), list_of(from, || next_len.view_mut()))?;
                self.admit_lengths(call, from.map(|from| (from, next_len[0])))?;
                // A rank that sits this level out lists an empty buffer, so that it takes the others' backend.
                let mut next = bytes.make(next_len[0])?;
                self.exchange_step(call, list_of(to, || total.view()), vec![(from.unwrap_or(rank), next.view_mut())])?;
                if from.is_some() {
                    total = catch_panic(rank, "reducer", || merge(total, next))?;
                }
            }
            self.broadcast_unsized(call, bytes, total.view(), 0)
        })
    }

    /// Checks that there is a block for each rank, and that all are in one kind of memory and on one stream.
    fn check_blocks(&self, operation: Operation, blocks: &[impl Buffer]) -> Result<()> {
        operation::check_one_each("blocks", blocks, self.world()).map_err(|error| error.context(operation))?;
        if blocks.iter().any(|block| BlockPlace::of(block.view()) != BlockPlace::of(blocks[0].view())) {
            return Err(Error::argument(format_args!("{operation}: the blocks are on different streams")));
        }
        Ok(())
    }

    /// Makes a call whose `steps` work on buffers like `sample`. Such buffers are checked first, while a refusal still
    /// leaves the communicator usable. `count` is how many elements this rank gives, for the statistics.
    fn unsized_call<T>(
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
        self.call_in_steps(call, count * call.unit().size, steps)
    }

    /// Sends `blocks[r]` to rank `r`, and returns the block that each rank sent to this one.
    fn swap_all<B: Allocate>(&self, call: Call, blocks: &[B]) -> Result<Vec<B::Owned>> {
        let counts = self.swap_counts(call, blocks)?;
        let mut received = counts.into_iter().map(|count| blocks[0].make(count)).collect::<Result<Vec<_>>>()?;
        let sends = blocks.iter().map(Read::view).enumerate().collect();
        let receives = received.iter_mut().map(Write::view_mut).enumerate().collect();
        self.exchange_step(call, sends, receives)?;
        Ok(received)
    }
}

/// Which kind of memory a block is in, and on which stream.
#[derive(PartialEq)]
struct BlockPlace {
    is_on_device: bool,
    stream: Stream,
}

impl BlockPlace {
    fn of(view: View<'_>) -> Self {
        Self { is_on_device: view.span.on_device(), stream: view.stream }
    }
}

/// The sends or the receives of a step that has at most one `peer`. Without a peer, no buffer is borrowed.
fn list_of<V>(peer: Option<usize>, view: impl FnOnce() -> V) -> Vec<(usize, V)> {
    match peer {
        Some(peer) => vec![(peer, view())],
        None => Vec::new(),
    }
}
