//! The one interface to a peer. Nothing outside this folder asks what kind of link it has.

use std::sync::Arc;

use super::message::{Fault, LinkDirection, Message, Progress};
use super::pending::{PendingLink, Requests};
use super::pipe::Pipe;
use super::shm::{Layout, ShmEnds, ShmLink};
use super::tcp::TcpLink;
use super::wakeup::Wakeup;
use crate::Transport;
use crate::memory::{Span, SpanMut};
use crate::operation::Call;
use crate::os::{Doorbell, Interest, Mapping, Socket};

/// Where a rank's links and pipes are asked for and handed over.
pub type LinkRequests = Requests<Link>;

/// An ordered, non-blocking message link. It keeps no span that it is given.
pub enum Link {
    /// Stands for the rank itself in its list of links.
    None,
    Shm(ShmLink),
    Tcp(TcpLink),
    /// A link that is asked for when it is first used, and then becomes one of the other kinds.
    Pending(PendingLink<Link>),
}

/// What one connection gives a rank: the link for collectives, the pipe for sends and receives, or both.
pub struct MadeLinks {
    link: Option<Link>,
    pipe: Option<Pipe>,
}

impl MadeLinks {
    /// A link whose longest message is `piece`. No message of more than `longest_in_link` bytes is ever left in it.
    pub fn link_over_tcp(socket: Socket, piece: usize, longest_in_link: usize) -> Self {
        Self { link: Some(Link::Tcp(TcpLink::new(socket, piece, longest_in_link))), pipe: None }
    }

    pub fn pipe_over_tcp(socket: Socket) -> Self {
        Self { link: None, pipe: Some(Pipe::over_tcp(socket)) }
    }

    /// This process's ends in a fresh mapping of `layout.bytes()`. The peer takes the other `side`.
    pub fn in_mapping(mapping: Mapping, side: usize, layout: Layout, peer: Doorbell) -> Self {
        Self::in_memory(ShmLink::mapped(mapping, side, layout, Wakeup::polled(peer)))
    }

    /// The ends of two threads.
    pub fn between_threads(layout: Layout, wakeups: [Arc<Wakeup>; 2]) -> [Self; 2] {
        ShmLink::pair(layout, wakeups).map(Self::in_memory)
    }

    fn in_memory(ShmEnds { link, pipe }: ShmEnds) -> Self {
        Self { link: Some(Link::Shm(link)), pipe: Some(pipe) }
    }

    /// Hands the link and the pipe to the calls that have asked for them, or will.
    pub fn deliver(self, requests: &LinkRequests, peer: usize) {
        if let Some(pipe) = self.pipe {
            requests.deliver_pipe(peer, pipe);
        }
        if let Some(link) = self.link {
            let transport = link.transport();
            requests.deliver(peer, link, transport);
        }
    }
}

/// Making links.
impl Link {
    /// The link to `peer` if that is made, and otherwise one that asks for it when it is first used. Its longest
    /// message will be `piece`.
    pub fn on_demand(requests: &Arc<LinkRequests>, peer: usize, piece: usize) -> Self {
        requests.take(peer).unwrap_or_else(|| Self::Pending(PendingLink::new(requests.clone(), peer, piece)))
    }

    /// Turns a pending link into the real one, if that is ready.
    #[cold]
    fn replace_if_made(&mut self) {
        if let Self::Pending(pending) = self
            && let Some(link) = pending.poll()
        {
            *self = link;
        }
    }
}

/// Sending and receiving.
impl Link {
    pub fn transport(&self) -> Option<Transport> {
        match self {
            Self::None => None,
            Self::Shm(_) => Some(Transport::Shm),
            Self::Tcp(_) => Some(Transport::Tcp),
            Self::Pending(link) => link.transport(),
        }
    }

    /// The longest message. Both ends agree on it.
    #[inline]
    pub fn piece(&self) -> usize {
        match self {
            Self::None => usize::MAX,
            Self::Shm(link) => link.piece,
            Self::Tcp(link) => link.piece,
            Self::Pending(link) => link.piece,
        }
    }

    /// Tries to send one message from a host span. Until the result is `Done`, the next call must offer the same
    /// message.
    #[inline(always)]
    pub fn send(&mut self, call: &Call, data: Span) -> Progress {
        if let Self::Pending(_) = self {
            self.replace_if_made();
        }
        match self {
            Self::None | Self::Pending(_) => Progress::Stuck,
            Self::Shm(link) => link.send(call, data),
            Self::Tcp(link) => link.send(call, data),
        }
    }

    /// The next message, if all of it is here. `call` and `len` are what the caller expects, and `destination` is where
    /// it wants the data: a link may put the data straight there, but need not.
    #[inline(always)]
    pub fn peek<'a>(
        &'a mut self,
        call: &Call,
        len: usize,
        destination: Option<SpanMut<'a>>,
    ) -> Result<Option<Message<'a>>, Fault> {
        if let Self::Pending(_) = self {
            self.replace_if_made();
        }
        match self {
            Self::None | Self::Pending(_) => Ok(None),
            Self::Shm(link) => link.peek(),
            Self::Tcp(link) => link.peek(call, len, destination),
        }
    }

    /// The data of the message that [`peek`](Self::peek) found, unless that went to its destination.
    #[inline(always)]
    pub fn peeked(&self) -> SpanMut<'_> {
        match self {
            Self::None | Self::Pending(_) => SpanMut::EMPTY,
            Self::Shm(link) => link.peeked(),
            Self::Tcp(link) => link.peeked(),
        }
    }

    /// Finishes with the message that [`peek`](Self::peek) found.
    #[inline(always)]
    pub fn release(&mut self) {
        match self {
            Self::None | Self::Pending(_) => {}
            Self::Shm(link) => link.release(),
            Self::Tcp(link) => link.release(),
        }
    }

    /// How many bytes of an unfinished message are here, so that a slow one still counts as progress.
    #[inline]
    pub fn arrived(&self) -> usize {
        self.tcp().map_or(0, TcpLink::arrived)
    }
}

/// Shortcuts for links whose memory changes hands. Other links decline them.
impl Link {
    /// Whether messages arrive in slots that this rank can refill and send back.
    #[inline]
    pub fn exchanges_slots(&self) -> bool {
        self.shm().is_some()
    }

    /// The shared-memory link inside, if this link [exchanges slots](Self::exchanges_slots).
    #[inline(always)]
    pub fn slots(&mut self) -> Option<&mut ShmLink> {
        if let Self::Shm(link) = self { Some(link) } else { None }
    }
}

/// Waiting. A sleeper either asks its peer to wake it, or watches a socket.
impl Link {
    /// Whether each attempt takes a system call.
    pub fn uses_socket(&self) -> bool {
        self.transport() == Some(Transport::Tcp)
    }

    /// Asks the peer to wake this rank, or withdraws the request.
    pub fn set_sleeping(&self, sleeping: bool) {
        if let Some(link) = self.shm() {
            link.set_sleeping(sleeping);
        }
    }

    /// Wakes the peer if it has asked. Call it after [`sleep_fence`](super::sleep_fence).
    #[inline]
    pub fn wake_peer(&self) {
        if let Some(link) = self.shm() {
            link.wake_peer();
        }
    }

    /// Tells the peer that this rank is on `processor`, and says whether the peer last told of the same one.
    pub fn shares_processor(&self, processor: usize) -> bool {
        self.shm().is_some_and(|link| link.shares_processor(processor))
    }

    /// The socket to sleep on while a transfer in `direction` is stuck, if there is one.
    pub fn interest(&self, direction: LinkDirection) -> Option<Interest> {
        self.tcp()?.interest(direction)
    }

    /// Why the connection ended, if it has.
    pub fn ended(&self) -> Option<&std::io::Error> {
        self.tcp()?.ended()
    }

    /// Whether something that a departed peer sent may still be on its way.
    pub fn may_deliver_late(&self) -> bool {
        match self {
            Self::None | Self::Shm(_) => false,
            Self::Tcp(link) => link.ended().is_none(),
            Self::Pending(link) => link.is_coming(),
        }
    }
}

impl Link {
    #[inline(always)]
    fn shm(&self) -> Option<&ShmLink> {
        if let Self::Shm(link) = self { Some(link) } else { None }
    }

    #[inline(always)]
    fn tcp(&self) -> Option<&TcpLink> {
        if let Self::Tcp(link) = self { Some(link) } else { None }
    }
}
