//! A steady-state all-reduce allocates nothing.

use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::Cell;

use nccl_stub::{Config, Op};

use crate::cpu::WORLDS;

thread_local!(static ALLOCATIONS: Cell<usize> = const { Cell::new(0) });

struct Counting;

// SAFETY: every call goes to the system's allocator as it is.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        ALLOCATIONS.set(ALLOCATIONS.get() + 1);
        // SAFETY: the contract is the same.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, start: *mut u8, layout: Layout) {
        // SAFETY: the contract is the same.
        unsafe { System.dealloc(start, layout) }
    }
}

#[global_allocator]
static ALLOCATOR: Counting = Counting;

#[test]
fn a_repeated_all_reduce_allocates_nothing() {
    for (world, ranks) in WORLDS.into_iter().flat_map(|world| [2, 3, 9].map(|ranks| (world, ranks))) {
        world.run(ranks, Config::new(), |comm| {
            let send = vec![1.0f32; 100_000];
            let mut recv = vec![0.0; 100_000];
            let mut calls = 0;
            let mut pass = || {
                for len in [2, 3000, send.len()] {
                    comm.all_reduce(&send[..len], &mut recv[..len], Op::Avg).unwrap();
                    comm.all_reduce_in_place(&mut recv[..len], Op::Max).unwrap();
                    comm.all_reduce_in_place(&mut recv[..len], |_: &mut [f32], _: &[f32]| calls += 1).unwrap();
                }
                ALLOCATIONS.get()
            };
            let warm = pass();
            let later = pass().max(pass());
            // A peer that leaves early would be news, and reading the news may allocate.
            comm.barrier().unwrap();
            assert_eq!(later, warm, "{world:?}, {ranks} ranks");
        });
    }
}
