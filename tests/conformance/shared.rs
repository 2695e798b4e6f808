//! The suite on shared buffers, and what only they promise.

use std::collections::HashMap;
use std::ops::Range;
use std::sync::{Mutex, mpsc};
use std::time::Duration;
use std::{ptr, slice, thread};

use nccl_stub::{Communicator, Config, DataType, ErrorKind, Op, RawBuffer, RawBufferMut, SharedBuffer};

use crate::common::process::DEADLINE;
use crate::cpu::{WORLDS, World};
use crate::memory::{Host, Memory};
use crate::reference::mix;
use crate::suite::{self, Effort};

const ARENA: usize = 12 << 20;
/// Fills a vector whose contents have moved, to tell it from a later one at the same address.
const MOVED: u8 = 0xd3;

/// Moves all but the shortest buffers that are given to collectives to the next free part of one shared buffer.
pub struct Arena {
    /// Ranks differ in where their parts lie.
    gap: usize,
    start: usize,
    /// The end of the last part, and the part that each vector has moved to.
    parts: Mutex<(usize, HashMap<usize, Range<usize>>)>,
    _memory: SharedBuffer<u8>,
}

impl Arena {
    pub fn new(comm: &Communicator) -> Self {
        let mut memory = comm.alloc_shared::<u8>(ARENA + comm.rank()).unwrap();
        Self {
            gap: 8 * comm.rank(),
            start: memory.as_mut_ptr().expose_provenance(),
            parts: Mutex::default(),
            _memory: memory,
        }
    }

    fn part<'a>(&self, part: Range<usize>) -> &'a mut [u8] {
        // SAFETY: the part lies in the buffer, which outlasts the suite. A case has too few parts to wrap onto its own.
        unsafe { slice::from_raw_parts_mut(ptr::with_exposed_provenance_mut(self.start + part.start), part.len()) }
    }

    fn place<'a>(&self, buffer: &Vec<u8>) -> &'a mut [u8] {
        let contents = self.download(buffer);
        let (end, parts) = &mut *self.parts.lock().unwrap();
        let start = self.gap + if *end + self.gap + buffer.len() > ARENA { 0 } else { *end };
        *end = (start + buffer.len()).next_multiple_of(8);
        parts.insert(buffer.as_ptr().addr(), start..start + buffer.len());
        let part = self.part(start..start + buffer.len());
        part.copy_from_slice(&contents);
        part
    }
}

impl Memory for Arena {
    type Bytes = Vec<u8>;

    fn upload(&self, bytes: &[u8]) -> Vec<u8> {
        bytes.to_vec()
    }

    fn download(&self, buffer: &Vec<u8>) -> Vec<u8> {
        let part = self.parts.lock().unwrap().1.get(&buffer.as_ptr().addr()).cloned();
        let part = part.filter(|part| *buffer == vec![MOVED; part.len()]);
        part.map_or_else(|| buffer.clone(), |part| self.part(part).to_vec())
    }

    fn raw<'a>(&self, buffer: &'a Vec<u8>, data_type: DataType) -> RawBuffer<'a> {
        RawBuffer::new(data_type, self.place(buffer)).unwrap()
    }

    fn raw_mut<'a>(&self, buffer: &'a mut Vec<u8>, data_type: DataType) -> RawBufferMut<'a> {
        if buffer.len() < 64 {
            return Host.raw_mut(buffer, data_type);
        }
        let part = self.place(buffer);
        buffer.fill(MOVED);
        RawBufferMut::new(data_type, part).unwrap()
    }
}

#[test]
fn shared_buffers_conform() {
    for ranks in [2, 3, 4, 11] {
        let effort = Effort { scenarios: 200 / ranks as u32, block_bytes: (900_000 / ranks).min(300_000) };
        World::Shm.run(ranks, Config::new(), |comm| suite::run(comm, &Arena::new(comm), effort));
    }
}

#[test]
fn ranks_may_mix_shared_and_ordinary_buffers_and_get_the_same_bits() {
    const LEN: usize = 30_003;
    for world in WORLDS {
        let results = world.run(3, Config::new(), |comm| {
            let input: Vec<_> = (0..LEN).map(|index| mix(1, comm.rank(), index) as i32 as f32 / 7.0).collect();
            let mut first = comm.alloc_shared(LEN).unwrap();
            let mut second = comm.alloc_shared(LEN).unwrap();
            let mut own = input.clone();
            // Each rank's choice of buffer, in every combination.
            Vec::from_iter((0..27).map(|choices: usize| {
                let buffers = [&mut own[..], &mut first, &mut second];
                let buffer = buffers.into_iter().nth(choices / 3usize.pow(comm.rank() as u32) % 3).unwrap();
                buffer.copy_from_slice(&input);
                comm.all_reduce_in_place(buffer, Op::Avg).unwrap();
                buffer.to_vec()
            }))
        });
        assert!(results.iter().flatten().all(|result| *result == results[0][0]), "{world:?}");
    }
}

#[test]
fn too_large_an_allocation_is_an_error_on_every_rank_and_spoils_nothing() {
    let buffers = World::Shm.run(3, Config::new(), |comm| {
        for len in [1 << 47, usize::MAX] {
            let error = comm.alloc_shared::<u64>(if comm.rank() == 1 { len } else { 1 }).unwrap_err();
            assert_eq!((error.kind(), error.rank()), (ErrorKind::System, Some(1)), "{error}");
        }
        assert!(comm.alloc_shared::<u8>(0).unwrap().is_empty());
        let mut buffer = comm.alloc_shared(10_000).unwrap();
        buffer.fill(1u32);
        comm.all_reduce_in_place(&mut buffer, Op::Sum).unwrap();
        buffer
    });
    // The buffers outlive their communicators.
    assert!(buffers.iter().all(|buffer| buffer[..] == [3; 10_000]));
}

#[test]
fn a_thread_that_is_held_up_past_the_timeout_touches_no_buffer_afterwards() {
    let comms = Communicator::local(2, Config::new().timeout(Duration::from_millis(300))).unwrap();
    let (release, gate) = mpsc::channel::<()>();
    thread::scope(|scope| {
        let late = scope.spawn(|| {
            let gate = gate;
            comms[1].all_reduce_in_place(&mut vec![1u64; 50_000], |total: &mut [u64], _: &[u64]| {
                let _ = gate.recv_timeout(DEADLINE);
                total.fill(2);
            })
        });
        let mut buffer = vec![1u64; 50_000];
        let error = comms[0].all_reduce_in_place(&mut buffer, |_: &mut [u64], _: &[u64]| ()).unwrap_err();
        assert_eq!((error.kind(), error.rank()), (ErrorKind::Timeout, Some(1)), "{error}");
        buffer.fill(7);
        drop(release);
        assert!(late.join().unwrap().is_err() && buffer == [7; 50_000]);
    });
}
