//! What a test and its ranks say to each other.

use std::time::{Duration, SystemTime};

use nccl_stub::{Error, ErrorKind};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use super::recovery::Act;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Order {
    MakeId,
    /// Replies with the rank's number and the world's size, such as "1 of 4".
    /// With no timeout, the environment's applies.
    Join {
        meet: Meet,
        rank: usize,
        ranks: usize,
        timeout: Option<Duration>,
    },
    /// Makes a whole world of threads, and sums over it.
    Local(usize),
    /// Sums `count` 8-byte numbers, and panics at a wrong result.
    Sum {
        count: usize,
        times: usize,
    },
    /// Makes random calls, checking each result, until one fails or step `until` is reached.
    Wander {
        seed: u64,
        until: u64,
    },
    /// A sum in the background, and a wait for it.
    Request,
    /// Makes the usual call of this kind, or with `true` one that differs.
    Differ(Difference, bool),
    Receive(usize),
    /// Splits into one communicator of all, and keeps that.
    Split,
    Shrink,
    /// Waits this long for replacements, who join by the id if there is one.
    Replace(Duration, Option<String>),
    Act(Act),
    /// Replies at once. After the delay, this many threads abort, or interrupt the join.
    AbortSoon(Duration, usize),
    /// Panics with the communicator on the stack, and lives on.
    Panic,
    Drop,
    /// Replies with the first failure, if there has been one.
    Check,
    /// Exits with the communicator open, and with no reply.
    Exit,
    /// Replies with a letter for each rank: `s` for shm, `t` for TCP and `-` for itself.
    Transports,
    /// Replies with the threads, descriptors and mappings that the process did not start with.
    Leftovers,
    /// Replies with how many of descriptors 0 to 2 are open.
    OpenStreams,
    Adopt(Habit),
    /// Forks a child that tries its copy of the communicator, and replies with the child's process id.
    /// With `true` the child drops its copy too. It then lives until it is killed.
    Fork(bool),
    /// Makes an id, forks this many children, and sums with them.
    ForkRanks(usize),
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Meet {
    Id(String),
    Name(String),
    /// Each rank makes its own id from `NCCL_COMM_ID`.
    Address,
    Launcher,
}

impl Meet {
    pub fn join(&self, rank: usize, ranks: usize, timeout: Duration) -> Order {
        Order::Join { meet: self.clone(), rank, ranks, timeout: Some(timeout) }
    }
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub enum Difference {
    Count,
    /// A count so much larger that another algorithm is chosen.
    Size,
    Type,
    Operator,
    Root,
    Collective,
}

impl Difference {
    pub const ALL: [Self; 6] = [Self::Count, Self::Size, Self::Type, Self::Operator, Self::Root, Self::Collective];
}

/// Something that ordinary host programs do.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub enum Habit {
    /// A handler without `SA_RESTART` keeps interrupting the calling thread.
    Signals,
    DefaultSigpipe,
    Unprivileged,
    DescriptorLimit(u64),
    FileSizeLimit(u64),

    ClosedStreams,
}

pub type Reply = Result<String, Failure>;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Failure {
    kind: String,
    pub rank: Option<usize>,
    pub message: String,
    pub at: SystemTime,
}

impl From<Error> for Failure {
    fn from(error: Error) -> Self {
        let kind = format!("{:?}", error.kind());
        Self { kind, rank: error.rank(), message: error.to_string(), at: SystemTime::now() }
    }
}

impl Failure {
    pub fn has_kind(&self, kind: ErrorKind) -> bool {
        self.kind == format!("{kind:?}")
    }

    #[track_caller]
    pub fn is(self, kind: ErrorKind, words: &str) -> Self {
        assert!(self.has_kind(kind) && self.message.contains(words), "expected {kind:?} and {words:?}: {self:?}");
        self
    }

    #[track_caller]
    pub fn of(self, rank: usize) -> Self {
        let is_named = self.rank == Some(rank) && self.message.contains(&format!("rank {rank} "));
        assert!(is_named, "expected rank {rank}: {self:?}");
        self
    }
}

pub fn encode(message: &impl Serialize) -> String {
    hex::encode(postcard::to_stdvec(message).unwrap())
}

pub fn decode<T: DeserializeOwned>(line: &str) -> T {
    postcard::from_bytes(&hex::decode(line).unwrap()).unwrap()
}
