//! A link over TCP. Data goes from and to the caller's buffers with no copy in between where it can.

use std::io::{self, ErrorKind};

use bytemuck::{Pod, Zeroable};

use super::message::{Fault, LinkDirection, Message, Progress};
use crate::memory::{Scratch, Span, SpanMut};
use crate::operation::{Call, LabelHash};
use crate::os::{Interest, Socket};

/// Comes before each message's data, in the byte order that the handshake found both ranks to have.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct TcpHeader {
    call: Call,
    len: u64,
}

const HEADER_LEN: usize = size_of::<TcpHeader>();

/// One rank's end of a link over TCP.
pub struct TcpLink {
    socket: Socket,
    /// The longest message.
    pub(super) piece: usize,
    /// How many bytes of the outgoing message have been written, its header included.
    written: usize,
    incoming: IncomingMessage,
    /// Holds a note's data.
    note_buffer: Scratch,
    /// Holds the data of a message that is left in the link.
    buffer: Scratch,
    /// Why the connection ended. The control channel knows better, so this is no error yet.
    ended: Option<io::Error>,
}

/// The message that is being read.
///
/// To save a system call, one read takes both a header and, into the expected message's destination, what follows it.
/// If the header turns out to be another message's, those bytes are *misplaced*, and are moved out again.
struct IncomingMessage {
    header: TcpHeader,
    /// How many bytes of the message have been read, its header included.
    read: usize,
    /// Whether the message is not the one that was expected, but a note or a mismatch.
    is_unexpected: bool,
    /// How many misplaced bytes lie at the start of the destination. They come before the socket's bytes.
    misplaced: usize,
}

impl TcpLink {
    /// Only messages of up to `longest_in_link` bytes are left in the link, which bounds the buffers of all links.
    pub fn new(socket: Socket, piece: usize, longest_in_link: usize) -> Self {
        Self {
            socket,
            piece,
            written: 0,
            incoming: IncomingMessage { header: TcpHeader::zeroed(), read: 0, is_unexpected: false, misplaced: 0 },
            note_buffer: Scratch::new(LabelHash::MAX_TEXT),
            buffer: Scratch::new(longest_in_link),
            ended: None,
        }
    }

    /// Writes more of one message. Until the result is `Done`, the next call must offer the same message.
    pub fn send(&mut self, call: &Call, data: Span) -> Progress {
        let message_len = HEADER_LEN + data.len();
        let header = TcpHeader { call: *call, len: data.len() as u64 };
        let header_rest = &bytemuck::bytes_of(&header)[self.written.min(HEADER_LEN)..];
        let data_rest = data.part(self.written.saturating_sub(HEADER_LEN), usize::MAX);
        let socket = &self.socket;
        let departed_before = socket.records.departed();
        let outcome = data_rest.read(move |data_rest| socket.write(header_rest, data_rest));
        let Some(written) = bytes_moved(outcome, &mut self.ended) else {
            // Part of a record may have left, although none of it counts as written yet.
            return Progress::moved_if(socket.records.departed() != departed_before);
        };
        self.written = (self.written + written) % message_len;
        if self.written == 0 { Progress::Done } else { Progress::Moved }
    }

    /// Reads more of a message that should be `call` with `len` bytes, and returns the message once it is whole. The
    /// data goes to `destination` if there is one, and otherwise stays in the link.
    ///
    /// Until the expected message is released, every call must have the same arguments. An unexpected message is
    /// returned too, with its data if it is a note, and otherwise with none.
    pub fn peek<'a>(
        &'a mut self,
        call: &Call,
        len: usize,
        destination: Option<SpanMut<'a>>,
    ) -> Result<Option<Message<'a>>, Fault> {
        let destination = destination.unwrap_or_else(|| self.buffer.take(len));
        debug_assert_eq!(destination.len(), len);
        let incoming = &mut self.incoming;
        loop {
            let data = if !incoming.is_unexpected {
                destination
            } else if incoming.header.call.note().is_some() {
                self.note_buffer.take(incoming.header.len as usize)
            } else {
                SpanMut::EMPTY
            };
            if incoming.read == HEADER_LEN + data.len() {
                return Ok(Some(Message { call: incoming.header.call, data: *data }));
            }

            let had_header = incoming.read >= HEADER_LEN;
            let header_rest = &mut bytemuck::bytes_of_mut(&mut incoming.header)[incoming.read.min(HEADER_LEN)..];
            let data_rest = data.part(incoming.read.saturating_sub(HEADER_LEN), usize::MAX);
            if incoming.misplaced > 0 {
                let into = if had_header { data_rest } else { SpanMut::of(header_rest) };
                let taken = take_front(destination.part(0, incoming.misplaced), into);
                incoming.misplaced -= taken;
                incoming.read += taken;
            } else {
                let socket = &self.socket;
                let outcome = data_rest.write(move |data_rest| socket.read(header_rest, data_rest));
                let Some(read) = bytes_moved(outcome, &mut self.ended) else { return Ok(None) };
                incoming.read += read;
            }
            if !had_header && incoming.read >= HEADER_LEN {
                incoming.examine_header(call, len)?;
            }
        }
    }

    /// The data of the message that [`peek`](Self::peek) returned, unless that went to its destination.
    pub fn peeked(&self) -> SpanMut<'_> {
        let buffer = if self.incoming.is_unexpected { &self.note_buffer } else { &self.buffer };
        buffer.take(self.incoming.read.saturating_sub(HEADER_LEN))
    }

    /// Finishes with the message that [`peek`](Self::peek) returned.
    pub fn release(&mut self) {
        debug_assert!(self.incoming.read >= HEADER_LEN, "no message has been peeked at");
        self.incoming.read = 0;
        self.incoming.is_unexpected = false;
    }

    /// A count that changes whenever more of the incoming message arrives.
    pub fn arrived(&self) -> usize {
        self.incoming.read + self.socket.records.arrived()
    }

    pub fn ended(&self) -> Option<&io::Error> {
        self.ended.as_ref()
    }

    /// What to sleep on. A connection that has ended is always ready, so it offers nothing.
    pub fn interest(&self, direction: LinkDirection) -> Option<Interest> {
        if self.ended.is_some() {
            return None;
        }
        Some(self.socket.interest(direction == LinkDirection::Send))
    }
}

impl IncomingMessage {
    /// Compares a header that has just become whole with the expected `call` and `len`, and so decides what the bytes
    /// that came after it are.
    #[inline]
    fn examine_header(&mut self, call: &Call, len: usize) -> Result<(), Fault> {
        // These bytes are at the start of the destination, whether they were just read or were misplaced before.
        let following = self.read - HEADER_LEN + self.misplaced;
        self.misplaced = 0;
        self.is_unexpected = self.header.call != *call || self.header.len != len as u64;
        if !self.is_unexpected {
            self.read = HEADER_LEN + following;
            return Ok(());
        }
        if self.header.call.note().is_some() && self.header.len > LabelHash::MAX_TEXT as u64 {
            return Err(Fault::Oversized(self.header.len as usize));
        }
        self.read = HEADER_LEN;
        self.misplaced = following;
        Ok(())
    }
}

/// Moves as many of the first bytes of `misplaced` as fit to `into`, and the rest up to its start. Returns how many
/// went to `into`.
#[cold]
fn take_front(misplaced: SpanMut, into: SpanMut) -> usize {
    let taken = into.len().min(misplaced.len());
    into.part(0, taken).copy_from(*misplaced.part(0, taken));
    misplaced.write(|bytes| bytes.copy_within(taken.., 0));
    taken
}

/// How many bytes a read or a write moved, or `None` if it failed. The first error that will not pass is kept in
/// `ended`.
pub(super) fn bytes_moved(outcome: io::Result<usize>, ended: &mut Option<io::Error>) -> Option<usize> {
    match outcome {
        Ok(bytes) => Some(bytes),
        Err(error) if matches!(error.kind(), ErrorKind::WouldBlock | ErrorKind::Interrupted) => None,
        Err(error) => {
            ended.get_or_insert(error);
            None
        }
    }
}
