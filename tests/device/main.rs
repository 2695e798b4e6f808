//! Device buffers: the choice of backend, queued calls, a shared GPU, graphs, faults, kernels as reducers, and cudarc's buffers.
//!
//! Tests run on the fakes. Those whose name starts with `real` run the same ranks on a GPU, and are ignored.
#![cfg(target_os = "linux")]

mod agreement;
mod buffers;
#[path = "../common/mod.rs"]
mod common;
mod faults;
mod graphs;
mod handover;
mod kernel;
mod queued;
mod shared_gpu;
mod staging;
mod stalls;
mod unruly;

use std::sync::Arc;

use nccl_stub::cudarc::driver::CudaStream;
use nccl_stub::{Communicator, Error, ErrorKind, Op};

/// Returns when the test writes to or closes this rank's input, which it does to each rank in turn.
fn idle() {
    std::io::stdin().read_line(&mut String::new()).unwrap();
}

/// Checks that the communicator works, on device buffers.
#[track_caller]
fn assert_sums(comm: &Communicator, stream: &Arc<CudaStream>) {
    let mut data = stream.clone_htod(&[comm.rank() as i64 + 1; 100]).unwrap();
    comm.all_reduce_in_place(&mut data, Op::Sum).unwrap();
    comm.synchronize().unwrap();
    assert_eq!(stream.clone_dtoh(&data).unwrap(), [(1..=comm.ranks() as i64).sum::<i64>(); 100]);
}

/// Enqueues an all-reduce and waits for it.
fn reduce_and_wait(comm: &Communicator, stream: &Arc<CudaStream>) -> nccl_stub::Result<()> {
    comm.all_reduce_in_place(&mut stream.alloc_zeros::<f32>(1000).unwrap(), Op::Sum)?;
    comm.synchronize()
}

#[track_caller]
fn assert_blames(error: &Error, kind: ErrorKind, rank: usize, words: &[&str]) {
    assert_eq!((error.kind(), error.rank()), (kind, Some(rank)), "{error}");
    assert!(words.iter().all(|word| error.to_string().contains(word)), "{error}");
}

/// Makes one test for each rig from a function that takes one.
#[macro_export]
macro_rules! on_rigs {
    ($case:ident: $($(#[$attribute:meta])? $name:ident $rig:ident),*) => {
        mod $case {
            $(#[test] $(#[$attribute])? fn $name() { super::$case($crate::common::gpu::$rig) })*
        }
    };
    ($case:ident on NCCL) => {
        $crate::on_rigs!($case: fake FAKE_NCCL, #[ignore = "needs a GPU and NCCL"] real REAL_NCCL);
    };
    ($case:ident on one GPU) => {
        $crate::on_rigs!($case: fake FAKE_STAGED, #[ignore = "needs a GPU"] real REAL_STAGED);
    };
    ($case:ident on both backends) => {
        $crate::on_rigs!($case: fake_nccl FAKE_NCCL, fake_staged FAKE_STAGED,
            #[ignore = "needs a GPU and NCCL"] real_nccl REAL_NCCL, #[ignore = "needs a GPU"] real_staged REAL_STAGED);
    };
}
