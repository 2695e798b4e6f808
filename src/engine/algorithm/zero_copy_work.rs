//! What one rank reads and writes in its neighbours' buffers, during a [zero-copy](super::zero_copy) collective.
//!
//! Every method gives each byte that is written to one rank, which alone reads it too. The ranks therefore need no
//! messages while they work.

use std::ops::Range;

use super::fold::Fold;
use super::neighbours::Neighbours;
use crate::Result;
use crate::engine::endpoint::Exchange;
use crate::engine::endpoint::sharing::PeerAccess;
use crate::engine::plan::COPIED_OPERAND_BYTES;
use crate::memory::{Span, SpanMut};
use crate::operation::{Side, Task, World};

/// Results are handed out a tile at a time, while they are still in the first-level cache.
const TILE: usize = 8 << 10;
/// How many bytes a rank works on before it looks again at whether the communicator has failed.
const BYTES_BETWEEN_CHECKS: usize = 256 << 10;

/// What a rank does in its peers' memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ZeroCopyMethod {
    /// For an all-reduce, it folds its share of every input, and writes that to every output.
    FoldAndPush,
    /// For a reduce-scatter, it folds its own block of every input.
    Fold,
    /// For a broadcast, it copies its share of the root's input to every output.
    Push,
    /// For an all-gather or an all-to-all, it copies its block of every input.
    Pull,
    /// For an all-to-all in which some rank's input is also its output, it swaps half of each block with the peer.
    Swap,
}

impl ZeroCopyMethod {
    /// Whether the `neighbours` can reach all the buffers that this method uses.
    pub fn is_possible(self, neighbours: &Neighbours) -> bool {
        let writes_only_own_output = matches!(self, Self::Fold | Self::Pull);
        neighbours.reach(Side::Send) && (writes_only_own_output || neighbours.reach(Side::Recv))
    }
}

/// The longest tile, in whole cache lines, such that one of every rank's fits the scratch memory for operands.
pub fn longest_tile(world: World) -> usize {
    TILE.min(COPIED_OPERAND_BYTES / world.ranks / 64 * 64)
}

/// Cuts `range` into consecutive ranges of `len` bytes. The last may be shorter.
#[inline]
fn cut(range: Range<usize>, len: usize) -> impl Iterator<Item = Range<usize>> {
    let end = range.end;
    range.step_by(len).map(move |start| start..(start + len).min(end))
}

/// Where the results of a fold go.
#[derive(Clone, Copy)]
enum FoldOutputs {
    /// To every rank's output, at the offsets that the operands have in the inputs.
    All,
    /// To this rank's output, which stands for the block that begins at `block_start` in the inputs.
    Own { block_start: usize },
}

/// One rank's part in a zero-copy collective.
pub struct ZeroCopyWork<'a, 'e> {
    exchange: &'a Exchange<'e>,
    task: &'a Task<'e>,
    neighbours: &'a Neighbours<'a>,
}

impl<'a, 'e> ZeroCopyWork<'a, 'e> {
    pub fn new(exchange: &'a Exchange<'e>, task: &'a Task<'e>, neighbours: &'a Neighbours<'a>) -> Self {
        Self { exchange, task, neighbours }
    }

    pub fn run(&self, method: ZeroCopyMethod) -> Result<()> {
        debug_assert!(method.is_possible(self.neighbours));
        match method {
            ZeroCopyMethod::FoldAndPush => self.fold(self.share(), FoldOutputs::All),
            ZeroCopyMethod::Fold => {
                let block = self.own_block();
                self.fold(block.clone(), FoldOutputs::Own { block_start: block.start })
            }
            ZeroCopyMethod::Push => self.push(),
            ZeroCopyMethod::Pull => self.pull(),
            ZeroCopyMethod::Swap => self.swap(),
        }
    }

    /// This rank's share of a whole buffer, in whole cache lines and elements.
    fn share(&self) -> Range<usize> {
        let World { rank, ranks } = self.task.world;
        let len = self.task.recv.len();
        let share = len.div_ceil(ranks).next_multiple_of(64).next_multiple_of(self.task.call.unit().size);
        (rank * share).min(len)..((rank + 1) * share).min(len)
    }

    /// Where this rank's block lies in every rank's input.
    fn own_block(&self) -> Range<usize> {
        self.task.blocks(self.task.world.rank).send.range_in(self.task.send)
    }

    /// Calls `work` for each part of `range`, up to `len` bytes long, with access to the peers' buffers. The access is
    /// given up now and then, so that a peer that fails soon has its buffers back.
    fn in_parts(
        &self,
        range: Range<usize>,
        len: usize,
        mut work: impl FnMut(&PeerAccess, Range<usize>) -> Result<()>,
    ) -> Result<()> {
        debug_assert!((1..=BYTES_BETWEEN_CHECKS).contains(&len));
        for between_checks in cut(range, BYTES_BETWEEN_CHECKS / len * len) {
            self.exchange.note_progress()?;
            let access = self.neighbours.enter()?;
            for part in cut(between_checks, len) {
                work(&access, part)?;
            }
        }
        Ok(())
    }

    /// Folds `range` of every rank's input.
    fn fold(&self, range: Range<usize>, outputs: FoldOutputs) -> Result<()> {
        let fold = Fold::new(self.task)?;
        let tile_len = fold.whole(longest_tile(self.task.world));
        if fold.reads_inputs_in_place() {
            self.fold_in_place(&fold, range, tile_len, outputs)
        } else {
            self.fold_copies(&fold, range, tile_len, outputs)
        }
    }

    /// Folds the operands where they lie, in the peers' inputs.
    fn fold_in_place(&self, fold: &Fold<'_>, range: Range<usize>, tile_len: usize, outputs: FoldOutputs) -> Result<()> {
        let world = self.task.world;
        // A fold has no way to refuse an operand, so every input is first checked to hold the whole range.
        let access = self.neighbours.enter()?;
        for peer in world.peers() {
            self.neighbours.input(&access, peer, &range)?;
        }
        drop(access);
        self.in_parts(range, tile_len, |access, tile| {
            let result = self.own_result(&tile, outputs);
            let operand = |rank| self.neighbours.input(access, rank, &tile).unwrap_or(Span::EMPTY);
            fold.run_in_fixed_order(self.exchange.scratch, result, world.ranks, &operand)?;
            fold.conclude(result, world.ranks);
            self.hand_out(access, &tile, outputs)
        })
    }

    /// Folds copies of the operands. Scaling needs copies anyway. The caller's own reducer may take any time, and with
    /// copies a peer that fails need not wait for it.
    fn fold_copies(&self, fold: &Fold<'_>, range: Range<usize>, tile_len: usize, outputs: FoldOutputs) -> Result<()> {
        let world = self.task.world;
        let scratch = self.exchange.scratch;
        let stride = longest_tile(world);
        let copies = scratch.work.take(world.ranks * stride);
        for tile in cut(range, tile_len) {
            let copy_of = |rank: usize| copies.part(rank * stride, tile.len());
            self.exchange.note_progress()?;
            let access = self.neighbours.enter()?;
            for rank in 0..world.ranks {
                fold.prepare(copy_of(rank), self.neighbours.input(&access, rank, &tile)?);
            }
            drop(access);
            fold.run_in_fixed_order(scratch, self.own_result(&tile, outputs), world.ranks, &|rank| *copy_of(rank))?;
            self.hand_out(&self.neighbours.enter()?, &tile, outputs)?;
        }
        Ok(())
    }

    /// Where in this rank's output the result for `tile` of the inputs belongs.
    #[inline]
    fn own_result(&self, tile: &Range<usize>, outputs: FoldOutputs) -> SpanMut<'e> {
        let offset = match outputs {
            FoldOutputs::All => tile.start,
            FoldOutputs::Own { block_start } => tile.start - block_start,
        };
        self.task.recv.part(offset, tile.len())
    }

    /// Copies the result for `tile` to the peers' outputs, if they want it.
    #[inline]
    fn hand_out(&self, access: &PeerAccess, tile: &Range<usize>, outputs: FoldOutputs) -> Result<()> {
        if matches!(outputs, FoldOutputs::All) {
            for peer in self.task.world.peers() {
                self.neighbours.output(access, peer, tile)?.copy_from(*self.own_result(tile, outputs));
            }
        }
        Ok(())
    }

    /// Copies this rank's share of the root's data to its own output, and from there to the other outputs.
    fn push(&self) -> Result<()> {
        let &Task { world, root, .. } = self.task;
        self.in_parts(self.share(), 4 * TILE, |access, part| {
            let own = self.task.recv.part(part.start, part.len());
            if world.rank != root {
                own.copy_from(self.neighbours.input(access, root, &part)?);
            }
            for peer in world.peers().filter(|&peer| peer != root) {
                self.neighbours.output(access, peer, &part)?.copy_from(*own);
            }
            Ok(())
        })
    }

    /// Copies the block that each neighbour has for this rank.
    fn pull(&self) -> Result<()> {
        let start = self.own_block().start;
        for rank in self.neighbours.ranks() {
            let output = self.task.blocks(rank).recv;
            self.in_parts(start..start + output.len(), BYTES_BETWEEN_CHECKS, |access, part| {
                let input = self.neighbours.input(access, rank, &part)?;
                output.part(part.start - start, part.len()).copy_from(input);
                Ok(())
            })?;
        }
        Ok(())
    }

    /// Each pair of neighbours has two blocks to exchange. The lower rank moves the first half of both, and the higher
    /// the second half, so that the rank which overwrites a byte is the one that has read it.
    fn swap(&self) -> Result<()> {
        let rank = self.task.world.rank;
        let own_block = self.own_block();
        let middle = own_block.start + own_block.len() / 2;
        let spare = self.exchange.scratch.work.take(TILE);
        let kept = self.task.blocks(rank);
        kept.recv.copy_from(kept.send);
        for peer in self.neighbours.ranks().skip(1) {
            let for_peer = self.task.blocks(peer);
            let half = if rank < peer { own_block.start..middle } else { middle..own_block.end };
            self.in_parts(half, TILE, |access, tile| {
                let offset = tile.start - own_block.start;
                let incoming = spare.part(0, tile.len());
                incoming.copy_from(self.neighbours.input(access, peer, &tile)?);
                self.neighbours.output(access, peer, &tile)?.copy_from(for_peer.send.part(offset, tile.len()));
                for_peer.recv.part(offset, tile.len()).copy_from(*incoming);
                Ok(())
            })?;
        }
        Ok(())
    }
}
