//! The step that two ranks spend their lives in, without the lists that a general step keeps.

use super::{Lane, block_on};
use crate::Result;
use crate::call::Call;
use crate::cpu::transport::{self, Link};
use crate::span::Span;

/// How often to look for the peer's message before waiting in earnest: a microsecond or two.
const LOOKS: u32 = 64;

impl Lane {
    /// Lends `peer` a host span of at most one piece, and gives `take` the one that it lends in return.
    /// On the wire this is a [`lend`](Self::lend) and a [`borrow`](Self::borrow). It blocks.
    #[inline(always)]
    pub fn swap(&mut self, peer: usize, call: &Call, data: Span, take: impl FnOnce(Span)) -> Result<()> {
        let mut has_sent = false;
        if let Link::Shm(link) = &mut self.links[peer] {
            let likely = link.likely_slot(data.len());
            has_sent = link.send(call, data);
            let looks = if self.plan.is_crowded { 1 } else { LOOKS };
            if has_sent
                && link.watch(likely, looks)
                && let Ok(Some(message)) = link.peek()
                && (message.call, message.data.len()) == (*call, data.len())
            {
                take(message.data);
                link.release();
                transport::settle();
                link.wake_peer();
                return Ok(());
            }
        }
        self.finish_swap(peer, call, data, has_sent)?;
        take(self.loan(0));
        self.finish();
        Ok(())
    }

    #[inline(never)]
    fn finish_swap(&mut self, peer: usize, call: &Call, data: Span, has_sent: bool) -> Result<()> {
        match has_sent {
            true => self.owes_wakes = true,
            false => self.lend(peer, *call, data),
        }
        self.borrow(peer, *call, data);
        block_on(self.exchange())
    }
}
