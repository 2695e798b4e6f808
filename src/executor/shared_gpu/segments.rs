//! Each process's segment of the [scratch](super::scratch), and how they all come to be mapped in every process.
#![allow(unsafe_code)]

use std::io;

use crate::cuda::{Context, ExportedMemory, PeerMemory};
use crate::memory::{Span, SpanMut};
use crate::operation::World;
use crate::os::{FileOffer, FileRequest, FileTicket};
use crate::{Error, Result};

pub(super) const SEGMENT_BYTES: usize = 64 << 20;

/// Every rank's segment, as this process has mapped it.
pub(super) struct ScratchSegments {
    own: ExportedMemory,
    /// By rank. This rank's own place stays empty.
    peers: Vec<Option<PeerMemory>>,
}

impl ScratchSegments {
    /// This rank's segment.
    ///
    /// # Safety
    /// No byte is written while a peer reads it.
    pub unsafe fn own(&self) -> SpanMut<'_> {
        // SAFETY: the caller's promise.
        unsafe { self.own.span() }
    }

    /// The segment of `rank`, which may be this one.
    ///
    /// # Safety
    /// No byte is read while `rank` writes it.
    pub unsafe fn of(&self, rank: usize) -> Span<'_> {
        // SAFETY: the caller's promise.
        unsafe {
            match &self.peers[rank] {
                Some(peer) => peer.span(),
                None => *self.own.span(),
            }
        }
    }
}

/// The segments, while the ranks pass each other their files. No method waits for a peer.
pub(super) struct SegmentExchange {
    world: World,
    context: Context,
    segments: ScratchSegments,
    /// Gives the file of this rank's segment to the peers that ask.
    offer: FileOffer,
    /// By rank, from when a peer's ticket is known until its segment is mapped.
    requests: Vec<Option<FileRequest>>,
}

impl SegmentExchange {
    /// Allocates this rank's segment.
    pub fn new(context: &Context, world: World) -> Result<Self> {
        let (own, file) = ExportedMemory::new(context, SEGMENT_BYTES)?;
        Ok(Self {
            world,
            context: context.clone(),
            segments: ScratchSegments { own, peers: (0..world.ranks).map(|_| None).collect() },
            offer: FileOffer::new(file)?,
            requests: (0..world.ranks).map(|_| None).collect(),
        })
    }

    /// What the peers need to ask for this rank's segment.
    pub fn ticket(&self) -> FileTicket {
        self.offer.ticket()
    }

    /// Answers the peers that have asked, asks those whose tickets are known, and maps what has come.
    pub fn advance(&mut self, ticket_of: impl Fn(usize) -> Option<FileTicket>) -> Result<()> {
        self.offer.serve().map_err(failed_to_pass)?;
        for peer in self.world.peers() {
            if self.segments.peers[peer].is_some() {
                continue;
            }
            let Some(request) = &self.requests[peer] else {
                if let Some(ticket) = ticket_of(peer) {
                    self.requests[peer] = Some(FileRequest::new(&ticket).map_err(failed_to_pass)?);
                }
                continue;
            };
            if let Some(file) = request.collect().map_err(failed_to_pass)? {
                self.segments.peers[peer] = Some(PeerMemory::open(&self.context, &file, SEGMENT_BYTES)?);
                self.requests[peer] = None;
            }
        }
        Ok(())
    }

    pub fn has_mapped_all(&self) -> bool {
        self.world.peers().all(|peer| self.segments.peers[peer].is_some())
    }

    /// Closes the sockets and the file, which no peer needs any more.
    pub fn finish(self) -> ScratchSegments {
        assert!(self.has_mapped_all());
        self.segments
    }
}

fn failed_to_pass(cause: io::Error) -> Error {
    Error::system("pass the descriptor of device memory", cause)
}
