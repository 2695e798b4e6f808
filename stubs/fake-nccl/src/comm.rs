//! Communicators: their handles, their state, and the work that they do in the background.

use std::collections::{BTreeMap, HashMap};
use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
use std::sync::atomic::{AtomicI32, AtomicUsize, Ordering::SeqCst};
use std::sync::{Arc, Mutex, OnceLock};
use std::{env, thread};

use crate::control::{self, refuse};
use crate::mesh::{Mesh, Tag};
use crate::operation::Scalar;
use crate::{IN_PROGRESS, INTERNAL_ERROR, INVALID_ARGUMENT, INVALID_USAGE, SYSTEM_ERROR, Status};

pub type Handle = usize;

static LIVE: Mutex<BTreeMap<Handle, Arc<Comm>>> = Mutex::new(BTreeMap::new());
static NEXT_HANDLE: AtomicUsize = AtomicUsize::new(0x1000);

/// The channel of the collectives' messages.
pub const COLLECTIVES: u64 = 0;

pub struct Comm {
    pub job: u64,
    pub rank: usize,
    pub ranks: usize,
    pub device: usize,
    pub blocking: bool,
    pub mesh: Arc<Mesh>,
    /// The async error.
    pub state: AtomicI32,
    /// Set when the last operation that was launched has ended.
    pub idle: Mutex<Arc<OnceLock<()>>>,
    /// The scalars of pre-multiplied sums, by operator.
    pub scalars: Mutex<HashMap<i32, Scalar>>,
    /// How many tags have been issued, by channel and peer.
    issued: Mutex<HashMap<(u64, usize), u64>>,
}

impl Comm {
    pub fn create(job: u64, rank: usize, ranks: usize, device: usize, blocking: bool) -> (Handle, Arc<Self>) {
        let blocking = env::var("NCCL_COMM_BLOCKING").map_or(blocking, |forced| forced == "1");
        let comm = Arc::new(Self {
            job,
            rank,
            ranks,
            device,
            blocking,
            mesh: Arc::default(),
            state: AtomicI32::new(0),
            idle: Mutex::new(Arc::new(OnceLock::from(()))),
            scalars: Mutex::default(),
            issued: Mutex::default(),
        });
        let handle = NEXT_HANDLE.fetch_add(8, SeqCst);
        LIVE.lock().unwrap().insert(handle, comm.clone());
        (handle, comm)
    }

    pub fn find(handle: Handle) -> Status<Arc<Self>> {
        let comm = LIVE.lock().unwrap().get(&handle).cloned();
        if comm.is_none() && handle != 0 {
            control::count("use after free");
        }
        comm.ok_or(INVALID_ARGUMENT)
    }

    /// A communicator that is neither in progress nor failed.
    pub fn ready(handle: Handle) -> Status<Arc<Self>> {
        let comm = Self::find(handle)?;
        match comm.state.load(SeqCst) {
            0 => Ok(comm),
            IN_PROGRESS => {
                control::count("early use");
                refuse(INVALID_ARGUMENT, "the communicator is still in progress")
            }
            code => Err(code),
        }
    }

    /// Ends whatever the communicator is doing, and frees its handle.
    pub fn free(&self, handle: Handle) {
        LIVE.lock().unwrap().remove(&handle);
        self.mesh.close();
    }

    pub fn flush(&self) {
        let idle = self.idle.lock().unwrap().clone();
        idle.wait();
    }

    /// The next tag on a channel to or from `peer`.
    pub fn tag(&self, channel: u64, peer: usize) -> Tag {
        let mut issued = self.issued.lock().unwrap();
        let number = issued.entry((channel, peer)).or_default();
        *number += 1;
        Tag { channel, number: *number }
    }

    /// Tells `words` to `members`, and gives what each of them told.
    pub fn exchange(&self, members: &[usize], words: [u64; 2]) -> Status<Vec<[u64; 2]>> {
        // Each set of members has a channel, so that a shrink leaves the others' count of collectives alone.
        let tag = self.tag(hash(members), 0);
        for &peer in members.iter() {
            self.mesh.post(peer, tag, words.map(u64::to_ne_bytes).as_flattened());
        }
        let decode = |bytes: Vec<u8>| [0, 1].map(|word| u64::from_ne_bytes(bytes.as_chunks().0[word]));
        members.iter().map(|&peer| self.mesh.take(peer, tag).map(decode).ok_or(INTERNAL_ERROR)).collect()
    }

    pub fn join(&self) -> Status {
        self.mesh.connect(self.job, self.rank, self.ranks).or_else(|error| refuse(SYSTEM_ERROR, &error.to_string()))?;
        let version = control::version() as u64;
        let gpu = hash((env::var("NCCL_HOSTID").ok(), self.device));
        let all = self.exchange(&Vec::from_iter(0..self.ranks), [gpu, version])?;
        if all.iter().any(|&[_, theirs]| theirs != version) {
            return refuse(INVALID_USAGE, "ranks run different versions");
        }
        if (1..all.len()).any(|rank| all[..rank].contains(&all[rank])) {
            return refuse(INVALID_USAGE, "Duplicate GPU detected");
        }
        Ok(())
    }

    /// Joins the `members` that pass the same colour, ordered by key. Colour -1 joins nothing.
    pub fn divide(&self, members: &[usize], color: i32, key: i32, blocking: bool) -> Status<Handle> {
        let all = self.exchange(members, [color as u64, key as u64])?;
        let job = hash((self.job, self.tag(hash(members), 0), color));
        if color == -1 {
            return Ok(0);
        }
        let alike = members.iter().zip(all).filter(|(_, [theirs, _])| *theirs == color as u64);
        let order: Vec<_> = alike.map(|(&rank, [_, key])| (key as i32, rank)).collect();
        let rank = order.iter().filter(|&&place| place < (key, self.rank)).count();
        let (handle, child) = Self::create(job, rank, order.len(), self.device, blocking);
        child.join()?;
        Ok(handle)
    }

    /// Does `work` now or, on a non-blocking communicator, in the background.
    pub fn perform(
        self: Arc<Self>,
        calls: Vec<&'static str>,
        work: impl FnOnce(&Self) -> Status + Send + 'static,
    ) -> Status {
        let run = move |comm: &Self| {
            for call in calls {
                control::dawdle(call, || comm.mesh.is_closed())?;
            }
            if comm.mesh.is_closed() { Err(INTERNAL_ERROR) } else { work(comm) }
        };
        if self.blocking {
            return run(&self);
        }
        self.state.store(IN_PROGRESS, SeqCst);
        thread::spawn(move || self.state.store(run(&self).err().unwrap_or(0), SeqCst));
        Err(IN_PROGRESS)
    }
}

pub fn hash(value: impl std::hash::Hash) -> u64 {
    BuildHasherDefault::<DefaultHasher>::default().hash_one(value)
}
