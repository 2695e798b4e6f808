//! Collectives, sends and receives, as work on a stream.
//!
//! No operation ends before all its peers have begun theirs, which is the least that NCCL promises.

use std::mem;
use std::sync::{Arc, OnceLock};

use crate::comm::{COLLECTIVES, Comm};
use crate::control::refuse;
use crate::mesh::Tag;
use crate::{INVALID_ARGUMENT, INVALID_USAGE, Status, arithmetic, cuda};

/// The channel of a send's data.
const DATA: u64 = 1;
/// The channel on which a receive tells its sender that it has begun.
const READY: u64 = 2;

#[derive(Clone, Copy, PartialEq)]
pub enum Kind {
    AllReduce,
    Reduce,
    ReduceScatter,
    Broadcast,
    AllGather,
    AllToAll,
    Gather,
    Scatter,
    Send,
    Recv,
}
use Kind::*;

/// The factor of a pre-multiplied sum.
#[derive(Clone)]
pub enum Scalar {
    Copied(Vec<u8>),
    /// The address of a factor that is read when the operation runs.
    At(usize),
}

/// A call's arguments. `root` is the peer of a send or receive.
pub struct Operation {
    pub kind: Kind,
    /// The addresses of the input and the output.
    pub buffers: [usize; 2],
    pub count: usize,
    pub data_type: i32,
    pub op: i32,
    pub root: i32,
    pub stream: usize,
    pub scalar: Option<Scalar>,
}

impl Operation {
    pub fn checked(mut self, comm: &Comm) -> Status<Self> {
        self.scalar = comm.scalars.lock().unwrap().get(&self.op).cloned();
        let has_fp8 = std::env::var("FAKE_CUDA_MAJOR").map_or(true, |major| major.parse::<u32>().unwrap() >= 9);
        let types = if crate::control::version() < 22400 || self.reduces() && !has_fp8 { 0..10 } else { 0..12 };
        // NCCL has no kernel that scales fp8 for a single rank.
        let operators = if comm.ranks == 1 && self.data_type >= 10 { 0..4 } else { 0..5 };
        let is_operator = operators.contains(&self.op) || self.scalar.is_some();
        if !types.contains(&self.data_type) || !is_operator || !(0..comm.ranks as i32).contains(&self.root) {
            return refuse(INVALID_ARGUMENT, "invalid type, operator or root");
        }
        Ok(self)
    }

    fn reduces(&self) -> bool {
        matches!(self.kind, AllReduce | Reduce | ReduceScatter)
    }

    fn len(&self) -> usize {
        self.count * arithmetic::size(self.data_type)
    }

    /// What must agree between ranks for the operation to end.
    fn header(&self) -> Vec<u8> {
        [self.kind as usize, self.len(), self.root as usize].map(usize::to_ne_bytes).concat()
    }

    /// What this rank gives to `peer`.
    fn block_for(&self, comm: &Comm, peer: usize) -> Vec<u8> {
        let root = self.root as usize;
        let len = self.len();
        let block = match self.kind {
            Reduce | Gather if peer != root => return Vec::new(),
            Broadcast | Scatter if comm.rank != root => return Vec::new(),
            ReduceScatter | AllToAll | Scatter => cuda::read(self.buffers[0] + peer * len, len),
            _ => cuda::read(self.buffers[0], len),
        };
        let scalar = self.scalar.clone().map(|scalar| match scalar {
            Scalar::Copied(bytes) => bytes,
            Scalar::At(address) => cuda::read(address, arithmetic::size(self.data_type)),
        });
        arithmetic::prepare(block, self.data_type, self.op, scalar.as_deref(), comm.ranks)
    }

    fn begin(&self, comm: &Comm, tag: Tag) {
        let peer = self.root as usize;
        match self.kind {
            Send => comm.mesh.post(peer, tag, &self.block_for(comm, peer)),
            Recv => comm.mesh.post(peer, tag, &[]),
            _ => {
                for peer in 0..comm.ranks {
                    comm.mesh.post(peer, tag, &[self.header(), self.block_for(comm, peer)].concat());
                }
            }
        }
    }

    /// Waits for the peers' messages, and writes the result. Like NCCL, it hangs if the peers' calls differ.
    /// Returns `None` if the communicator was aborted first.
    fn end(&self, comm: &Comm, tag: Tag) -> Option<()> {
        let mesh = &comm.mesh;
        let peer = self.root as usize;
        let header = self.header();
        let result = match self.kind {
            Send => mesh.take(peer, Tag { channel: READY, ..tag })?,
            Recv => {
                let block = mesh.take(peer, Tag { channel: DATA, ..tag })?;
                if block.len() != self.len() {
                    return mesh.hang();
                }
                block
            }
            _ => {
                let mut blocks = Vec::new();
                for peer in 0..comm.ranks {
                    let message = mesh.take(peer, tag)?;
                    let Some(block) = message.strip_prefix(&*header) else { return mesh.hang() };
                    blocks.push(block.to_vec());
                }
                if self.reduces() { arithmetic::reduce(&blocks, self.data_type, self.op) } else { blocks.concat() }
            }
        };
        if !result.is_empty() {
            cuda::write(self.buffers[1], &result);
        }
        Some(())
    }
}

/// Puts a group's operations on their streams. They run as one, after the communicator's earlier ones.
pub fn launch(comm: Arc<Comm>, mut operations: Vec<Operation>) -> Status {
    let to_self = |kind| operations.iter().filter(|o| o.kind == kind && o.root as usize == comm.rank).count();
    if to_self(Send) != to_self(Recv) {
        return refuse(INVALID_USAGE, "a send to self needs its receive in the same group");
    }
    operations.retain(|operation| operation.count > 0 || matches!(operation.kind, Send | Recv));
    let Some(stream) = operations.first().map(|first| first.stream) else { return Ok(()) };
    if cuda::is_capturing(comm.device, stream)? {
        let device = comm.device;
        return cuda::launch(device, stream, Box::new(move || run(&comm, &operations)));
    }
    let ended = Arc::new(OnceLock::new());
    let mut awaited = vec![mem::replace(&mut *comm.idle.lock().unwrap(), ended.clone())];
    let mut other_streams: Vec<_> = operations.iter().map(|o| o.stream).filter(|&other| other != stream).collect();
    other_streams.sort_unstable();
    other_streams.dedup();
    for other in other_streams {
        let reached = Arc::new(OnceLock::new());
        let ended = ended.clone();
        awaited.push(reached.clone());
        let meet = move || {
            reached.get_or_init(|| ());
            ended.wait();
        };
        cuda::launch(comm.device, other, Box::new(meet))?;
    }
    let device = comm.device;
    let work = move || {
        for mark in &awaited {
            mark.wait();
        }
        run(&comm, &operations);
        ended.get_or_init(|| ());
    };
    cuda::launch(device, stream, Box::new(work))
}

/// Operations are matched in the order in which they run, which is all that a replay can go by.
fn run(comm: &Comm, operations: &[Operation]) {
    let tag = |operation: &Operation| match operation.kind {
        Send => comm.tag(DATA, operation.root as usize),
        Recv => comm.tag(READY, operation.root as usize),
        _ => comm.tag(COLLECTIVES, 0),
    };
    let tagged: Vec<_> = operations.iter().map(|operation| (tag(operation), operation)).collect();
    if comm.mesh.is_closed() {
        return;
    }
    for &(tag, operation) in &tagged {
        operation.begin(comm, tag);
    }
    for &(tag, operation) in &tagged {
        let ended = operation.end(comm, tag);
        if ended.is_none() {
            return;
        }
    }
}
