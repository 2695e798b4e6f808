//! What goes through a pipe ahead of a message's data: a header, and the text of its label if that is new to the
//! reader.

use std::sync::atomic::AtomicUsize;

use bytemuck::{Pod, Zeroable};

use super::supply::Delivery;
use crate::engine::transport::{PipeEnd, PipeReader};
use crate::memory::SpanMut;
use crate::operation::{Call, LabelHash, Task};
use crate::{Error, ErrorKind, Result};

/// The fixed start of a message, in the byte order that the handshake found both ranks to have.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct PipeHeader {
    call: Call,
    /// The length of the data that follows, or [`DIRECT`].
    data_len: u64,
    /// The length of the label's text plus one, or 0 if the text is not sent.
    label_mark: u32,
    /// How many calls the sender has abandoned, which is a part of its label.
    abandoned: u32,
}

/// The `data_len` of a [direct send](Delivery::Direct), whose data does not go through the pipe.
const DIRECT: u64 = u64::MAX;

const HEADER_LEN: usize = size_of::<PipeHeader>();

/// One message's header and label, on their way through a pipe.
pub(super) struct MessageHead {
    bytes: [u8; HEADER_LEN + LabelHash::MAX_TEXT],
    /// The head's length, or 0 before it is begun. A reader learns the full length only from the header.
    len: usize,
    /// How many of the bytes have gone through the pipe.
    moved: usize,
}

impl MessageHead {
    #[inline]
    pub fn new() -> Self {
        Self { bytes: [0; _], len: 0, moved: 0 }
    }

    /// Prepares for the next message.
    #[inline]
    pub fn clear(&mut self) {
        self.len = 0;
        self.moved = 0;
    }

    #[inline]
    pub fn is_begun(&self) -> bool {
        self.len != 0
    }

    /// Whether all of the head has gone through the pipe.
    #[inline]
    pub fn is_through(&self) -> bool {
        self.moved == self.len
    }

    #[inline]
    pub fn moved(&self) -> usize {
        self.moved
    }

    /// Makes the head of the send `task`, which is the next to go through `writer`.
    #[inline]
    pub fn compose(&mut self, task: &Task<'_>, form: Option<Delivery>, writer: &mut PipeEnd) {
        debug_assert!(!self.is_begun());
        let label = task.call.label();
        let mut text = None;
        let mut abandoned = 0;
        if label != LabelHash::NONE && label != writer.last_label() {
            writer.set_last_label(label);
            text = label.text();
            abandoned = label.abandoned() as u32;
        }
        let (call, _) = task.calls(task.root);
        let header = PipeHeader {
            call,
            data_len: if form == Some(Delivery::Direct) { DIRECT } else { task.send.len() as u64 },
            label_mark: text.as_ref().map_or(0, |text| text.len() as u32 + 1),
            abandoned,
        };
        let text = text.as_deref().unwrap_or_default().as_bytes();
        self.len = HEADER_LEN + text.len();
        self.bytes[..HEADER_LEN].copy_from_slice(bytemuck::bytes_of(&header));
        self.bytes[HEADER_LEN..self.len].copy_from_slice(text);
    }

    /// The bytes that have yet to be written.
    #[inline]
    pub fn unwritten(&self) -> &[u8] {
        &self.bytes[self.moved..self.len]
    }

    #[inline]
    pub fn count_written(&mut self, written: usize) {
        self.moved += written;
        debug_assert!(self.moved <= self.len);
    }

    /// Reads as much of the head for the receive `task` as has arrived. Once the head [is through](Self::is_through),
    /// it fails if the sender's call is not the task's counterpart.
    #[inline]
    pub fn read(&mut self, task: &Task<'_>, reader: &mut PipeReader, allowance: &AtomicUsize) -> Result<()> {
        self.len = self.len.max(HEADER_LEN);
        while self.moved < self.len {
            let read = reader.read(SpanMut::of(&mut self.bytes[self.moved..self.len]), allowance);
            if read == 0 {
                return Ok(());
            }
            self.moved += read;
            if self.moved < HEADER_LEN {
                continue;
            }
            let header = self.header();
            self.len = HEADER_LEN + (header.label_mark as usize).saturating_sub(1);
            if self.len > self.bytes.len() {
                return Err(Error::of_rank(ErrorKind::Protocol, task.root, "sent a label that is over the limit"));
            }
            if self.is_through() {
                check_against(task, &header, &self.bytes[HEADER_LEN..self.len])?;
            }
        }
        Ok(())
    }

    /// Whether the head that has been read announces a direct send.
    #[inline]
    pub fn is_direct(&self) -> bool {
        self.header().data_len == DIRECT
    }

    #[inline]
    fn header(&self) -> PipeHeader {
        debug_assert!(self.moved >= HEADER_LEN, "the header has not arrived");
        bytemuck::pod_read_unaligned(&self.bytes[..HEADER_LEN])
    }
}

/// Fails unless `header` is that of the send which the receive `task` expects.
fn check_against(task: &Task<'_>, header: &PipeHeader, label_text: &[u8]) -> Result<()> {
    // The label is learnt first, so that the error can show it.
    if header.label_mark != 0 {
        header.call.label().remember(&String::from_utf8_lossy(label_text), header.abandoned.into());
    }
    let (_, expected) = task.calls(task.root);
    let is_len_expected = header.data_len == task.recv.len() as u64 || header.data_len == DIRECT;
    if header.call != expected || !is_len_expected {
        return Err(Error::mismatch((task.world.rank, expected.counterpart()), (task.root, header.call)));
    }
    Ok(())
}
