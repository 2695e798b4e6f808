//! Registers a window: the ranks of a host pass each other their segments' files, and map them.
//!
//! The files go over a local socket that lasts for this call. Nothing waits on it: a barrier tells a rank that
//! what was sent to it is there.
#![allow(unsafe_code)]

use std::fs::File;
use std::io;
use std::sync::Arc;

use bytemuck::{Pod, Zeroable};

use super::endpoint::sharing::Registration;
use super::plan::Plan;
use super::rank::Engine;
use crate::memory::{Demand, PeerSegment, Segment};
use crate::operation::{Call, Operation};
use crate::os::{self, Socket, random};
use crate::{Error, ErrorKind, Result};

/// How many files a rank sends between barriers. The system limits how many may be in flight.
const BATCH: usize = 4;

/// More than a listener holds.
const MAX_CONNECTIONS: usize = 1 << 16;

/// A window, and the file of this rank's segment in it.
type Shared = (Registration, Arc<File>);

/// How to send a rank one's file.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Inbox {
    /// 1 if the rank has a file to share, and is listening.
    is_open: u64,
    name: [u8; 16],
    /// Anyone on the host can find the name, but only the job's ranks know this.
    key: [u8; 16],
}

/// Goes with a file.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Envelope {
    key: [u8; 16],
    from: u64,
}

impl Engine {
    /// Every rank calls this, and gets `bytes` of zeros in a window. If any cannot, all get one error, and go on.
    pub fn allocate_window(&self, bytes: usize) -> Result<(Arc<Segment>, Option<Registration>)> {
        let (segment, window) = self.allocate_window_with_file(bytes)?;
        Ok((segment, window.map(|(registration, _file)| registration)))
    }

    /// Like [`allocate_window`](Self::allocate_window), and gives the file in which the peers see the segment.
    pub fn allocate_window_with_file(&self, bytes: usize) -> Result<(Arc<Segment>, Option<Shared>)> {
        let refusal = |rank: usize, why: std::fmt::Arguments<'_>| {
            Error::of_rank(ErrorKind::System, rank, format_args!("cannot allocate a shared buffer{why}"))
        };
        let host = self.plan()?.hosts.of(self.world().rank) as u64;
        let demands = self.all_gather(Operation::AllocShared, Demand::new(host, bytes, &os::memory_limits()))?;
        // The system would promise the memory, and kill some process when it was used.
        if let Some(shortage) = Demand::find_shortage(&demands) {
            return Err(refusal(shortage.rank, format_args!(" of {} bytes: {shortage}", demands[shortage.rank].bytes)));
        }

        let segment = Segment::new(bytes).map(Arc::new);
        let code = segment.as_ref().err().map_or(0, |cause| cause.raw_os_error().unwrap_or(-1));
        let codes = self.all_gather(Operation::AllocShared, code)?;
        match (segment, codes.iter().position(|&code| code != 0)) {
            (Ok(segment), None) => {
                // SAFETY: the memory is new, and no one else has it.
                let window = unsafe { self.register_window(Some(segment.clone()), true) }?;
                Ok((segment, window))
            }
            (_, rank) => {
                let rank = rank.unwrap_or(self.world().rank);
                let (bytes, cause) = (demands[rank].bytes, io::Error::from_raw_os_error(codes[rank]));
                Err(refusal(rank, format_args!(" of {bytes} bytes: {cause}")))
            }
        }
    }

    /// Every rank calls this. Unless all give a segment and can map their neighbours', there is no window, which is no
    /// error. While the file is kept, the segment can be registered with other communicators too.
    ///
    /// # Safety
    /// As for [`Segment::share`].
    pub unsafe fn register_window(&self, segment: Option<Arc<Segment>>, is_blank: bool) -> Result<Option<Shared>> {
        let world = self.world();
        let Plan { hosts, shares_buffers, .. } = self.plan()?;
        // Threads reach each other's memory anyway.
        let is_of_use = self.network.has_sockets() && shares_buffers;
        let mut inbox = Inbox { is_open: 0, name: random()?, key: random()? };
        let prepare = |segment: Arc<Segment>| {
            let listener = os::listen_locally(&hex::encode(inbox.name))?;
            // SAFETY: the caller's promise.
            Ok((listener, unsafe { segment.share(is_blank) }?, segment))
        };
        let prepared = segment.filter(|_| is_of_use).map(prepare).and_then(|outcome| self.noted(outcome));
        inbox.is_open = prepared.is_some().into();
        let inboxes = self.all_gather(Operation::AllocShared, inbox)?;
        let Some((listener, (file, attachment), segment)) =
            prepared.filter(|_| inboxes.iter().all(|each| each.is_open == 1))
        else {
            return Ok(None);
        };

        let mut peers: Vec<_> = (0..world.ranks).map(|_| None).collect();
        let neighbours = || world.peers().filter(|&peer| hosts.of(peer) == hosts.of(world.rank));
        for sent in (0..hosts.fullest - 1).step_by(BATCH) {
            neighbours()
                .skip(sent)
                .take(BATCH)
                .for_each(|peer| _ = self.noted(send(&inboxes[peer], world.rank, &file)));
            self.agree(Call::bare(Operation::AllocShared))?;
            // A stranger's connections are dropped, and cannot keep this going for ever.
            for socket in std::iter::from_fn(|| listener.accept().ok()).take(MAX_CONNECTIONS) {
                if let Some((from, segment)) =
                    self.noted(receive(&socket, &inbox)).filter(|(from, _)| *from < world.ranks)
                {
                    peers[from] = Some(segment);
                }
            }
        }
        let is_whole = u8::from(neighbours().all(|peer| peers[peer].is_some()));
        let are_whole = self.all_gather(Operation::AllocShared, is_whole)?.iter().all(|&each| each == 1);
        Ok(are_whole.then(|| (self.sharing.add(segment, attachment, peers), file)))
    }

    fn plan(&self) -> Result<Plan> {
        Ok(self.await_turn(&self.endpoint)?.plan)
    }

    fn noted<T>(&self, outcome: io::Result<T>) -> Option<T> {
        outcome.inspect_err(|cause| tracing::info!(rank = self.world().rank, %cause, "a buffer is not shared")).ok()
    }
}

fn send(inbox: &Inbox, from: usize, file: &File) -> io::Result<()> {
    let socket = os::dial_locally(&hex::encode(inbox.name))?;
    socket.write(bytemuck::bytes_of(&Envelope { key: inbox.key, from: from as u64 }), &[])?;
    os::send_file(&socket, file)
}

fn receive(socket: &Socket, inbox: &Inbox) -> io::Result<(usize, PeerSegment)> {
    let mut envelope = Envelope::zeroed();
    socket.read(bytemuck::bytes_of_mut(&mut envelope), &mut [])?;
    if envelope.key != inbox.key {
        return Err(io::ErrorKind::PermissionDenied.into());
    }
    Ok((envelope.from as usize, PeerSegment::map(&os::receive_file(socket)?)?))
}
