//! Byte strings and arrays of unknown length to and from one rank.

use bytemuck::Pod;

use super::Communicator;
use super::buffer::sealed::{Make, Read, Write};
use super::prepared::Prepared;
use crate::operation::{self, Call, Operation, Unit};
use crate::{Error, Result};

/// Host data of unknown length, to and from one rank. What a call allocates is bounded by
/// [`Config::max_bytes`](crate::Config::max_bytes); past that, the communicator fails.
impl Communicator {
    /// Returns every rank's `bytes` at `root`, in rank order, and `None` elsewhere.
    pub fn gather_bytes(&self, bytes: &[u8], root: usize) -> Result<Option<Vec<Vec<u8>>>> {
        self.gather_as(Operation::GatherBytes, bytes, root)
    }

    /// Returns every rank's `array` at `root`, in rank order, and `None` elsewhere. The lengths may differ, and the
    /// type of the elements may not.
    pub fn gather_arrays<T: Pod>(&self, array: &[T], root: usize) -> Result<Option<Vec<Vec<T>>>> {
        if size_of::<T>() == 0 {
            return Err(Error::argument("gather_arrays: an element has 0 bytes: expected at least 1"));
        }
        self.gather_as(Operation::GatherArrays, array, root)
    }

    fn gather_as<T: Pod>(&self, operation: Operation, array: &[T], root: usize) -> Result<Option<Vec<Vec<T>>>> {
        let senders = if self.rank() == root { 0..self.ranks() } else { 0..0 };
        let received = self.rooted(operation, root, &[(root, array)], senders)?;
        Ok((self.rank() == root).then_some(received))
    }

    /// Returns to rank `r` the `blocks[r]` given at `root`. Elsewhere they are not used, and may be empty.
    pub fn scatter_bytes(&self, blocks: &[impl AsRef<[u8]>], root: usize) -> Result<Vec<u8>> {
        let (operation, mut sends) = (Operation::ScatterBytes, Vec::new());
        if self.rank() == root {
            operation::check_one_each("blocks", blocks, self.world()).map_err(|error| error.context(operation))?;
            sends.extend(blocks.iter().map(AsRef::as_ref).enumerate());
        }
        Ok(self.rooted(operation, root, &sends, root..root.saturating_add(1))?.swap_remove(0))
    }

    /// Sends `bytes` to `peer`. This may wait until the peer [receives](Self::recv_bytes) them.
    pub fn send_bytes(&self, bytes: &[u8], peer: usize) -> Result<()> {
        let len = [bytes.len() as u64];
        self.transfer(Operation::SendBytes, peer, bytes.len(), |_| {
            // As a group, so that another thread's send cannot come between the two.
            let step = |view| Prepared::send(self.world(), view, peer).map(|prepared| self.of_bytes(prepared).task);
            self.dispatcher.run_group(&[step(len.view())?, step(bytes.view())?])
        })
    }

    /// Returns the bytes that `peer` [sends](Self::send_bytes).
    pub fn recv_bytes(&self, peer: usize) -> Result<Vec<u8>> {
        self.transfer(Operation::RecvBytes, peer, 0, |call| {
            let mut len = [0u64];
            let lengths = Prepared::in_place(Operation::Recv, self.world(), len.view_mut(), peer)?;
            self.dispatcher.run(&self.of_bytes(lengths).task)?;
            let len = len[0].try_into().unwrap_or(usize::MAX);
            self.admit_lengths(call, Some((peer, len)))?;
            let mut bytes: Vec<u8> = [0u8].make(len)?;
            let data = Prepared::in_place(Operation::Recv, self.world(), bytes.view_mut(), peer)?;
            self.dispatcher.run(&self.of_bytes(data).task)?;
            Ok(bytes)
        })
    }

    /// Sends each listed rank its block, and returns those of `senders`.
    fn rooted<T: Pod>(
        &self,
        operation: Operation,
        root: usize,
        sends: &[(usize, &[T])],
        senders: std::ops::Range<usize>,
    ) -> Result<Vec<Vec<T>>> {
        self.world().check("root", root).map_err(|error| error.context(operation))?;
        let lengths: Vec<_> = sends.iter().map(|(to, block)| (*to, [block.len()])).collect();
        let call = Call::new(operation, Unit::of::<T>(), 0).with_root(root);
        self.in_steps(call, lengths.iter().map(|(_, [len])| len * size_of::<T>()).sum(), |call| {
            let mut expected = vec![0; senders.len()];
            let receives = senders.clone().zip(expected.chunks_mut(1).map(Write::view_mut)).collect();
            self.pass(call, lengths.iter().map(|(to, len)| (*to, len.view())).collect(), receives)?;
            self.admit_lengths(call, senders.clone().zip(expected.iter().copied()))?;
            let mut received =
                expected.into_iter().map(|len| [T::zeroed()].make(len)).collect::<Result<Vec<Vec<T>>>>()?;
            let receives = senders.zip(received.iter_mut().map(Write::view_mut)).collect();
            self.pass(call, sends.iter().map(|(to, block)| (*to, block.view())).collect(), receives)?;
            Ok(received)
        })
    }

    fn transfer<T>(
        &self,
        operation: Operation,
        peer: usize,
        bytes: usize,
        steps: impl FnOnce(Call) -> Result<T>,
    ) -> Result<T> {
        self.world().check("peer", peer).map_err(|error| error.context(operation))?;
        if peer == self.rank() {
            return Err(Error::argument(format_args!("{operation}: peer {peer} is this rank itself")));
        }
        self.in_steps(Call::new(operation, Unit::of::<u8>(), 0), bytes, steps)
    }

    fn of_bytes<'a>(&self, mut prepared: Prepared<'a>) -> Prepared<'a> {
        prepared.task.call = prepared.task.call.of_bytes().with_label(self.account.label);
        prepared
    }
}
