//! Calls that fail while a stream is held up: when they return, and what the stream does afterwards.

use std::ffi::c_void;
use std::sync::{Arc, Barrier, mpsc};
use std::time::Duration;
use std::{ptr, slice, thread};

use nccl_stub::cudarc::driver::sys::CUstream;
use nccl_stub::cudarc::driver::{CudaStream, result};
use nccl_stub::{Communicator, ErrorKind, Op, Result};

use crate::common::fakes;
use crate::common::gpu::{FAKE_STAGED, ON_GPU, Rig, place};
use crate::graphs::capture;
use crate::shared_gpu::{agree, assert_all, join, threads};
use crate::{assert_sums, on_rigs};

/// In elements of four bytes, enough for a direct send, whose receiver copies from the sender's buffer.
const LEN: usize = 100_000;
pub const PER_THREAD: CUstream = ptr::without_provenance_mut(2);
/// Long enough for a wait to look for failures several times.
const PAUSE: Duration = Duration::from_millis(500);

/// Holds `stream` up until the result is dropped.
pub fn hold_up(stream: CUstream) -> mpsc::Sender<()> {
    unsafe extern "C" fn wait(receiver: *mut c_void) {
        // SAFETY: the box was leaked for this one call.
        let _ = unsafe { Box::from_raw(receiver.cast::<mpsc::Receiver<()>>()) }.recv();
    }
    let (sender, receiver) = mpsc::channel();
    // SAFETY: the function takes that box, and does not call the driver.
    unsafe { result::stream::launch_host_function(stream, wait, Box::into_raw(Box::new(receiver)).cast()) }.unwrap();
    sender
}

fn a_stream_that_comes_long_after_the_failure_stores_all_ones(rig: Rig) {
    let Some(place) = place() else { return rig.run(1, &[("NCCL_STUB_TIMEOUT", "3")]) };
    let (comm, stream) = place.join();
    assert_sums(&comm, &stream);
    let mut data = stream.clone_htod(&[1_u32; 10]).unwrap();
    let held = hold_up(stream.cu_stream());
    comm.all_reduce_in_place(&mut data, Op::Sum).unwrap();
    comm.abort("the test says so");
    thread::sleep(Duration::from_secs(4));
    drop(held);
    assert_all(&stream, &data, u32::MAX);
}
on_rigs!(a_stream_that_comes_long_after_the_failure_stores_all_ones on one GPU);

/// Makes `call` while the stream that carries this thread's copies with host memory is held up.
fn assert_heeds_an_abort(comm: &Communicator, stream: &Arc<CudaStream>, call: impl FnOnce() -> Result<()>) {
    stream.context().bind_to_thread().unwrap();
    let _held = hold_up(PER_THREAD);
    thread::scope(|scope| {
        scope.spawn(|| {
            thread::sleep(PAUSE);
            comm.abort("the test says so");
        });
        assert_eq!(call().unwrap_err().kind(), ErrorKind::Aborted);
    });
}

fn a_host_buffer_that_waits_for_the_scratch_heeds_an_abort(rig: Rig) {
    let Some(place) = place() else { return rig.run(2, &[ON_GPU]) };
    let (comm, stream) = join(&place);
    agree(&comm, &stream);
    match place.rank {
        0 => assert_heeds_an_abort(&comm, &stream, || comm.all_reduce_in_place(&mut vec![1_u32; LEN], Op::Sum)),
        _ => assert!(reduce_on_device(&comm, &stream).is_err()),
    }
}
on_rigs!(a_host_buffer_that_waits_for_the_scratch_heeds_an_abort on one GPU);

fn a_host_buffer_that_waits_for_a_direct_send_heeds_an_abort(rig: Rig) {
    threads(rig, 2, |comm, stream| match comm.rank() {
        0 => assert_heeds_an_abort(&comm, &stream, || comm.recv(&mut vec![0_u32; LEN], 1)),
        _ => assert!(comm.send(&stream.alloc_zeros::<u32>(LEN).unwrap(), 0).is_err()),
    });
}
on_rigs!(a_host_buffer_that_waits_for_a_direct_send_heeds_an_abort on one GPU);

fn reduce_on_device(comm: &Communicator, stream: &Arc<CudaStream>) -> Result<()> {
    comm.all_reduce_in_place(&mut stream.clone_htod(&vec![1_u32; LEN]).unwrap(), Op::Sum)?;
    comm.synchronize()
}

/// Zeros in host memory, with which a copy does not hold its caller.
fn pinned(stream: &Arc<CudaStream>) -> &'static mut [u32] {
    stream.context().bind_to_thread().unwrap();
    // SAFETY: the memory has that length, is filled before it is read, and is never freed.
    unsafe {
        let start = result::malloc_host(4 * LEN, 0).unwrap().cast::<u32>();
        start.write_bytes(0, LEN);
        slice::from_raw_parts_mut(start, LEN)
    }
}

/// Makes `call`, and aborts it when its first copy to or from `buffer` has begun, which then takes a while.
fn abort_in_the_copy(comm: &Communicator, buffer: &mut [u32], call: impl FnOnce(&mut [u32]) -> Result<()>) {
    static MEETING: Barrier = Barrier::new(2);
    extern "C" fn in_the_copy() {
        MEETING.wait();
        MEETING.wait();
        thread::sleep(PAUSE);
    }
    // SAFETY: this is the function's type.
    let before_copy: extern "C" fn(*const u32, extern "C" fn()) =
        unsafe { fakes::function("libcuda.so.1", "fakeCudaBeforeCopy") };
    before_copy(buffer.as_ptr(), in_the_copy);
    thread::scope(|scope| {
        scope.spawn(|| {
            MEETING.wait();
            comm.abort("the test says so");
            MEETING.wait();
        });
        // A call whose last step was that copy may succeed.
        if let Err(error) = call(buffer) {
            assert_eq!(error.kind(), ErrorKind::Aborted, "{error}");
        }
    });
}

#[test]
fn a_call_outlasts_its_copy_from_the_scratch() {
    let Some(place) = place() else { return FAKE_STAGED.run(2, &[ON_GPU]) };
    let (comm, stream) = join(&place);
    agree(&comm, &stream);
    if place.rank == 1 {
        return drop(reduce_on_device(&comm, &stream));
    }
    let sums = pinned(&stream);
    abort_in_the_copy(&comm, sums, |sums| comm.all_reduce(&vec![1_u32; LEN], sums, Op::Sum));
    assert!(sums.iter().all(|&sum| sum == 2));
}

#[test]
fn a_receive_outlasts_its_copy_from_a_direct_send_or_from_its_own_send() {
    for ranks in [1, 2] {
        threads(FAKE_STAGED, ranks, |comm, stream| {
            let data = stream.clone_htod(&vec![7_u32; LEN]).unwrap();
            if comm.rank() == 1 {
                return drop(comm.send(&data, 0));
            }
            let inbox = pinned(&stream);
            abort_in_the_copy(&comm, inbox, |inbox| match ranks {
                1 => comm.group(|group| group.send(&data, 0).and_then(|()| group.recv(inbox, 0))),
                _ => comm.recv(inbox, 1),
            });
            assert!(inbox.iter().all(|&value| value == 7));
        });
    }
}

/// The peer may have passed that meeting, and be reading what this rank filled for it.
#[test]
fn a_graph_leaves_the_scratch_alone_after_a_failed_meeting() {
    let Some(place) = place() else { return FAKE_STAGED.run(2, &[ON_GPU]) };
    let (comm, stream) = join(&place);
    // SAFETY: this test has one stream. cudarc's events would spoil a capture.
    unsafe { stream.context().disable_event_tracking() };
    agree(&comm, &stream);
    if place.rank == 1 {
        return assert!(reduce_on_device(&comm, &stream).is_err());
    }
    let mut data = stream.clone_htod(&vec![5_u32; LEN]).unwrap();
    let graph = capture(&stream, || comm.all_reduce_in_place(&mut data, Op::Sum).unwrap());
    abort_in_the_copy(&comm, &mut vec![1_u32; LEN], |buffer| comm.all_reduce_in_place(buffer, Op::Sum));
    // SAFETY: this is the function's type.
    let scratch: extern "C" fn() -> u64 = unsafe { fakes::function("libcuda.so.1", "fakeCudaLastWritable") };
    let start_of_side = |side: u64| {
        let mut words = [0_u32; 4];
        // SAFETY: the scratch has two sides of that length, and lasts as long as the communicator.
        unsafe { result::memcpy_dtoh_sync(&mut words, scratch() + side * (32 << 20)) }.unwrap();
        words
    };
    let filled = [0, 1].map(start_of_side);
    assert!(filled.contains(&[1; 4]));
    graph.launch().unwrap();
    assert_all(&stream, &data, u32::MAX);
    assert_eq!([0, 1].map(start_of_side), filled);
}
