//! The one step from which every algorithm is built.
//!
//! An algorithm lists some sends and receives (`listing.rs`), and then [completes](Exchange::complete) them: the wait
//! loop makes attempts (`attempt.rs`) until they are done, and sleeps between attempts if it must (`waiting.rs`). The
//! algorithm then reads any messages that were left in their links, and [finishes](Exchange::finish) the step.
//!
//! A message is *left in its link* so that a fold can read the data where it arrived, with no copy. A transfer's
//! *slack* is the number of steps that may end before the transfer does. Slack lets a pipeline fold while its transfers
//! between hosts are still under way.

mod attempt;
mod listing;
mod waiting;

use super::Endpoint;
use super::peers::Peers;
use super::pipes::Pipes;
use super::sharing::Sharing;
use super::wait;
use super::workspace::Workspace;
use crate::engine::control::Control;
use crate::engine::plan::Plan;
use crate::engine::schedule::Schedules;
use crate::engine::transport;
use crate::memory::{Span, SpanMut};
use crate::operation::{Call, World};
use crate::{Error, Result};

/// A fold of up to this many bytes is quicker than the fence that waking peers needs, so the peers are woken after it.
const SHORT_FOLD: usize = 4096;

/// Data on its way to a peer. Even an empty span takes one message.
struct ListedSend<'a> {
    peer: usize,
    /// The fingerprint that each message carries.
    call: Call,
    /// The data that has yet to be sent.
    rest: Span<'a>,
    /// The length of each message but the last, which may be shorter.
    piece: usize,
    /// How many more steps may end while this send is still under way.
    slack: u16,
    is_done: bool,
}

/// Data on its way from a peer.
struct ListedReceive<'a> {
    peer: usize,
    /// The fingerprint that each message must carry.
    call: Call,
    /// The part of the destination that has yet to be filled. A receive that is sure to be left in the link needs none.
    rest: SpanMut<'a>,
    /// The length of each message but the last. For a message that is left in the link, it is the exact length.
    piece: usize,
    mode: ReceiveMode,
    /// How many more steps may end while this receive is still under way.
    slack: u16,
    is_done: bool,
}

/// What a receive does with a message that has arrived.
#[derive(Clone, Copy, PartialEq, Eq)]
enum ReceiveMode {
    /// Copies the message into the destination.
    Copy,
    /// Copies the message into a destination that is also the source of the send at this index. Each piece waits until
    /// that send has taken the bytes that the piece overwrites.
    CopyBehindSend(u32),
    /// Leaves the message where it arrived, until the step is finished.
    LeaveInLink,
    /// Leaves the message in the link, unless this rank still has something to send to the peer. That send may need the
    /// message's slot, so the message is then copied. If the message is left, the mode becomes `LeaveInLink`.
    LeaveInLinkOrCopy,
}

/// A send or a receive, for the code that treats both alike.
#[derive(Clone, Copy)]
struct ListedTransfer {
    peer: usize,
    is_done: bool,
}

/// One call's use of an endpoint. It borrows every span that it is given, so however the call ends, none outlasts it.
pub struct Exchange<'a> {
    pub world: World,
    /// The sizes of messages and of scratch memory, which all ranks work out alike.
    pub plan: &'a Plan,
    pub schedules: &'a Schedules,
    pub control: &'a Control,
    /// Which buffers the ranks of this host can reach in each other's memory.
    pub sharing: &'a Sharing,
    pub scratch: &'a Workspace,
    /// No step uses a pipe. The pipes count the sends and receives on NCCL, which notes report and check.
    pipes: &'a Pipes,
    /// The call's place among the communicator's collectives, by which failures and notes refer to it.
    number: u64,
    /// Whether a wait hands control back to the caller, because that thread drives other ranks too.
    is_cooperative: bool,
    peers: &'a mut Peers,
    /// In both lists, the transfers with one peer are next to each other, in the order in which they use the link.
    sends: Vec<ListedSend<'a>>,
    receives: Vec<ListedReceive<'a>>,
}

impl<'a> Exchange<'a> {
    #[inline]
    pub fn new(endpoint: &'a mut Endpoint) -> Self {
        let Endpoint { plan, schedules, control, number, is_cooperative, sharing, pipes, workspace, peers } = endpoint;
        // The lists reuse the last call's memory, so that a call does not allocate. `drop` hands that memory back.
        let sends = peers.spare_sends.take();
        let receives = peers.spare_receives.take();
        Self {
            world: control.world,
            plan,
            schedules,
            control,
            sharing,
            scratch: workspace,
            pipes,
            number: *number,
            is_cooperative: *is_cooperative,
            peers,
            sends,
            receives,
        }
    }

    /// Whether any transfer is listed.
    pub fn is_busy(&self) -> bool {
        !self.sends.is_empty() || !self.receives.is_empty()
    }

    /// Runs the listed sends and receives until all are done but those that have slack.
    #[inline]
    pub async fn complete(&mut self) -> Result<()> {
        #[cfg(test)]
        {
            self.peers.traffic.rounds += 1;
        }
        wait::complete(self).await?;
        // The time that the step has waited is put down to the rank that held it up.
        self.peers.notes.end_step(self.number);
        Ok(())
    }

    /// The message from `peer` that was [received in the link](Self::receive_in_link). It can be read once the step is
    /// [complete](Self::complete), and until it is [finished](Self::finish).
    #[inline]
    pub fn message_from(&self, peer: usize) -> Span<'_> {
        *self.peers.links[peer].peeked()
    }

    /// Like [`message_from`](Self::message_from), but `None` if this step has left no message from `peer` in the link.
    pub fn message_left_in_link(&self, peer: usize) -> Option<Span<'_>> {
        let is_in_link = self.receives.iter().any(|each| each.peer == peer && each.mode == ReceiveMode::LeaveInLink);
        if is_in_link { Some(self.message_from(peer)) } else { None }
    }

    /// Ends a step. It releases the messages that were left in links, wakes the peers that sleep, and keeps listed only
    /// the transfers that go on into the next step.
    #[inline]
    pub fn finish(&mut self) {
        for receive in self.receives.iter().filter(|receive| receive.mode == ReceiveMode::LeaveInLink) {
            debug_assert!(receive.is_done, "a step was finished before it was complete");
            self.peers.links[receive.peer].release();
            self.peers.owes_wakes = true;
        }
        self.wake_peers();
        self.sends.retain_mut(|send| {
            send.slack = send.slack.saturating_sub(1);
            !send.is_done
        });
        self.receives.retain_mut(|receive| {
            receive.slack = receive.slack.saturating_sub(1);
            !receive.is_done
        });
    }

    /// Completes and finishes a step that leaves no message in a link for the caller to read.
    #[inline]
    pub async fn step(&mut self) -> Result<()> {
        self.complete().await?;
        self.finish();
        Ok(())
    }

    /// Counts work that used no link as progress, so that waiting peers do not take this rank for stalled. Such work
    /// never waits, so this also checks for a failure that must end the call.
    #[inline]
    pub fn note_progress(&self) -> Result<()> {
        self.control.step();
        self.control.check(self.number)
    }

    /// Fails if the collective `call` is on NCCL and has overtaken a peer's send there: the peer made the send before
    /// the collective, and this rank has not made the matching receive. Some collectives reach NCCL as sends and
    /// receives, so NCCL might give the send's data to the collective. A note from the peer reveals the send.
    #[inline]
    pub fn check_nccl_order(&self, call: Call) -> Result<()> {
        match self.peers.notes.overtaken_send() {
            Some(send) => Err(Error::mismatch((self.world.rank, call), (send.peer, send.call))),
            None => Ok(()),
        }
    }

    /// Wakes the listed peers that sleep, if this rank has sent or released a message since it last did so. Waking
    /// needs a fence, which waits for this rank's stores to reach the peers, so it is put off until this rank has
    /// nothing better to do.
    #[inline]
    pub fn wake_peers(&mut self) {
        let owes_wakes = std::mem::take(&mut self.peers.owes_wakes);
        if owes_wakes {
            transport::sleep_fence();
            self.listed().for_each(|transfer| self.peers.links[transfer.peer].wake_peer());
        }
    }

    /// Wakes the peers ahead of a fold of `folded_bytes`, if the fold is too long for a sleeping peer to wait for.
    #[inline]
    pub fn wake_peers_before(&mut self, folded_bytes: usize) {
        if folded_bytes > SHORT_FOLD {
            self.wake_peers();
        }
    }

    /// Each transfer of this step, the receives first.
    #[inline]
    fn listed(&self) -> impl Iterator<Item = ListedTransfer> {
        let receives = self.receives.iter().map(|each| ListedTransfer { peer: each.peer, is_done: each.is_done });
        let sends = self.sends.iter().map(|each| ListedTransfer { peer: each.peer, is_done: each.is_done });
        receives.chain(sends)
    }
}

impl Drop for Exchange<'_> {
    #[inline]
    fn drop(&mut self) {
        self.peers.spare_sends.keep(&mut self.sends);
        self.peers.spare_receives.keep(&mut self.receives);
    }
}
