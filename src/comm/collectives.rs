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

macro_rules! collectives {
    ($receiver:ty, $reducer:ty, [$($bound:tt)*] $(, $borrow:lifetime)?) => {
        /// Reduces every rank's `send`, element by element, into every rank's `recv` of the same length.
        #[inline]
        pub fn all_reduce<B, R>(self: $receiver, send: &$($borrow)? B, recv: &$($borrow)? mut R, op: $reducer) -> Result<()>
        where B: Buffer + ?Sized, R: BufferMut<Element = B::Element> + ?Sized, $($bound)* {
            self.submit_reduction::<B::Element, _>(Prepared::new(AllReduce, self.world(), send.view(), recv.view_mut(), 0)?, op)
        }

        /// [`all_reduce`](Self::all_reduce), with the result in place of the input.
        #[inline]
        pub fn all_reduce_in_place<B: BufferMut + ?Sized>(self: $receiver, buffer: &$($borrow)? mut B, op: $reducer) -> Result<()>
        where $($bound)* {
            self.submit_reduction::<B::Element, _>(Prepared::in_place(AllReduce, self.world(), buffer.view_mut(), 0)?, op)
        }

        /// Reduces every rank's `send` into `recv` at `root`. Elsewhere `recv` is not used, and may be empty.
        pub fn reduce<B, R>(self: $receiver, send: &$($borrow)? B, recv: &$($borrow)? mut R, op: $reducer, root: usize) -> Result<()>
        where B: Buffer + ?Sized, R: BufferMut<Element = B::Element> + ?Sized, $($bound)* {
            self.submit_reduction::<B::Element, _>(Prepared::new(Reduce, self.world(), send.view(), recv.view_mut(), root)?, op)
        }

        /// [`reduce`](Self::reduce), with the result in place of the root's input.
        pub fn reduce_in_place<B: BufferMut + ?Sized>(self: $receiver, buffer: &$($borrow)? mut B, op: $reducer, root: usize) -> Result<()>
        where $($bound)* {
            self.submit_reduction::<B::Element, _>(Prepared::in_place(Reduce, self.world(), buffer.view_mut(), root)?, op)
        }

        /// Reduces the `send` of this rank and of all lower ones, element by element, into `recv`. [`Op::Avg`] is refused.
        pub fn scan<B, R>(self: $receiver, send: &$($borrow)? B, recv: &$($borrow)? mut R, op: $reducer) -> Result<()>
        where B: Buffer + ?Sized, R: BufferMut<Element = B::Element> + ?Sized, $($bound)* {
            self.submit_reduction::<B::Element, _>(Prepared::new(Scan, self.world(), send.view(), recv.view_mut(), 0)?, op)
        }

        /// [`scan`](Self::scan), with the result in place of the input.
        pub fn scan_in_place<B: BufferMut + ?Sized>(self: $receiver, buffer: &$($borrow)? mut B, op: $reducer) -> Result<()>
        where $($bound)* {
            self.submit_reduction::<B::Element, _>(Prepared::in_place(Scan, self.world(), buffer.view_mut(), 0)?, op)
        }

        /// [`scan`](Self::scan) of the lower ranks alone. Rank 0 gets the operator's identity: zeros for a sum, ones for
        /// a product, and the type's far end for a minimum or maximum. A closure has none, and so is not taken.
        pub fn exclusive_scan<B, R>(self: $receiver, send: &$($borrow)? B, recv: &$($borrow)? mut R, op: Op) -> Result<()>
        where B: Buffer + ?Sized, R: BufferMut<Element = B::Element> + ?Sized, Op: Reducer<B::Element> {
            let prepared = Prepared::new(ExclusiveScan, self.world(), send.view(), recv.view_mut(), 0)?;
            self.submit(prepared.reducing::<B::Element>(op)?)
        }

        /// [`exclusive_scan`](Self::exclusive_scan), with the result in place of the input.
        pub fn exclusive_scan_in_place<B: BufferMut + ?Sized>(self: $receiver, buffer: &$($borrow)? mut B, op: Op) -> Result<()>
        where Op: Reducer<B::Element> {
            self.submit(Prepared::in_place(ExclusiveScan, self.world(), buffer.view_mut(), 0)?.reducing::<B::Element>(op)?)
        }

        /// Copies `send` at `root` to every rank's `recv`. Elsewhere `send` is not used, and may be empty.
        pub fn broadcast<B, R>(self: $receiver, send: &$($borrow)? B, recv: &$($borrow)? mut R, root: usize) -> Result<()>
        where B: Buffer + ?Sized, R: BufferMut<Element = B::Element> + ?Sized {
            self.submit(Prepared::new(Broadcast, self.world(), send.view(), recv.view_mut(), root)?)
        }

        /// Copies `buffer` at `root` to every other rank's.
        pub fn broadcast_in_place<B: BufferMut + ?Sized>(self: $receiver, buffer: &$($borrow)? mut B, root: usize) -> Result<()> {
            self.submit(Prepared::in_place(Broadcast, self.world(), buffer.view_mut(), root)?)
        }

        /// Puts every rank's `send` end to end, in rank order, in every rank's `recv`.
        pub fn all_gather<B, R>(self: $receiver, send: &$($borrow)? B, recv: &$($borrow)? mut R) -> Result<()>
        where B: Buffer + ?Sized, R: BufferMut<Element = B::Element> + ?Sized {
            self.submit(Prepared::new(AllGather, self.world(), send.view(), recv.view_mut(), 0)?)
        }

        /// [`all_gather`](Self::all_gather), where `buffer` has a block for each rank and holds this rank's already.
        pub fn all_gather_in_place<B: BufferMut + ?Sized>(self: $receiver, buffer: &$($borrow)? mut B) -> Result<()> {
            self.submit(Prepared::in_place(AllGather, self.world(), buffer.view_mut(), 0)?)
        }

        /// Reduces every rank's `send`, which has a block for each rank, and gives each rank its block in `recv`.
        pub fn reduce_scatter<B, R>(self: $receiver, send: &$($borrow)? B, recv: &$($borrow)? mut R, op: $reducer) -> Result<()>
        where B: Buffer + ?Sized, R: BufferMut<Element = B::Element> + ?Sized, $($bound)* {
            self.submit_reduction::<B::Element, _>(Prepared::new(ReduceScatter, self.world(), send.view(), recv.view_mut(), 0)?, op)
        }

        /// [`reduce_scatter`](Self::reduce_scatter), with the result in place of this rank's own block.
        pub fn reduce_scatter_in_place<B: BufferMut + ?Sized>(self: $receiver, buffer: &$($borrow)? mut B, op: $reducer) -> Result<()>
        where $($bound)* {
            self.submit_reduction::<B::Element, _>(Prepared::in_place(ReduceScatter, self.world(), buffer.view_mut(), 0)?, op)
        }

        /// Sends each rank its block of `send`, and receives each rank's into that rank's block of `recv`.
        pub fn all_to_all<B, R>(self: $receiver, send: &$($borrow)? B, recv: &$($borrow)? mut R) -> Result<()>
        where B: Buffer + ?Sized, R: BufferMut<Element = B::Element> + ?Sized {
            self.submit(Prepared::new(AllToAll, self.world(), send.view(), recv.view_mut(), 0)?)
        }

        /// [`all_to_all`](Self::all_to_all), with each block received in place of the one sent.
        pub fn all_to_all_in_place<B: BufferMut + ?Sized>(self: $receiver, buffer: &$($borrow)? mut B) -> Result<()> {
            self.submit(Prepared::in_place(AllToAll, self.world(), buffer.view_mut(), 0)?)
        }

        /// Puts every rank's `send` end to end in `recv` at `root`. Elsewhere `recv` is not used, and may be empty.
        pub fn gather<B, R>(self: $receiver, send: &$($borrow)? B, recv: &$($borrow)? mut R, root: usize) -> Result<()>
        where B: Buffer + ?Sized, R: BufferMut<Element = B::Element> + ?Sized {
            self.submit(Prepared::new(Gather, self.world(), send.view(), recv.view_mut(), root)?)
        }

        /// [`gather`](Self::gather), where every rank's `buffer` has a block for each rank and holds its own already.
        pub fn gather_in_place<B: BufferMut + ?Sized>(self: $receiver, buffer: &$($borrow)? mut B, root: usize) -> Result<()> {
            self.submit(Prepared::in_place(Gather, self.world(), buffer.view_mut(), root)?)
        }

        /// Gives each rank its block of `send` at `root`. Elsewhere `send` is not used, and may be empty.
        pub fn scatter<B, R>(self: $receiver, send: &$($borrow)? B, recv: &$($borrow)? mut R, root: usize) -> Result<()>
        where B: Buffer + ?Sized, R: BufferMut<Element = B::Element> + ?Sized {
            self.submit(Prepared::new(Scatter, self.world(), send.view(), recv.view_mut(), root)?)
        }

        /// [`scatter`](Self::scatter), where every rank's `buffer` has a block for each rank and receives its own.
        pub fn scatter_in_place<B: BufferMut + ?Sized>(self: $receiver, buffer: &$($borrow)? mut B, root: usize) -> Result<()> {
            self.submit(Prepared::in_place(Scatter, self.world(), buffer.view_mut(), root)?)
        }

        /// [`all_gather`](Self::all_gather) of uneven blocks: rank `r` sends `counts[r]` elements.
        pub fn all_gather_v<B, R>(self: $receiver, send: &$($borrow)? B, recv: &$($borrow)? mut R, counts: &[usize]) -> Result<()>
        where B: Buffer + ?Sized, R: BufferMut<Element = B::Element> + ?Sized {
            self.submit(Prepared::counted(AllGatherV, self.world(), send.view(), recv.view_mut(), counts)?)
        }

        /// [`all_gather_v`](Self::all_gather_v), where `buffer` holds this rank's block already.
        pub fn all_gather_v_in_place<B: BufferMut + ?Sized>(self: $receiver, buffer: &$($borrow)? mut B, counts: &[usize]) -> Result<()> {
            self.submit(Prepared::counted_in_place(AllGatherV, self.world(), buffer.view_mut(), counts)?)
        }

        /// [`reduce_scatter`](Self::reduce_scatter) of uneven blocks: rank `r` receives `counts[r]` elements.
        pub fn reduce_scatter_v<B, R>(self: $receiver, send: &$($borrow)? B, recv: &$($borrow)? mut R, counts: &[usize], op: $reducer) -> Result<()>
        where B: Buffer + ?Sized, R: BufferMut<Element = B::Element> + ?Sized, $($bound)* {
            self.submit_reduction::<B::Element, _>(Prepared::counted(ReduceScatterV, self.world(), send.view(), recv.view_mut(), counts)?, op)
        }

        /// [`reduce_scatter_v`](Self::reduce_scatter_v), with the result in place of this rank's own block.
        pub fn reduce_scatter_v_in_place<B: BufferMut + ?Sized>(self: $receiver, buffer: &$($borrow)? mut B, counts: &[usize], op: $reducer) -> Result<()>
        where $($bound)* {
            self.submit_reduction::<B::Element, _>(Prepared::counted_in_place(ReduceScatterV, self.world(), buffer.view_mut(), counts)?, op)
        }

        /// [`all_to_all`](Self::all_to_all) of uneven blocks. Each side lists, for each rank, its block's count and
        /// displacement in elements. Counts may be 0. Blocks that are received must not overlap.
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
            let build = |unit, buffers| Task::displaced(world, unit, buffers, to, from);
            self.submit(Prepared::with(AllToAllV, send.view(), recv.view_mut(), build)?)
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
/// One on device buffers is ordered on their stream, and [`synchronize`](Self::synchronize) awaits it.
impl Communicator {
    collectives!(&Self, impl Reducer<B::Element>, []);
}

/// Each of these checks its arguments and adds the operation to the group.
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
