//! One rank's links and working memory, and the one step from which every algorithm is built:
//! list some sends and receives, then [`exchange`](Endpoint::exchange) until all of them are done.

mod early;
mod memory;
mod trade;
mod wait;

use std::sync::Arc;

use early::EarlySends;
use memory::Memory;
pub use memory::await_stream;
pub use trade::Cuts;
use wait::Stall;
pub use wait::{block_on, drive_together};

use super::control::{Control, UNNUMBERED};
use super::plan::Plan;
use super::transport::{self, Fault, Link, Message, Progress};
use crate::memory::{Span, Stream};
use crate::operation::{Call, Operation};
use crate::operation::{Task, World};
use crate::os::Poller;
use crate::{Error, ErrorKind, Result};

/// Data on its way to a peer. Even an empty span takes one message.
struct Outgoing {
    peer: usize,
    call: Call,
    rest: Span,
    piece: usize,
    stream: Stream,
    /// The host copy of the piece that is being sent from a device span.
    loaded: Option<Span>,
    done: bool,
}

/// Data on its way from a peer.
struct Incoming {
    peer: usize,
    call: Call,
    /// Where the rest goes; or, for a loan, its length and then the loan itself.
    rest: Span,
    piece: usize,
    stream: Stream,
    landing: Landing,
    done: bool,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Landing {
    /// Copy into the destination.
    Copy,
    /// The same, but the destination is also the source of the send at this index, which must stay ahead.
    Behind(usize),
    /// Leave the data where it arrived, until the step is finished.
    Loan,
}

/// What a rank has sent, for the tests that bound it.
#[cfg(test)]
#[derive(Clone, Copy, Debug, Default)]
pub struct Traffic {
    pub rounds: usize,
    pub messages: usize,
    pub bytes: usize,
}

pub struct Endpoint {
    pub world: World,
    pub plan: Plan,
    pub control: Arc<Control>,
    pub memory: Memory,
    /// The number of the call that is running.
    pub number: u64,
    /// Whether a wait hands control back to the caller, who has other ranks to drive.
    pub is_cooperative: bool,
    has_sockets: bool,
    links: Vec<Link>,
    outgoing: Vec<Outgoing>,
    incoming: Vec<Incoming>,
    early: EarlySends,
    /// Whether a peer may be asleep that has not been told of what we did.
    owes_wakes: bool,
    /// Whether a wait starts by spinning. That is futile if the peer needs this processor.
    spins: bool,
    poller: Poller,
    #[cfg(test)]
    pub traffic: Traffic,
}

impl Endpoint {
    pub fn new(control: Arc<Control>, plan: Plan, links: Vec<Link>) -> Self {
        let world = control.world;
        Self {
            world,
            plan,
            memory: Memory::new(control.clone(), plan.piece()),
            control,
            number: 0,
            is_cooperative: false,
            has_sockets: links.iter().any(|link| matches!(link, Link::Tcp(_))),
            links,
            outgoing: Vec::with_capacity(world.ranks),
            incoming: Vec::with_capacity(world.ranks),
            early: EarlySends::default(),
            owes_wakes: false,
            spins: !plan.is_crowded,
            poller: Poller::with_capacity(2 * world.ranks),
            #[cfg(test)]
            traffic: Traffic::default(),
        }
    }

    /// Lists `data` to be sent. Sends to one peer must be listed next to each other, and go in order.
    #[inline]
    pub fn send(&mut self, peer: usize, call: Call, data: Span) {
        self.push_send(peer, call, data, self.plan.piece_of(call, data.len()));
    }

    /// Lists a send of at most one piece, as a single message that the peer can [`borrow`](Self::borrow).
    #[inline]
    pub fn lend(&mut self, peer: usize, call: Call, data: Span) {
        self.push_send(peer, call, data, self.plan.piece());
    }

    #[inline]
    fn push_send(&mut self, peer: usize, call: Call, data: Span, piece: usize) {
        #[cfg(test)]
        {
            self.traffic.messages += data.len().div_ceil(piece).max(1);
            self.traffic.bytes += data.len();
        }
        self.outgoing.push(Outgoing {
            peer,
            call,
            rest: data,
            piece,
            stream: self.memory.stream,
            loaded: None,
            done: false,
        });
    }

    /// Lists a receive of what the peer [sends](Self::send). If the last send listed is from the very
    /// same span, each part is sent before it is overwritten.
    #[inline]
    pub fn receive(&mut self, peer: usize, call: Call, into: Span) {
        let landing = match self.outgoing.last() {
            Some(last) if last.rest == into && !into.is_empty() => Landing::Behind(self.outgoing.len() - 1),
            _ => Landing::Copy,
        };
        let piece = self.plan.piece_of(call, into.len());
        self.incoming.push(Incoming {
            peer,
            call,
            rest: into,
            piece,
            stream: self.memory.stream,
            landing,
            done: false,
        });
    }

    /// Lists a receive of what the peer [lends](Self::lend), which is as long as `like`.
    #[inline]
    pub fn borrow(&mut self, peer: usize, call: Call, like: Span) {
        self.incoming.push(Incoming {
            peer,
            call,
            rest: like,
            piece: usize::MAX,
            stream: self.memory.stream,
            landing: Landing::Loan,
            done: false,
        });
    }

    /// Runs the listed sends and receives to their end. Receives advance while sends are blocked and the
    /// other way round, so two ranks never wait on each other's buffers.
    #[inline]
    pub async fn exchange(&mut self) -> Result<()> {
        #[cfg(test)]
        {
            self.traffic.rounds += 1;
        }
        let mut stall = Stall::default();
        loop {
            self.control.check(self.number)?;
            match self.attempt()? {
                Progress::Done => break self.end_stall(&mut stall),
                Progress::Moved => self.end_stall(&mut stall),
                Progress::Stuck if self.is_cooperative => self.give_way(&mut stall).await?,
                Progress::Stuck => self.idle(&mut stall)?,
            }
        }
        Ok(())
    }

    /// The loan that was listed at `index` among the receives.
    #[inline]
    pub fn loan(&self, index: usize) -> Span {
        self.incoming[index].rest
    }

    /// Ends a step: returns the loans, wakes whom it must, and empties the lists.
    #[inline]
    pub fn finish(&mut self) {
        for incoming in self.incoming.iter().filter(|incoming| incoming.landing == Landing::Loan) {
            self.links[incoming.peer].release();
            self.owes_wakes = true;
        }
        self.wake_peers();
        self.clear_lists();
    }

    #[inline]
    fn clear_lists(&mut self) {
        self.outgoing.clear();
        self.incoming.clear();
    }

    /// A whole step that borrows nothing.
    #[inline]
    pub async fn step(&mut self) -> Result<()> {
        self.exchange().await?;
        self.finish();
        Ok(())
    }

    /// Fails if the collective `call` is on NCCL and has overtaken a send there, whose data NCCL might give to it.
    #[inline]
    pub fn check_nccl_order(&self, call: Call) -> Result<()> {
        let overtaken = call.is_on_nccl().then(|| self.early.calls().find(|(_, send)| send.is_on_nccl())).flatten();
        overtaken.map_or(Ok(()), |send| Err(Error::mismatch((self.world.rank, call), send)))
    }

    /// Fails the communicator in the middle of `task`, and forgets that task's buffers.
    #[cold]
    pub fn fail(&mut self, error: Error, task: &Task<'_>) -> Error {
        self.clear_lists();
        self.control.fail_in(error, Some(task))
    }

    /// Wakes the listed peers that sleep. The fence waits for our stores to reach them, so this is put
    /// off until we have nothing better to do.
    #[inline]
    pub fn wake_peers(&mut self) {
        if std::mem::take(&mut self.owes_wakes) {
            transport::sleep_fence();
            for (peer, _) in self.listed() {
                if let Link::Shm(link) = &self.links[peer] {
                    link.wake_peer();
                }
            }
        }
    }

    /// The peer of each transfer in this step, and whether it is done.
    #[inline]
    fn listed(&self) -> impl Iterator<Item = (usize, bool)> {
        let receives = self.incoming.iter().map(|each| (each.peer, each.done));
        receives.chain(self.outgoing.iter().map(|each| (each.peer, each.done)))
    }

    /// Moves each transfer on by at most one message.
    #[inline]
    fn attempt(&mut self) -> Result<Progress> {
        let (mut moved, mut done) = (false, true);
        let mut busy = usize::MAX;
        for index in 0..self.outgoing.len() {
            let Outgoing { peer, done: was_done, .. } = self.outgoing[index];
            if !was_done && peer != busy {
                moved |= self.advance_send(index)?;
            }
            if !self.outgoing[index].done {
                (done, busy) = (false, peer);
            }
        }
        busy = usize::MAX;
        for index in 0..self.incoming.len() {
            let Incoming { peer, done: was_done, .. } = self.incoming[index];
            if !was_done && peer != busy {
                moved |= self.advance_receive(index)?;
            }
            if !self.incoming[index].done {
                (done, busy) = (false, peer);
            }
        }
        self.owes_wakes |= moved;
        Ok(match (done, moved) {
            (true, _) => Progress::Done,
            (false, true) => Progress::Moved,
            (false, false) => Progress::Stuck,
        })
    }

    #[inline]
    fn advance_send(&mut self, index: usize) -> Result<bool> {
        let send = &mut self.outgoing[index];
        let (piece, rest) = (send.rest.part(0, send.piece), send.rest.part(send.piece, usize::MAX));
        let data = match send.loaded {
            _ if !piece.on_device() => piece,
            Some(loaded) => loaded,
            None => {
                self.memory.stream = send.stream;
                *send.loaded.insert(self.memory.load(send.peer, piece, rest.part(0, send.piece))?)
            }
        };
        let progress = self.links[send.peer].send(&send.call, data);
        if progress == Progress::Done {
            (send.rest, send.loaded, send.done) = (rest, None, rest.is_empty());
        }
        Ok(progress != Progress::Stuck)
    }

    #[inline]
    fn advance_receive(&mut self, index: usize) -> Result<bool> {
        let Incoming { peer, call, rest, piece, landing, .. } = self.incoming[index];
        let piece = rest.part(0, piece);
        let room = if landing == Landing::Loan { piece } else { self.memory.room(peer, piece)? };
        let early = if self.number == UNNUMBERED { self.early.front(peer) } else { None };
        let link = &mut self.links[peer];
        let arrived = link.arrived();
        let message = match early {
            Some(message) => message,
            None => match link.peek(&call, piece.len(), (landing == Landing::Copy).then_some(room)) {
                Ok(Some(message)) => message,
                Ok(None) => return Ok(link.arrived() != arrived),
                Err(fault) => return Err(broke_protocol(peer, &fault)),
            },
        };
        if message.call != call || message.data.len() != piece.len() {
            return self.set_aside(peer, call, message).map(|()| true);
        }
        let receive = &mut self.incoming[index];
        match landing {
            Landing::Loan => (receive.rest, receive.done) = (message.data, true),
            Landing::Behind(send) if self.outgoing[send].rest.len() >= rest.len() => return Ok(false),
            Landing::Behind(_) | Landing::Copy => {
                room.copy_from(message.data);
                if early.is_some() {
                    self.early.pop(peer)
                } else {
                    link.release()
                }
                self.memory.stream = receive.stream;
                self.memory.store(peer, piece)?;
                receive.rest = rest.part(piece.len(), usize::MAX);
                receive.done = receive.rest.is_empty();
            }
        }
        Ok(true)
    }

    /// Deals with a message that is not the one expected: a send that a later receive will take, or a mismatch.
    #[cold]
    fn set_aside(&mut self, peer: usize, expected: Call, message: Message) -> Result<()> {
        if self.number != UNNUMBERED && message.call.is(Operation::Send) && self.early.keep(peer, message) {
            self.links[peer].release();
            return Ok(());
        }
        let ours = match expected.operation() {
            Some(Operation::Send) => expected.renamed(Operation::Recv),
            Some(Operation::AllToAllV) => expected.mirrored(),
            _ => expected,
        };
        Err(Error::mismatch((self.world.rank, ours), (peer, message.call)))
    }
}

#[cold]
fn broke_protocol(peer: usize, Fault::Oversized(len): &Fault) -> Error {
    Error::of_rank(ErrorKind::Protocol, peer, format_args!("sent a message of {len} bytes, which is over the limit"))
}
