//! A link over TCP. Data goes from and to the caller's buffers with no copy in between where it can.

use std::io::{self, ErrorKind};

use bytemuck::{Pod, Zeroable};

use super::message::{Fault, Message, Progress};
use crate::memory::Scratch;
use crate::memory::{Span, SpanMut};
use crate::operation::{Call, LabelHash};
use crate::os::{Interest, Socket};

/// Comes before each message's data, in the byte order that the handshake found both ranks to have.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Header {
    call: Call,
    len: u64,
}

const HEADER: usize = size_of::<Header>();

pub struct TcpLink {
    socket: Socket,
    /// The longest message.
    pub(super) piece: usize,
    /// How much of the outgoing message has been written.
    written: usize,
    header: Header,
    /// How much of the incoming message has been read.
    read: usize,
    /// Whether the incoming message is not the one that was expected: a note, or a mismatch.
    unexpected: bool,
    /// How many bytes were read past an unexpected header. They lie at the start of the expected message's place, and
    /// come before the socket's.
    ahead: usize,
    /// For a note's data.
    aside: Scratch,
    /// For a message that is lent.
    buffer: Scratch,
    /// Why the connection ended. The control channel knows better, so this is no error yet.
    ended: Option<io::Error>,
}

impl TcpLink {
    /// Only messages of up to `lent_piece` bytes are left in the link, which keeps the sum over all peers bounded.
    pub fn new(socket: Socket, piece: usize, lent_piece: usize) -> Self {
        Self {
            socket,
            piece,
            written: 0,
            header: Header::zeroed(),
            read: 0,
            unexpected: false,
            ahead: 0,
            aside: Scratch::new(LabelHash::MAX_TEXT),
            buffer: Scratch::new(lent_piece),
            ended: None,
        }
    }

    /// Until this is done, it must be called again with the same message.
    pub fn send(&mut self, call: &Call, data: Span) -> Progress {
        let header = Header { call: *call, len: data.len() as u64 };
        let head = &bytemuck::bytes_of(&header)[self.written.min(HEADER)..];
        let tail = data.part(self.written.saturating_sub(HEADER), usize::MAX);
        let socket = &self.socket;
        let departed = socket.records.departed();
        let outcome = tail.read(move |tail| socket.write(head, tail));
        let Some(written) = moved(outcome, &mut self.ended) else {
            return if socket.records.departed() == departed { Progress::Stuck } else { Progress::Moved };
        };
        self.written = (self.written + written) % (HEADER + data.len());
        if self.written == 0 { Progress::Done } else { Progress::Moved }
    }

    /// Reads on toward a message that should be `call` with `len` bytes, into `landing` if there is one. Until that
    /// message is released, it must be called again with the same arguments. Of another message, only a note's data is
    /// read.
    pub fn peek<'a>(
        &'a mut self,
        call: &Call,
        len: usize,
        landing: Option<SpanMut<'a>>,
    ) -> Result<Option<Message<'a>>, Fault> {
        let place = landing.unwrap_or_else(|| self.buffer.take(len));
        loop {
            let data = match self.unexpected {
                true if self.header.call.note().is_none() => SpanMut::EMPTY,
                true => self.aside.take(self.header.len as usize),
                false => place,
            };
            if self.read == HEADER + data.len() {
                return Ok(Some(Message { call: self.header.call, data: *data }));
            }
            let had_header = self.read >= HEADER;
            let head = &mut bytemuck::bytes_of_mut(&mut self.header)[self.read.min(HEADER)..];
            let tail = data.part(self.read.saturating_sub(HEADER), usize::MAX);
            if self.ahead > 0 {
                self.read += take_ahead(place, &mut self.ahead, if had_header { tail } else { SpanMut::of(head) });
            } else {
                let socket = &self.socket;
                let Some(read) = moved(tail.write(move |tail| socket.read(head, tail)), &mut self.ended) else {
                    return Ok(None);
                };
                self.read += read;
            }
            if had_header || self.read < HEADER {
                continue;
            }
            // The bytes that follow the header are at the start of `place`, however they came there.
            let following = self.read - HEADER + std::mem::take(&mut self.ahead);
            self.unexpected = self.header.call != *call || self.header.len != len as u64;
            if !self.unexpected {
                self.read = HEADER + following;
            } else if self.header.call.note().is_some() && self.header.len > LabelHash::MAX_TEXT as u64 {
                return Err(Fault::Oversized(self.header.len as usize));
            } else {
                self.read = HEADER;
                self.ahead = following;
            }
        }
    }

    pub fn peeked(&self) -> SpanMut<'_> {
        let holder = if self.unexpected { &self.aside } else { &self.buffer };
        holder.take(self.read.saturating_sub(HEADER))
    }

    pub fn release(&mut self) {
        (self.read, self.unexpected) = (0, false);
    }

    pub fn arrived(&self) -> usize {
        self.read + self.socket.records.arrived()
    }

    pub fn ended(&self) -> Option<&io::Error> {
        self.ended.as_ref()
    }

    /// What to sleep on. A connection that has ended is always ready, so it offers nothing.
    pub fn interest(&self, writing: bool) -> Option<Interest> {
        self.ended.is_none().then(|| self.socket.interest(writing))
    }
}

/// Moves some of the `ahead` bytes at the start of `place` to `into`, and the rest up to the start. Returns how many.
#[cold]
fn take_ahead(place: SpanMut, ahead: &mut usize, into: SpanMut) -> usize {
    let taken = into.len().min(*ahead);
    into.part(0, taken).copy_from(*place.part(0, taken));
    place.part(0, *ahead).write(|bytes| bytes.copy_within(taken.., 0));
    *ahead -= taken;
    taken
}

/// How many bytes an attempt moved, if any. An error that will not pass is kept in `ended`.
pub(super) fn moved(outcome: io::Result<usize>, ended: &mut Option<io::Error>) -> Option<usize> {
    match outcome {
        Ok(bytes) => return Some(bytes),
        Err(error) if matches!(error.kind(), ErrorKind::WouldBlock | ErrorKind::Interrupted) => {}
        Err(error) => drop(ended.get_or_insert(error)),
    }
    None
}
