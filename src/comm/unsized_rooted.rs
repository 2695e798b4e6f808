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
        let received = self.swap_with_root(operation, root, &[(root, array)], senders)?;
        if self.rank() == root { Ok(Some(received)) } else { Ok(None) }
    }

    /// Returns to rank `r` a copy of the `blocks[r]` given at `root`. On other ranks `blocks` is not used, and may be
    /// empty.
    pub fn scatter_bytes(&self, blocks: &[impl AsRef<[u8]>], root: usize) -> Result<Vec<u8>> {
        let operation = Operation::ScatterBytes;
        let mut sends = Vec::new();
        if self.rank() == root {
            operation::check_one_each("blocks", blocks, self.world()).map_err(|error| error.context(operation))?;
            sends.extend(blocks.iter().map(AsRef::as_ref).enumerate());
        }
        // The root has not been checked yet, and may be any number.
        let senders = root..root.saturating_add(1);
        let mut received = self.swap_with_root(operation, root, &sends, senders)?;
        Ok(received.swap_remove(0))
    }

    /// Sends `bytes` to `peer`. This may wait until the peer [receives](Self::recv_bytes) them.
    pub fn send_bytes(&self, bytes: &[u8], peer: usize) -> Result<()> {
        let len = [bytes.len() as u64];
        self.transfer_call(Operation::SendBytes, peer, bytes.len(), |_| {
            let length = self.as_bytes_step(Prepared::send(self.world(), len.view(), peer)?);
            let data = self.as_bytes_step(Prepared::send(self.world(), bytes.view(), peer)?);
            // The two go as a group, so that another thread's send cannot come between them.
            self.dispatcher.run_group(&[length.task, data.task])
        })
    }

    /// Returns the bytes that `peer` [sends](Self::send_bytes).
    pub fn recv_bytes(&self, peer: usize) -> Result<Vec<u8>> {
        self.transfer_call(Operation::RecvBytes, peer, 0, |call| {
            let mut len = [0u64];
            let lengths = Prepared::in_place(Operation::Recv, self.world(), len.view_mut(), peer)?;
            self.dispatcher.run(&self.as_bytes_step(lengths).task)?;
            let len = len[0].try_into().unwrap_or(usize::MAX);
            self.admit_lengths(call, Some((peer, len)))?;
            let mut bytes: Vec<u8> = [0u8].make(len)?;
            let data = Prepared::in_place(Operation::Recv, self.world(), bytes.view_mut(), peer)?;
            self.dispatcher.run(&self.as_bytes_step(data).task)?;
            Ok(bytes)
        })
    }

    /// Makes a gather or a scatter. Each of `sends` is a rank and the block to send to it. Returns the block that each
    /// of `senders` sent to this rank.
    fn swap_with_root<T: Pod>(
        &self,
        operation: Operation,
        root: usize,
        sends: &[(usize, &[T])],
        senders: std::ops::Range<usize>,
    ) -> Result<Vec<Vec<T>>> {
        self.world().check("root", root).map_err(|error| error.context(operation))?;
        let lengths: Vec<_> = sends.iter().map(|(to, block)| (*to, [block.len()])).collect();
        let call = Call::new(operation, Unit::of::<T>(), 0).with_root(root);
        let bytes = lengths.iter().map(|(_, [len])| len * size_of::<T>()).sum();
        self.call_in_steps(call, bytes, |call| {
            let mut expected = vec![0; senders.len()];
            let length_receives = senders.clone().zip(expected.chunks_mut(1).map(Write::view_mut)).collect();
            let length_sends = lengths.iter().map(|(to, len)| (*to, len.view())).collect();
            self.exchange_step(call, length_sends, length_receives)?;
            self.admit_lengths(call, senders.clone().zip(expected.iter().copied()))?;

            let mut received =
                expected.into_iter().map(|len| [T::zeroed()].make(len)).collect::<Result<Vec<Vec<T>>>>()?;
            let data_receives = senders.zip(received.iter_mut().map(Write::view_mut)).collect();
            let data_sends = sends.iter().map(|(to, block)| (*to, block.view())).collect();
            self.exchange_step(call, data_sends, data_receives)?;
            Ok(received)
        })
    }

    /// Checks `peer`, and makes a call whose `steps` send bytes to it or receive bytes from it.
    fn transfer_call<T>(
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
        self.call_in_steps(Call::new(operation, Unit::of::<u8>(), 0), bytes, steps)
    }

    /// Labels a send or a receive, and marks it so that it cannot be matched with a plain one of known length.
    fn as_bytes_step<'a>(&self, mut prepared: Prepared<'a>) -> Prepared<'a> {
        prepared.task.call = prepared.task.call.of_bytes().with_label(self.account.label);
        prepared
    }
}
