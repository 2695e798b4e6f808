//! Ordered, non-blocking message links between pairs of ranks.

mod bell;
mod cold;
mod ring;
mod shm;
mod tcp;

pub use bell::Bell;
pub use ring::sleep_fence;
pub use shm::{Layout, ShmLink};
pub use tcp::TcpLink;

use crate::Transport;
use crate::memory::Span;
use crate::operation::Call;

/// A message that has arrived. The link lends its data until it is released.
#[derive(Clone, Copy)]
pub struct Message {
    pub call: Call,
    pub data: Span,
}

/// What an attempt achieved.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Progress {
    Stuck,
    Moved,
    Done,
}

/// A peer broke the protocol.
#[derive(Debug)]
pub enum Fault {
    Oversized(usize),
}

pub enum Link {
    /// A rank's place in its own list of links.
    None,
    Shm(ShmLink),
    Tcp(TcpLink),
}

impl Link {
    pub fn transport(&self) -> Option<Transport> {
        match self {
            Self::None => None,
            Self::Shm(_) => Some(Transport::Shm),
            Self::Tcp(_) => Some(Transport::Tcp),
        }
    }

    /// Tries to send one message from a host span. Until that is done, the next call must be the same.
    #[inline]
    pub fn send(&mut self, call: &Call, data: Span) -> Progress {
        match self {
            Self::Shm(link) => match link.send(call, data) {
                true => Progress::Done,
                false => Progress::Stuck,
            },
            Self::Tcp(link) => link.send(call, data),
            Self::None => Progress::Stuck,
        }
    }

    /// The next message, if all of it is here. `call` and `len` are what the caller expects, and `landing`
    /// is where it wants the data: a link may put it straight there, but need not.
    #[inline]
    pub fn peek(&mut self, call: &Call, len: usize, landing: Option<Span>) -> Result<Option<Message>, Fault> {
        match self {
            Self::Shm(link) => link.peek(),
            Self::Tcp(link) => link.peek(call, len, landing),
            Self::None => Ok(None),
        }
    }

    /// How many bytes of an unfinished message are here.
    #[inline]
    pub fn arrived(&self) -> usize {
        if let Self::Tcp(link) = self { link.arrived() } else { 0 }
    }

    /// Finishes with the message that [`peek`](Self::peek) returned.
    #[inline]
    pub fn release(&mut self) {
        match self {
            Self::Shm(link) => link.release(),
            Self::Tcp(link) => link.release(),
            Self::None => {}
        }
    }
}
