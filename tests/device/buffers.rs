//! Buffers and streams as callers really have them.

use std::ffi::c_void;
use std::thread;

use nccl_stub::cudarc::driver::{CudaContext, result, sys};
use nccl_stub::{Config, ErrorKind, NcclStub, Op};

use crate::common::gpu::{FAKE_NCCL, FAKE_STAGED, Rig, new_stream, place};
use crate::{assert_blames, assert_sums, on_rigs, reduce_and_wait};

fn calls_follow_their_streams_from_any_thread(rig: Rig) {
    let Some(place) = place() else {
        return rig.run(2, &[("FAKE_CUDA_DELAY_US", "300"), ("FAKE_NCCL_JITTER_US", "2000")]);
    };
    let (comm, stream) = place.join();
    let other = stream.context().new_stream().unwrap();
    for stream in [&stream, &stream.context().default_stream()] {
        let input = stream.clone_htod(&[1, 2, 3, 4]).unwrap();
        let mut output = stream.clone_htod(&[9; 4]).unwrap();
        let on_a_bare_thread = || {
            comm.all_reduce(&input.slice(1..3), &mut output.slice_mut(2..), Op::Sum).unwrap();
            comm.all_reduce_in_place(&mut output, Op::Sum).unwrap();
        };
        thread::scope(|scope| drop(scope.spawn(on_a_bare_thread)));
        drop(input);
        // Only cudarc's record of the buffer's last use orders this read after the calls.
        assert_eq!(other.clone_dtoh(&output).unwrap(), [18, 18, 8, 12]);
        comm.synchronize().unwrap();
    }
    let leaves_no_context = || comm.synchronize().map(|()| result::ctx::get_current().unwrap().is_none());
    reduce_and_wait(&comm, &stream).unwrap();
    assert!(thread::scope(|scope| scope.spawn(leaves_no_context).join().unwrap().unwrap()));
}
on_rigs!(calls_follow_their_streams_from_any_thread on both backends);

fn a_send_to_self_follows_the_streams_of_both_buffers(rig: Rig) {
    let Some(place) = place() else { return rig.run(1, &[("FAKE_CUDA_DELAY_US", "20000")]) };
    let (comm, stream) = place.join();
    let other = stream.context().new_stream().unwrap();
    let source = stream.clone_htod(&[7u8; 4]).unwrap();
    let mut on_device = other.alloc_zeros::<u8>(4).unwrap();
    let [mut first, mut second] = [(); 2].map(|()| stream.clone_htod(&[0u8; 4]).unwrap());
    let mut on_host = [0u8; 4];
    // Each outbox is filled only after other work on its stream.
    let fill = |outbox: &mut _| {
        for _ in 0..5 {
            stream.memcpy_dtod(&source, outbox).unwrap();
        }
    };
    let delay = || fill(&mut stream.alloc_zeros::<u8>(4).unwrap());
    delay();
    fill(&mut first);
    comm.group(|group| group.send(&first, 0).and_then(|()| group.recv(&mut on_host, 0))).unwrap();
    assert_eq!(on_host, [7; 4]);
    delay();
    fill(&mut second);
    comm.group(|group| group.send(&second, 0).and_then(|()| group.recv(&mut on_device, 0))).unwrap();
    assert_eq!(other.clone_dtoh(&on_device).unwrap(), [7; 4]);
}
on_rigs!(a_send_to_self_follows_the_streams_of_both_buffers: fake FAKE_STAGED);

fn a_group_of_the_stub_cannot_hold_a_call_back(rig: Rig) {
    let Some(place) = place() else { return rig.run(2, &[]) };
    let (comm, stream) = place.join();
    let stub = NcclStub::new(&Config::new()).unwrap();
    stub.group_start().unwrap();
    assert_eq!(reduce_and_wait(&comm, &stream).unwrap_err().kind(), ErrorKind::InvalidArgument);
    let _ = stub.group_end().unwrap();
    assert_sums(&comm, &stream);
}
on_rigs!(a_group_of_the_stub_cannot_hold_a_call_back on NCCL);

fn host_and_device_buffers_mix(rig: Rig) {
    let Some(place) = place() else { return rig.run(2, &[]) };
    let (comm, stream) = place.join();
    let peer = 1 - place.rank;
    let mut total = stream.alloc_zeros::<u32>(2).unwrap();
    let mut inbox = stream.alloc_zeros::<u32>(2).unwrap();
    let mut note = [0];
    let outbox = stream.clone_htod(&[place.rank as u32; 2]).unwrap();
    let own_note = [place.rank];
    let mut flags = inbox.clone();
    stream.memcpy_htod(&[1 << place.rank; 2], &mut flags).unwrap();
    comm.group(|group| {
        group.send(&outbox, peer)?;
        group.send(&own_note, peer)?;
        group.all_reduce(&[5, 6], &mut total, Op::Sum)?;
        group.all_reduce_in_place(&mut flags, Op::BitOr)?;
        group.recv(&mut inbox, peer)?;
        group.recv(&mut note, peer)
    })
    .unwrap();
    comm.synchronize().unwrap();
    assert_eq!(note, [peer]);
    assert_eq!(
        [total, flags, inbox].map(|buffer| stream.clone_dtoh(&buffer).unwrap()),
        [[10, 12], [3; 2], [peer as u32; 2]]
    );
}
on_rigs!(host_and_device_buffers_mix on both backends);

#[test]
fn buffers_of_another_device_are_refused() {
    let Some(place) = place() else {
        FAKE_NCCL.run(1, &[]);
        FAKE_STAGED.run(1, &[]);
        return;
    };
    let (comm, stream) = place.join();
    for foreign in [new_stream(1), CudaContext::new(1).unwrap().default_stream()] {
        let error = reduce_and_wait(&comm, &foreign).unwrap_err();
        assert!(error.kind() == ErrorKind::InvalidArgument && error.to_string().contains("device 0"), "{error}");
    }
    assert_sums(&comm, &stream);
}

#[test]
fn a_stream_that_is_stuck_for_good_blocks_neither_the_call_nor_the_drop() {
    unsafe extern "C" fn never_return(_: *mut c_void) {
        loop {
            thread::park();
        }
    }
    let Some(place) = place() else {
        let jobs = [FAKE_NCCL, FAKE_STAGED].map(|rig| rig.spawn(1, |_, command| command.env("NCCL_STUB_TIMEOUT", "1")));
        for job in jobs {
            crate::common::gpu::succeed(job);
        }
        return;
    };
    let (comm, stream) = place.join();
    // SAFETY: the function takes no data.
    unsafe { sys::cuLaunchHostFunc(stream.cu_stream(), Some(never_return), std::ptr::null_mut()) }.result().unwrap();
    assert_blames(&reduce_and_wait(&comm, &stream).unwrap_err(), ErrorKind::Timeout, 0, &["all_reduce", "CUDA stream"]);
}
