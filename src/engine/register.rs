//! Registers a window: the ranks of a host pass each other their segments' files, and map them.
//!
//! The files go over a local socket that lasts for this call. Nothing waits on that socket: a barrier tells a rank that
//! what was sent to it is there.
#![allow(unsafe_code)]

use std::fmt::Display;
use std::fs::File;
use std::io;
use std::sync::Arc;

use bytemuck::{Pod, Zeroable};

use super::endpoint::sharing::Registration;
use super::hosts::Hosts;
use super::plan::Plan;
use super::rank::Engine;
use crate::memory::{Attachment, Demand, PeerSegment, Segment};
use crate::operation::{Call, Operation};
use crate::os::{self, Socket, random};
use crate::{Error, ErrorKind, Result};

/// How many files a rank sends between barriers. The system limits how many may be in flight.
const FILES_AT_ONCE: usize = 4;

/// The most connections that a rank accepts between barriers, which is more than a listener's queue holds.
const MAX_CONNECTIONS: usize = 1 << 16;

/// A window, and the file of this rank's segment in it.
type WindowAndFile = (Registration, Arc<File>);

/// Where a rank listens for its peers' files.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct FileAddress {
    /// 1 if the rank has a file to share, and is listening.
    is_open: u64,
    /// The name of the local socket.
    name: [u8; 16],
    /// Anyone on the host can find the name, but only the job's ranks know this key.
    key: [u8; 16],
}

/// What is sent ahead of a file.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct FileHeader {
    /// The key in the receiver's address.
    key: [u8; 16],
    /// The sender's rank.
    from: u64,
}

/// This rank's segment once it is in a file, with the socket at which the peers' files arrive.
struct PreparedSegment {
    listener: Socket,
    file: Arc<File>,
    attachment: Attachment,
    segment: Arc<Segment>,
}

/// A peer's segment, mapped into this process.
struct ReceivedSegment {
    from: usize,
    segment: PeerSegment,
}

impl Engine {
    /// Every rank calls this, and gets `bytes` of zeros, in a window if the ranks can share them. If any rank cannot have
    /// the memory, all get the same error, and the communicator stays usable.
    pub fn allocate_window(&self, bytes: usize) -> Result<(Arc<Segment>, Option<Registration>)> {
        let (segment, window) = self.allocate_window_with_file(bytes)?;
        Ok((segment, window.map(|(registration, _file)| registration)))
    }

    /// Like [`allocate_window`](Self::allocate_window), and gives the file in which the peers see the segment.
    pub fn allocate_window_with_file(&self, bytes: usize) -> Result<(Arc<Segment>, Option<WindowAndFile>)> {
        let host = self.plan()?.hosts.of(self.world().rank) as u64;
        let demands = self.all_gather(Operation::AllocShared, Demand::new(host, bytes, &os::memory_limits()))?;
        // The system would promise the memory, and kill some process when it was used.
        if let Some(shortage) = Demand::find_shortage(&demands) {
            return Err(cannot_allocate(shortage.rank, demands[shortage.rank].bytes, &shortage));
        }

        let segment = Segment::new(bytes).map(Arc::new);
        let own_code = match &segment {
            Ok(_) => 0,
            Err(cause) => cause.raw_os_error().unwrap_or(-1),
        };
        let codes = self.all_gather(Operation::AllocShared, own_code)?;
        let first_failed = codes.iter().position(|&code| code != 0);
        if first_failed.is_none()
            && let Ok(segment) = segment
        {
            // SAFETY: the memory is new, so nothing has written it, and no one else has it.
            let window = unsafe { self.register_window(Some(segment.clone()), true) }?;
            return Ok((segment, window));
        }
        let rank = first_failed.unwrap_or(self.world().rank);
        Err(cannot_allocate(rank, demands[rank].bytes, io::Error::from_raw_os_error(codes[rank])))
    }

    /// Every rank calls this. There is a window only if all give a segment, and can map the segments of the other ranks
    /// on their hosts. Otherwise all get `None`, which is no error. While the file is kept, the segment can be registered
    /// with other communicators too.
    ///
    /// # Safety
    /// As for [`Segment::share`]: nothing writes the segment meanwhile, and if it `is_blank`, nothing ever has.
    pub unsafe fn register_window(
        &self,
        segment: Option<Arc<Segment>>,
        is_blank: bool,
    ) -> Result<Option<WindowAndFile>> {
        let world = self.world();
        let Plan { hosts, shares_buffers, .. } = self.plan()?;
        // Threads reach each other's memory anyway.
        let is_of_use = self.network.has_sockets() && shares_buffers;
        let mut address = FileAddress { is_open: 0, name: random()?, key: random()? };
        let prepared = match segment {
            // SAFETY: the caller's promise.
            Some(segment) if is_of_use => self.ok_or_log(unsafe { prepare(segment, is_blank, &address) }),
            _ => None,
        };
        address.is_open = prepared.is_some().into();
        let addresses = self.all_gather(Operation::AllocShared, address)?;
        if !addresses.iter().all(|address| address.is_open == 1) {
            return Ok(None);
        }
        let Some(PreparedSegment { listener, file, attachment, segment }) = prepared else { return Ok(None) };

        let mut peers: Vec<Option<PeerSegment>> = (0..world.ranks).map(|_| None).collect();
        // Every rank must enter the same barriers, so all go by the host with the most ranks.
        for sent in (0..hosts.fullest - 1).step_by(FILES_AT_ONCE) {
            for peer in self.peers_on_host(&hosts).skip(sent).take(FILES_AT_ONCE) {
                self.ok_or_log(send(&addresses[peer], world.rank, &file));
            }
            self.agree(Call::bare(Operation::AllocShared))?;
            self.receive_segments(&listener, &address, &mut peers);
        }

        let has_all = self.peers_on_host(&hosts).all(|peer| peers[peer].is_some());
        let ranks_have_all = self.all_gather(Operation::AllocShared, u8::from(has_all))?;
        if !ranks_have_all.iter().all(|&has_all| has_all == 1) {
            return Ok(None);
        }
        let registration = self.sharing.add(segment, attachment, peers);
        Ok(Some((registration, file)))
    }

    /// Maps the files that are waiting at `listener`, and puts each in its sender's place in `peers`.
    fn receive_segments(&self, listener: &Socket, address: &FileAddress, peers: &mut [Option<PeerSegment>]) {
        debug_assert_eq!(peers.len(), self.world().ranks);
        // A stranger's connections are dropped, and cannot keep this going for ever.
        for _ in 0..MAX_CONNECTIONS {
            let Ok(socket) = listener.accept() else { return };
            if let Some(ReceivedSegment { from, segment }) = self.ok_or_log(receive(&socket, address))
                && from < peers.len()
            {
                peers[from] = Some(segment);
            }
        }
    }

    fn peers_on_host(&self, hosts: &Hosts) -> impl Iterator<Item = usize> {
        let world = self.world();
        world.peers().filter(move |&peer| hosts.of(peer) == hosts.of(world.rank))
    }

    fn plan(&self) -> Result<Plan> {
        Ok(self.await_turn(&self.endpoint)?.plan)
    }

    /// A step that fails only leaves the buffer without a window, so its error is logged and goes no further.
    fn ok_or_log<T>(&self, outcome: io::Result<T>) -> Option<T> {
        outcome.inspect_err(|cause| tracing::info!(rank = self.world().rank, %cause, "a buffer is not shared")).ok()
    }
}

fn cannot_allocate(rank: usize, bytes: impl Display, cause: impl Display) -> Error {
    Error::of_rank(ErrorKind::System, rank, format_args!("cannot allocate a shared buffer of {bytes} bytes: {cause}"))
}

/// Starts listening at `address`, and moves `segment` to a file.
///
/// # Safety
/// As for [`Segment::share`].
unsafe fn prepare(segment: Arc<Segment>, is_blank: bool, address: &FileAddress) -> io::Result<PreparedSegment> {
    let listener = os::listen_locally(&hex::encode(address.name))?;
    // SAFETY: the caller's promise.
    let (file, attachment) = unsafe { segment.share(is_blank) }?;
    Ok(PreparedSegment { listener, file, attachment, segment })
}

fn send(to: &FileAddress, from: usize, file: &File) -> io::Result<()> {
    debug_assert_eq!(to.is_open, 1);
    let socket = os::dial_locally(&hex::encode(to.name))?;
    let header = FileHeader { key: to.key, from: from as u64 };
    socket.write(bytemuck::bytes_of(&header), &[])?;
    os::send_file(&socket, file)
}

fn receive(socket: &Socket, own: &FileAddress) -> io::Result<ReceivedSegment> {
    let mut header = FileHeader::zeroed();
    socket.read(bytemuck::bytes_of_mut(&mut header), &mut [])?;
    if header.key != own.key {
        return Err(io::ErrorKind::PermissionDenied.into());
    }
    let file = os::receive_file(socket)?;
    Ok(ReceivedSegment { from: header.from as usize, segment: PeerSegment::map(&file)? })
}
