//! The operations on buffers of known length, written once for a communicator and for a group.

use super::buffer::{Buffer, BufferMut};
use super::group::Group;
use super::prepared::Prepared;
use super::value::Value;
use super::{Communicator, Reducer};
use crate::Error;
use crate::operation::Operation::*;
use crate::operation::{Displaced, Task};
use crate::{Op, Result};

/// Defines the operations as methods of a [`Communicator`], which runs each at once, or of a [`Group`], which lists it.
///
/// Every method turns its buffers into a [`Prepared`] task, and gives that to the type's own `submit` or
/// `submit_reduction`. An operation that has no root passes 0 for it. The arguments are what the two types differ in:
///
/// - `$receiver` is the type of `self`.
/// - `$reducer` is the type of a reduction's `op`, and `$bound` is any `where` clause that this type needs.
/// - `$borrow` is the lifetime for which a group keeps its buffers borrowed.
macro_rules! collectives {
    ($receiver:ty, $reducer:ty, [$($bound:tt)*] $(, $borrow:lifetime)?) => {
        /// Reduces every rank's `send`, element by element, into every rank's `recv` of the same length.
        #[inline]
        pub fn all_reduce<B, R>(self: $receiver, send: &$($borrow)? B, recv: &$($borrow)? mut R, op: $reducer) -> Result<()>
        where B: Buffer + ?Sized, R: BufferMut<Element = B::Element> + ?Sized, $($bound)* {
            self.submit_reduction::<B::Element, _>(Prepared::new(AllReduce, self.world(), send.view(), recv.view_mut(), 0)?, op)
        }

        /// Reduces every rank's `buffer`, element by element, and replaces it with the result on every rank.
        #[inline]
        pub fn all_reduce_in_place<B: BufferMut + ?Sized>(self: $receiver, buffer: &$($borrow)? mut B, op: $reducer) -> Result<()>
        where $($bound)* {
            self.submit_reduction::<B::Element, _>(Prepared::in_place(AllReduce, self.world(), buffer.view_mut(), 0)?, op)
        }

        /// Reduces every rank's `send`, element by element, into `recv` at `root`. On other ranks `recv` is not used,
        /// and may be empty.
        pub fn reduce<B, R>(self: $receiver, send: &$($borrow)? B, recv: &$($borrow)? mut R, op: $reducer, root: usize) -> Result<()>
        where B: Buffer + ?Sized, R: BufferMut<Element = B::Element> + ?Sized, $($bound)* {
            self.submit_reduction::<B::Element, _>(Prepared::new(Reduce, self.world(), send.view(), recv.view_mut(), root)?, op)
        }

        /// Reduces every rank's `buffer`, element by element, and replaces the buffer at `root` with the result.
        pub fn reduce_in_place<B: BufferMut + ?Sized>(self: $receiver, buffer: &$($borrow)? mut B, op: $reducer, root: usize) -> Result<()>
        where $($bound)* {
            self.submit_reduction::<B::Element, _>(Prepared::in_place(Reduce, self.world(), buffer.view_mut(), root)?, op)
        }

        /// Reduces the `send` of this rank and of all lower ones, element by element, into `recv`. [`Op::Avg`] is
        /// refused.
        pub fn scan<B, R>(self: $receiver, send: &$($borrow)? B, recv: &$($borrow)? mut R, op: $reducer) -> Result<()>
        where B: Buffer + ?Sized, R: BufferMut<Element = B::Element> + ?Sized, $($bound)* {
            self.submit_reduction::<B::Element, _>(Prepared::new(Scan, self.world(), send.view(), recv.view_mut(), 0)?, op)
        }

        /// Replaces `buffer` with the reduction, element by element, of this rank's buffer and those of all lower
        /// ranks. [`Op::Avg`] is refused.
        pub fn scan_in_place<B: BufferMut + ?Sized>(self: $receiver, buffer: &$($borrow)? mut B, op: $reducer) -> Result<()>
        where $($bound)* {
            self.submit_reduction::<B::Element, _>(Prepared::in_place(Scan, self.world(), buffer.view_mut(), 0)?, op)
        }

        /// Reduces the `send` of all lower ranks, element by element, into `recv`. Unlike in [`scan`](Self::scan), this
        /// rank's own input is left out.
        ///
        /// Rank 0 gets the operator's identity: zeros for a sum, ones for a product, the type's highest value for a
        /// minimum and its lowest for a maximum. A closure has no known identity, so `op` must be an [`Op`].
        pub fn exclusive_scan<B, R>(self: $receiver, send: &$($borrow)? B, recv: &$($borrow)? mut R, op: Op) -> Result<()>
        where B: Buffer + ?Sized, R: BufferMut<Element = B::Element> + ?Sized, Op: Reducer<B::Element> {
            let prepared = Prepared::new(ExclusiveScan, self.world(), send.view(), recv.view_mut(), 0)?;
            self.submit(prepared.reducing::<B::Element>(op)?)
        }

        /// Replaces `buffer` with the reduction, element by element, of the buffers of all lower ranks. Rank 0 gets the
        /// operator's identity, as in [`exclusive_scan`](Self::exclusive_scan).
        pub fn exclusive_scan_in_place<B: BufferMut + ?Sized>(self: $receiver, buffer: &$($borrow)? mut B, op: Op) -> Result<()>
        where Op: Reducer<B::Element> {
            self.submit(Prepared::in_place(ExclusiveScan, self.world(), buffer.view_mut(), 0)?.reducing::<B::Element>(op)?)
        }

        /// Copies `send` at `root` to every rank's `recv`. On other ranks `send` is not used, and may be empty.
        pub fn broadcast<B, R>(self: $receiver, send: &$($borrow)? B, recv: &$($borrow)? mut R, root: usize) -> Result<()>
        where B: Buffer + ?Sized, R: BufferMut<Element = B::Element> + ?Sized {
            self.submit(Prepared::new(Broadcast, self.world(), send.view(), recv.view_mut(), root)?)
        }

        /// Copies `buffer` at `root` to the `buffer` of every other rank.
        pub fn broadcast_in_place<B: BufferMut + ?Sized>(self: $receiver, buffer: &$($borrow)? mut B, root: usize) -> Result<()> {
            self.submit(Prepared::in_place(Broadcast, self.world(), buffer.view_mut(), root)?)
        }

        /// Puts every rank's `send` end to end, in rank order, in every rank's `recv`.
        pub fn all_gather<B, R>(self: $receiver, send: &$($borrow)? B, recv: &$($borrow)? mut R) -> Result<()>
        where B: Buffer + ?Sized, R: BufferMut<Element = B::Element> + ?Sized {
            self.submit(Prepared::new(AllGather, self.world(), send.view(), recv.view_mut(), 0)?)
        }

        /// Fills `buffer`, which has one block of equal length for each rank, with every rank's block. Before the call,
        /// each rank puts its own data in the block that has its number.
        pub fn all_gather_in_place<B: BufferMut + ?Sized>(self: $receiver, buffer: &$($borrow)? mut B) -> Result<()> {
            self.submit(Prepared::in_place(AllGather, self.world(), buffer.view_mut(), 0)?)
        }

        /// Reduces every rank's `send`, which has one block of equal length for each rank, and gives rank `r` block `r`
        /// of the result in `recv`.
        pub fn reduce_scatter<B, R>(self: $receiver, send: &$($borrow)? B, recv: &$($borrow)? mut R, op: $reducer) -> Result<()>
        where B: Buffer + ?Sized, R: BufferMut<Element = B::Element> + ?Sized, $($bound)* {
            self.submit_reduction::<B::Element, _>(Prepared::new(ReduceScatter, self.world(), send.view(), recv.view_mut(), 0)?, op)
        }

        /// Reduces every rank's `buffer`, which has one block of equal length for each rank. On rank `r`, block `r` of
        /// the result replaces block `r` of the buffer.
        pub fn reduce_scatter_in_place<B: BufferMut + ?Sized>(self: $receiver, buffer: &$($borrow)? mut B, op: $reducer) -> Result<()>
        where $($bound)* {
            self.submit_reduction::<B::Element, _>(Prepared::in_place(ReduceScatter, self.world(), buffer.view_mut(), 0)?, op)
        }

        /// Sends block `r` of `send` to rank `r`, and receives into block `r` of `recv` what rank `r` sends to this
        /// rank. Both buffers have one block of equal length for each rank.
        pub fn all_to_all<B, R>(self: $receiver, send: &$($borrow)? B, recv: &$($borrow)? mut R) -> Result<()>
        where B: Buffer + ?Sized, R: BufferMut<Element = B::Element> + ?Sized {
            self.submit(Prepared::new(AllToAll, self.world(), send.view(), recv.view_mut(), 0)?)
        }

        /// Sends block `r` of `buffer` to rank `r`, and replaces it with the block that rank `r` sends to this rank.
        /// The buffer has one block of equal length for each rank.
        pub fn all_to_all_in_place<B: BufferMut + ?Sized>(self: $receiver, buffer: &$($borrow)? mut B) -> Result<()> {
            self.submit(Prepared::in_place(AllToAll, self.world(), buffer.view_mut(), 0)?)
        }

        /// Puts every rank's `send` end to end, in rank order, in `recv` at `root`. On other ranks `recv` is not used,
        /// and may be empty.
        pub fn gather<B, R>(self: $receiver, send: &$($borrow)? B, recv: &$($borrow)? mut R, root: usize) -> Result<()>
        where B: Buffer + ?Sized, R: BufferMut<Element = B::Element> + ?Sized {
            self.submit(Prepared::new(Gather, self.world(), send.view(), recv.view_mut(), root)?)
        }

        /// Fills `buffer` at `root` with every rank's block. On every rank the buffer has one block of equal length for
        /// each rank, and the rank's own data is in the block that has its number.
        pub fn gather_in_place<B: BufferMut + ?Sized>(self: $receiver, buffer: &$($borrow)? mut B, root: usize) -> Result<()> {
            self.submit(Prepared::in_place(Gather, self.world(), buffer.view_mut(), root)?)
        }

        /// Copies block `r` of `send` at `root` to the `recv` of rank `r`. On other ranks `send` is not used, and may
        /// be empty.
        pub fn scatter<B, R>(self: $receiver, send: &$($borrow)? B, recv: &$($borrow)? mut R, root: usize) -> Result<()>
        where B: Buffer + ?Sized, R: BufferMut<Element = B::Element> + ?Sized {
            self.submit(Prepared::new(Scatter, self.world(), send.view(), recv.view_mut(), root)?)
        }

        /// Copies block `r` of `buffer` at `root` to block `r` of the buffer of rank `r`. On every rank the buffer has
        /// one block of equal length for each rank.
        pub fn scatter_in_place<B: BufferMut + ?Sized>(self: $receiver, buffer: &$($borrow)? mut B, root: usize) -> Result<()> {
            self.submit(Prepared::in_place(Scatter, self.world(), buffer.view_mut(), root)?)
        }

        /// Puts every rank's `send` end to end, in rank order, in every rank's `recv`. The lengths may differ: rank `r`
        /// sends `counts[r]` elements.
        pub fn all_gather_v<B, R>(self: $receiver, send: &$($borrow)? B, recv: &$($borrow)? mut R, counts: &[usize]) -> Result<()>
        where B: Buffer + ?Sized, R: BufferMut<Element = B::Element> + ?Sized {
            self.submit(Prepared::counted(AllGatherV, self.world(), send.view(), recv.view_mut(), counts)?)
        }

        /// Fills `buffer` with every rank's block, end to end, where the block of rank `r` has `counts[r]` elements.
        /// Before the call, each rank puts its own block in its place.
        pub fn all_gather_v_in_place<B: BufferMut + ?Sized>(self: $receiver, buffer: &$($borrow)? mut B, counts: &[usize]) -> Result<()> {
            self.submit(Prepared::counted_in_place(AllGatherV, self.world(), buffer.view_mut(), counts)?)
        }

        /// Reduces every rank's `send`, which has a block of `counts[r]` elements for each rank `r`, and gives each
        /// rank its block of the result in `recv`.
        pub fn reduce_scatter_v<B, R>(self: $receiver, send: &$($borrow)? B, recv: &$($borrow)? mut R, counts: &[usize], op: $reducer) -> Result<()>
        where B: Buffer + ?Sized, R: BufferMut<Element = B::Element> + ?Sized, $($bound)* {
            self.submit_reduction::<B::Element, _>(Prepared::counted(ReduceScatterV, self.world(), send.view(), recv.view_mut(), counts)?, op)
        }

        /// Reduces every rank's `buffer`, which has a block of `counts[r]` elements for each rank `r`. On rank `r`,
        /// block `r` of the result replaces block `r` of the buffer.
        pub fn reduce_scatter_v_in_place<B: BufferMut + ?Sized>(self: $receiver, buffer: &$($borrow)? mut B, counts: &[usize], op: $reducer) -> Result<()>
        where $($bound)* {
            self.submit_reduction::<B::Element, _>(Prepared::counted_in_place(ReduceScatterV, self.world(), buffer.view_mut(), counts)?, op)
        }

        /// Sends a block to each rank and receives a block from each, where the blocks may have any lengths and
        /// positions.
        ///
        /// Rank `r` is sent the `send_counts[r]` elements of `send` that start at index `send_displacements[r]`. Its
        /// own `recv_counts[r]` elements arrive in `recv` at index `recv_displacements[r]`. Counts may be 0. Blocks
        /// that are received must not overlap.
        pub fn all_to_all_v<B, R>(
            self: $receiver,
            send: &$($borrow)? B,
            send_counts: &[usize],
            send_displacements: &[usize],
            recv: &$($borrow)? mut R,
            recv_counts: &[usize],
            recv_displacements: &[usize],
        ) -> Result<()>
        where B: Buffer + ?Sized, R: BufferMut<Element = B::Element> + ?Sized {
            let world = self.world();
            let to = Displaced { counts: send_counts, displacements: send_displacements };
            let from = Displaced { counts: recv_counts, displacements: recv_displacements };
            let prepared = Prepared::with(AllToAllV, send.view(), recv.view_mut(), |unit, buffers| {
                Task::displaced(world, unit, buffers, to, from)
            })?;
            self.submit(prepared)
        }

        /// Sends `buffer` to `peer`, which must [`recv`](Self::recv) the same count and type.
        ///
        /// This may wait until the peer receives, so ranks that send to each other do it in a
        /// [group](Communicator::group). Messages between two ranks arrive in order.
        pub fn send<B: Buffer + ?Sized>(self: $receiver, buffer: &$($borrow)? B, peer: usize) -> Result<()> {
            self.submit(Prepared::send(self.world(), buffer.view(), peer)?)
        }

        /// Receives into `buffer` what `peer` [sends](Self::send).
        pub fn recv<B: BufferMut + ?Sized>(self: $receiver, buffer: &$($borrow)? mut B, peer: usize) -> Result<()> {
            self.submit(Prepared::in_place(Recv, self.world(), buffer.view_mut(), peer)?)
        }
    };
}

/// Operations on buffers of known length.
///
/// Every rank makes the same collectives in the same order. A call on host buffers is done when it returns.
/// A call on device buffers is ordered on their stream, and [`synchronize`](Self::synchronize) waits for it.
impl Communicator {
    collectives!(&Self, impl Reducer<B::Element>, []);
}

/// Each of these methods checks its arguments and adds the operation to the group, which runs it later.
impl<'a> Group<'a> {
    collectives!(&mut Self, Op, [Op: Reducer<B::Element>], 'a);
}

impl Communicator {
    /// Reduces every rank's `value`, and returns the result on all.
    ///
    /// For `bool`, `Max` and `BitOr` mean "any"; `Min`, `BitAnd` and `Prod` mean "all"; and `BitXor` means "an odd
    /// number". `Sum` and `Avg` are refused.
    ///
    /// ```
    /// # use nccl_stub::{Communicator, Config, Op};
    /// # let comm = Communicator::from_env(Config::new())?;
    /// let rows = comm.all_reduce_value(1000usize, Op::Sum)?;
    /// let [loss, weight] = comm.all_reduce_value([0.25, 1.0], Op::Sum)?;
    /// let all_have_converged = comm.all_reduce_value(loss / weight < 0.5, Op::Min)?;
    /// assert!(all_have_converged && rows == 1000 * comm.ranks());
    /// # Ok::<(), nccl_stub::Error>(())
    /// ```
    #[inline]
    pub fn all_reduce_value<T: Value>(&self, value: T, op: Op) -> Result<T> {
        if T::IS_BOOL && matches!(op, Op::Sum | Op::Avg) {
            return Err(Error::argument(format_args!(
                "all_reduce_value: {op} needs numbers, not bool: use max for \"any\" and min for \"all\""
            )));
        }
        let mut wire = [value.to_wire()];
        self.all_reduce_in_place(&mut wire, op)?;
        Ok(T::from_wire(wire[0]))
    }
}
