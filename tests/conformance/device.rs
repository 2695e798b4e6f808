//! The suite on device buffers: through NCCL, staged and on a shared GPU, on the fakes and on a real GPU.

use std::sync::Arc;
use std::thread;

use nccl_stub::cudarc::driver::{CudaSlice, CudaStream, DevicePtr};
use nccl_stub::{Communicator, Config, DataType, RawBuffer, RawBufferMut};

use crate::common::fakes;
use crate::common::gpu::{FAKE_NCCL, FAKE_STAGED, ON_GPU, REAL_NCCL, REAL_STAGED, Rig, new_stream, place, succeed};
use crate::memory::Memory;
use crate::suite::{self, Effort};

struct Gpu(Arc<CudaStream>);

impl Gpu {
    fn address(&self, buffer: &CudaSlice<u8>) -> u64 {
        buffer.device_ptr(&self.0).0
    }
}

impl Memory for Gpu {
    type Bytes = CudaSlice<u8>;

    fn upload(&self, bytes: &[u8]) -> CudaSlice<u8> {
        if bytes.is_empty() { self.0.null() } else { self.0.clone_htod(bytes) }.unwrap()
    }

    fn download(&self, buffer: &CudaSlice<u8>) -> Vec<u8> {
        if buffer.is_empty() { Vec::new() } else { self.0.clone_dtoh(buffer).unwrap() }
    }

    fn raw<'a>(&self, buffer: &'a CudaSlice<u8>, data_type: DataType) -> RawBuffer<'a> {
        // SAFETY: the buffer is borrowed, and is used and freed on this one stream.
        unsafe { RawBuffer::device(data_type, self.address(buffer), buffer.len(), self.0.cu_stream().cast()) }.unwrap()
    }

    fn raw_mut<'a>(&self, buffer: &'a mut CudaSlice<u8>, data_type: DataType) -> RawBufferMut<'a> {
        // SAFETY: as above.
        unsafe { RawBufferMut::device(data_type, self.address(buffer), buffer.len(), self.0.cu_stream().cast()) }
            .unwrap()
    }
}

/// In a child process, runs the suite and says so.
fn is_rank(rig: Rig, block_bytes: usize) -> bool {
    let Some(place) = place() else { return false };
    let (comm, stream) = place.join();
    assert_eq!(comm.backend(), rig.backend, "{}", comm.backend_reason());
    suite::run(&comm, &Gpu(stream), Effort { scenarios: 120 / place.ranks as u32, block_bytes });
    drop(comm);
    if rig == FAKE_STAGED && std::env::var(ON_GPU.0).is_ok_and(|from| from == ON_GPU.1) {
        assert_kernels_ran();
    }
    if rig == FAKE_NCCL {
        assert!(fakes::nccl_count("ncclAllReduce") > 0);
        let misuses = ["early use", "use after free", "ncclCommAbort"].map(fakes::nccl_count);
        assert_eq!(misuses, [0; 3]);
    }
    true
}

fn assert_kernels_ran() {
    // SAFETY: this is the function's type.
    let launches: extern "C" fn() -> usize = unsafe { fakes::function("libcuda.so.1", "fakeCudaLaunches") };
    assert!(launches() > 100);
}

/// Runs the suite on worlds of threads, in one child process.
fn run_threads(rig: Rig, worlds: &[usize], block_bytes: usize) {
    if place().is_none() {
        return rig.run(1, &[]);
    }
    for &ranks in worlds {
        let effort = Effort { scenarios: 120 / ranks as u32, block_bytes };
        let rank = |comm: Communicator| suite::run(&comm, &Gpu(new_stream(0)), effort);
        let comms = Communicator::local(ranks, Config::new().device(0)).unwrap();
        thread::scope(|scope| {
            for comm in comms {
                scope.spawn(|| rank(comm));
            }
        });
    }
    if !rig.is_real {
        assert_kernels_ran();
    }
}

/// Two ranks queue their calls, and one blocks in them.
fn run_mixed(rig: Rig) {
    succeed(rig.spawn(3, |rank, command| command.envs((rank == 1).then_some(("NCCL_STUB_STAGING", "blocking")))));
}

#[test]
fn fake_nccl_conforms() {
    if !is_rank(FAKE_NCCL, 50_000) {
        for ranks in [1, 2, 3, 5, 7] {
            FAKE_NCCL.run(ranks, &[]);
        }
    }
}

#[test]
fn an_old_and_slow_fake_nccl_conforms() {
    if !is_rank(FAKE_NCCL, 20_000) {
        let folder = tempfile::tempdir().unwrap();
        let library = folder.path().join("libnccl.so.2");
        fakes::nccl_without(&["ncclAlltoAll", "ncclGather", "ncclScatter", "ncclCommSplit"], &library);
        let age = [("FAKE_NCCL_VERSION", "21602"), ("FAKE_CUDA_MAJOR", "8"), ("FAKE_NCCL_JITTER_US", "1000")];
        succeed(FAKE_NCCL.spawn(3, |_, command| command.envs(age).env("NCCL_STUB_LIBRARY", &library)));
    }
}

#[test]
fn staged_buffers_conform() {
    if !is_rank(FAKE_STAGED, 600_000) {
        FAKE_STAGED.run(1, &[]);
        FAKE_STAGED.run(2, &[("FAKE_CUDA_DELAY_US", "100")]);
        run_mixed(FAKE_STAGED);
        // Past three ranks, TCP takes the tree algorithms.
        FAKE_STAGED.run(4, &[("NCCL_STUB_TRANSPORT", "tcp")]);
    }
}

#[test]
fn processes_on_one_gpu_conform() {
    if !is_rank(FAKE_STAGED, 20_000) {
        for ranks in [2, 3] {
            FAKE_STAGED.run(ranks, &[ON_GPU]);
        }
    }
}

#[test]
fn threads_on_one_gpu_conform() {
    run_threads(FAKE_STAGED, &[2, 7], 20_000);
}

#[test]
#[ignore = "needs a GPU"]
fn real_processes_on_one_gpu_conform() {
    if !is_rank(REAL_STAGED, 600_000) {
        for ranks in [2, 3, 5] {
            REAL_STAGED.run(ranks, &[ON_GPU]);
        }
    }
}

#[test]
#[ignore = "needs a GPU"]
fn real_threads_on_one_gpu_conform() {
    run_threads(REAL_STAGED, &[2, 3, 8], 600_000);
}

#[test]
#[ignore = "needs a GPU and NCCL"]
fn real_nccl_conforms() {
    if !is_rank(REAL_NCCL, 600_000) {
        for ranks in [1, 2, 3] {
            REAL_NCCL.run(ranks, &[]);
        }
    }
}

#[test]
#[ignore = "needs a GPU"]
fn real_staged_buffers_conform() {
    if !is_rank(REAL_STAGED, 600_000) {
        for ranks in [2, 3] {
            REAL_STAGED.run(ranks, &[]);
        }
        run_mixed(REAL_STAGED);
    }
}
