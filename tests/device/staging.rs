//! What staging leaves after a failure, and the calls that do not fit the pinned memory in any fixed order.

use std::{env, io, ptr};

use nccl_stub::abi::{NcclId, RawStream, RedOp};
use nccl_stub::cudarc::driver::DevicePtr;
use nccl_stub::{Config, DataType, ErrorKind, NcclStub, Op};

use crate::common::fakes;
use crate::common::gpu::{FAKE_STAGED, Rig, new_stream, place, succeed};
use crate::{assert_sums, on_rigs};

/// In elements of four bytes, more than the pinned memory holds.
const LONG: usize = 2_200_001;

fn a_failed_call_leaves_all_ones_and_spares_its_inputs(rig: Rig) {
    let Some(place) = place() else {
        // From 1 GB, nothing here stays on the GPU.
        for (staging, from) in [("auto", "0"), ("blocking", "0"), ("auto", "1000000000"), ("blocking", "1000000000")] {
            let variables = [("NCCL_STUB_STAGING", staging), ("NCCL_STUB_ON_GPU_FROM", from)];
            rig.run(2, &variables);
        }
        return;
    };
    let (comm, stream) = place.join();
    let input = stream.clone_htod(&vec![1_u32; LONG]).unwrap();
    let mut sums = stream.alloc_zeros::<u32>(LONG).unwrap();
    let mut gathered = stream.clone_htod(&[2_u32; 10]).unwrap();
    let mut broadcast = stream.clone_htod(&[3_u32; 10]).unwrap();
    let mut inbox = stream.alloc_zeros::<u32>(10).unwrap();
    comm.all_reduce(&input, &mut sums, Op::Sum).unwrap();
    assert_sums(&comm, &stream);
    if place.rank == 1 {
        return assert!(comm.barrier().is_err());
    }
    let called = comm.group(|group| {
        group.all_reduce(&input, &mut sums, Op::Sum)?;
        group.all_gather_in_place(&mut gathered)?;
        group.broadcast_in_place(&mut broadcast, 0)?;
        group.recv(&mut inbox, 1)
    });
    assert_eq!(called.is_err(), env::var("NCCL_STUB_STAGING").unwrap() == "blocking");
    assert!(stream.clone_dtoh(&sums).unwrap().iter().all(|&sum| sum == u32::MAX));
    assert!(stream.clone_dtoh(&input).unwrap().iter().all(|&value| value == 1));
    assert_eq!(stream.clone_dtoh(&gathered).unwrap(), [[2; 5], [u32::MAX; 5]].concat());
    assert_eq!(stream.clone_dtoh(&broadcast).unwrap(), [3; 10]);
    assert_eq!(stream.clone_dtoh(&inbox).unwrap(), [u32::MAX; 10]);
    assert_eq!(comm.synchronize().unwrap_err().kind(), ErrorKind::Mismatch);
}
on_rigs!(a_failed_call_leaves_all_ones_and_spares_its_inputs on one GPU);

/// Only two of the three ranks know of the long block. One of them queues its call, and the other blocks.
#[test]
fn a_lopsided_all_to_all_stays_within_the_pinned_memory() {
    let Some(place) = place() else {
        let staging = |rank| ["auto", "blocking", "auto"][rank];
        return succeed(FAKE_STAGED.spawn(3, |rank, command| command.env("NCCL_STUB_STAGING", staging(rank))));
    };
    let (comm, stream) = place.join();
    let count = |from: usize, to: usize| if [from, to] == [0, 1] { LONG } else { 1 };
    let block = |from: usize, to: usize| (0..count(from, to)).map(move |index| (9 * index + 3 * from + to) as u32);
    let sent = [0, 1, 2].map(|to| count(place.rank, to));
    let received = [0, 1, 2].map(|from| count(from, place.rank));
    let starts = |counts: [usize; 3]| [0, counts[0], counts[0] + counts[1]];
    let input = stream.clone_htod(&Vec::from_iter((0..3).flat_map(|to| block(place.rank, to)))).unwrap();
    let mut output = stream.alloc_zeros::<u32>(received.iter().sum()).unwrap();
    comm.all_to_all_v(&input, &sent, &starts(sent), &mut output, &received, &starts(received)).unwrap();
    comm.synchronize().unwrap();
    assert!(stream.clone_dtoh(&output).unwrap().into_iter().eq((0..3).flat_map(|from| block(from, place.rank))));
    // SAFETY: this is the function's type.
    let bytes: extern "C" fn(bool) -> usize = unsafe { fakes::function("libcuda.so.1", "fakeCudaBytes") };
    assert_eq!(bytes(true), 8 << 20);
}

/// Such ranks have not agreed to cut their calls.
fn ranks_that_join_before_they_load_cuda_stay_within_the_pinned_memory(rig: Rig) {
    let Some(place) = place() else {
        let mut ranks = rig.spawn(2, |_, command| command);
        let id = ranks[0].expect("id");
        ranks[1].tell(&id);
        return succeed(ranks);
    };
    let stub = NcclStub::new(&Config::new()).unwrap();
    let id: NcclId = if place.rank == 0 {
        let id = stub.get_unique_id().unwrap();
        println!("id {}", serde_json::to_string(&id).unwrap());
        id
    } else {
        serde_json::from_str(&io::stdin().lines().next().unwrap().unwrap()).unwrap()
    };
    let comm = stub.comm_init_rank(2, &id, place.rank).unwrap();
    let stream = new_stream(0);
    let on_stream = RawStream(stream.cu_stream().cast());
    for len in [LONG, 10, 2 * LONG] {
        let data = stream.clone_htod(&Vec::from_iter(0..len as u32)).unwrap();
        let buffer = ptr::with_exposed_provenance_mut(data.device_ptr(&stream).0 as usize);
        // SAFETY: the buffer has that length, and is used and freed on this one stream.
        unsafe {
            let _ = stub.all_reduce(buffer, buffer, len, DataType::U32, RedOp::SUM, &comm, on_stream).unwrap();
            let _ = match place.rank {
                0 => stub.send(buffer, len, DataType::U32, 1, &comm, on_stream).unwrap(),
                _ => stub.recv(buffer, len, DataType::U32, 0, &comm, on_stream).unwrap(),
            };
        }
        assert!(stream.clone_dtoh(&data).unwrap().into_iter().eq((0..len as u32).map(|index| 2 * index)));
    }
    if !rig.is_real {
        // SAFETY: this is the function's type.
        let bytes: extern "C" fn(bool) -> usize = unsafe { fakes::function("libcuda.so.1", "fakeCudaBytes") };
        assert_eq!(bytes(true), 8 << 20);
    }
    stub.comm_destroy(&comm).unwrap();
}
on_rigs!(ranks_that_join_before_they_load_cuda_stay_within_the_pinned_memory on one GPU);
