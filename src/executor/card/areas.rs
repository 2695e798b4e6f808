//! Each process's area of the [scratch](super::scratch), and how they all come to be mapped in every process.
#![allow(unsafe_code)]

use std::io;

use crate::cuda::{Context, ExportedMemory, PeerMemory};
use crate::memory::{Span, SpanMut};
use crate::operation::World;
use crate::os::{FileOffer, FileRequest, FileTicket};
use crate::{Error, Result};

pub(super) const AREA_BYTES: usize = 64 << 20;

pub(super) struct Areas {
    own: ExportedMemory,
    /// By rank. This rank's own place stays empty.
    peers: Vec<Option<PeerMemory>>,
}

impl Areas {
    /// # Safety
    /// No byte is written while a peer reads it.
    pub unsafe fn own(&self) -> SpanMut<'_> {
        // SAFETY: the caller's promise.
        unsafe { self.own.span() }
    }

    /// # Safety
    /// No byte is read while `rank` writes it.
    pub unsafe fn of(&self, rank: usize) -> Span<'_> {
        // SAFETY: the caller's promise.
        unsafe { self.peers[rank].as_ref().map_or_else(|| *self.own.span(), |peer| peer.span()) }
    }
}

/// The areas, while the ranks pass each other their files. It never waits for a peer.
pub(super) struct Gathering {
    world: World,
    context: Context,
    areas: Areas,
    offer: FileOffer,
    /// By rank, from when a peer's ticket is known until its area is mapped.
    requests: Vec<Option<FileRequest>>,
}

impl Gathering {
    /// Allocates this rank's area.
    pub fn new(context: &Context, world: World) -> Result<Self> {
        let (own, file) = ExportedMemory::new(context, AREA_BYTES)?;
        Ok(Self {
            world,
            context: context.clone(),
            areas: Areas { own, peers: (0..world.ranks).map(|_| None).collect() },
            offer: FileOffer::new(file)?,
            requests: (0..world.ranks).map(|_| None).collect(),
        })
    }

    /// What the peers need to ask for this rank's area.
    pub fn ticket(&self) -> FileTicket {
        self.offer.ticket()
    }

    /// Answers the peers that have asked, asks those whose tickets are known, and maps what has come.
    pub fn advance(&mut self, ticket_of: impl Fn(usize) -> Option<FileTicket>) -> Result<()> {
        self.offer.serve().map_err(failed_to_pass)?;
        for peer in self.world.peers() {
            if self.areas.peers[peer].is_some() {
                continue;
            }
            let Some(request) = &self.requests[peer] else {
                self.requests[peer] =
                    ticket_of(peer).as_ref().map(FileRequest::new).transpose().map_err(failed_to_pass)?;
                continue;
            };
            if let Some(file) = request.collect().map_err(failed_to_pass)? {
                self.areas.peers[peer] = Some(PeerMemory::open(&self.context, &file, AREA_BYTES)?);
                self.requests[peer] = None;
            }
        }
        Ok(())
    }

    pub fn has_mapped_all(&self) -> bool {
        self.world.peers().all(|peer| self.areas.peers[peer].is_some())
    }

    /// Closes the sockets and the file, which no peer needs any more.
    pub fn finish(self) -> Areas {
        assert!(self.has_mapped_all());
        self.areas
    }
}

fn failed_to_pass(cause: io::Error) -> Error {
    Error::system("pass the descriptor of device memory", cause)
}
