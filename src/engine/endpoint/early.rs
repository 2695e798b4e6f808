//! Sends that arrived ahead of a collective, kept until their receives are called.

use std::collections::VecDeque;

use crate::engine::transport::Message;
use crate::memory::Span;
use crate::operation::Call;

/// The most that is kept. Past it, the two ranks' calls count as mismatched.
const LIMIT: usize = 1 << 20;

type Kept = (usize, Call, Vec<u8>);

#[derive(Default)]
pub struct EarlySends {
    messages: VecDeque<Kept>,
    bytes: usize,
}

impl EarlySends {
    /// Copies a message, if there is room.
    pub fn keep(&mut self, peer: usize, call: Call, data: Span) -> bool {
        let cost = size_of::<Kept>() + data.len();
        if self.bytes + cost > LIMIT {
            return false;
        }
        self.messages.push_back((peer, call, data.read(<[u8]>::to_vec)));
        self.bytes += cost;
        true
    }

    /// The oldest message from `peer`.
    pub fn front(&self, peer: usize) -> Option<Message<'_>> {
        let (_, call, data) = self.messages.iter().find(|kept| kept.0 == peer)?;
        Some(Message { call: *call, data: Span::of(data) })
    }

    /// The sender and the call of each message.
    pub fn calls(&self) -> impl Iterator<Item = (usize, Call)> {
        self.messages.iter().map(|&(peer, call, _)| (peer, call))
    }

    pub fn pop(&mut self, peer: usize) {
        let index = self.messages.iter().position(|kept| kept.0 == peer);
        if let Some((_, _, data)) = index.and_then(|index| self.messages.remove(index)) {
            self.bytes -= size_of::<Kept>() + data.len();
        }
    }
}
