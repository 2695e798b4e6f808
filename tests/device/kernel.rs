//! The caller's own kernel as a reducer, and the other user of device scratch: an all-to-all in place.

use std::ffi::c_void;

use nccl_stub::cudarc::driver::{DriverError, result, sys};
use nccl_stub::{ErrorKind, Kernel, Operands};

use crate::common::fakes;
use crate::common::gpu::{Rig, place};
use crate::{assert_blames, assert_sums, on_rigs};

/// Neither commutative nor associative, so any other order of operands shows.
fn fold(total: u32, next: u32) -> u32 {
    total.wrapping_mul(3).wrapping_add(next)
}

const FOLD: &std::ffi::CStr = c"
.version 7.0
.target sm_50
.address_size 64
.visible .entry fold(.param .u64 total, .param .u64 next, .param .u32 count) {
    .reg .pred past; .reg .u32 index, limit, a, b; .reg .u64 left, right;
    mov.u32 a, %ctaid.x; mov.u32 b, %tid.x; mad.lo.u32 index, a, 256, b;
    ld.param.u32 limit, [count]; setp.ge.u32 past, index, limit; @past ret;
    ld.param.u64 left, [total]; mad.wide.u32 left, index, 4, left; ld.u32 a, [left];
    ld.param.u64 right, [next]; mad.wide.u32 right, index, 4, right; ld.u32 b, [right];
    mad.lo.u32 a, a, 3, b; st.u32 [left], a; ret;
}";

unsafe extern "C" fn fake_kernel(operands: *mut c_void) {
    // SAFETY: the box is from `launcher`, and the fake driver checks the addresses.
    unsafe {
        let Operands { total, next, count, .. } = *Box::from_raw(operands.cast());
        let reach: extern "C" fn(u64, usize) -> *mut u32 = fakes::function("libcuda.so.1", "fakeCudaReach");
        let total = reach(total, 4 * count);
        let next = reach(next, 4 * count);
        for index in 0..count {
            *total.add(index) = fold(*total.add(index), *next.add(index));
        }
    }
}

fn launcher(rig: Rig) -> impl Fn(Operands) -> Result<(), DriverError> + Copy {
    // SAFETY: the text is a module with this function.
    let load =
        || unsafe { result::module::get_function(result::module::load_data(FOLD.as_ptr().cast())?, c"fold".into()) };
    let function = rig.is_real.then(|| load().unwrap());
    move |mut pair: Operands| {
        let stream = pair.stream.cast();
        let mut count = pair.count as u32;
        let mut arguments = [(&raw mut pair.total).cast(), (&raw mut pair.next).cast(), (&raw mut count).cast()];
        // SAFETY: each kernel takes these arguments, and touches `count` elements of each operand.
        unsafe {
            match function {
                Some(fold) => {
                    result::launch_kernel(fold, (count.div_ceil(256), 1, 1), (256, 1, 1), 0, stream, &mut arguments)
                }
                None => sys::cuLaunchHostFunc(stream, Some(fake_kernel), Box::into_raw(Box::new(pair)).cast()).result(),
            }
        }
    }
}

fn value(rank: usize, index: usize) -> u32 {
    (index as u32).wrapping_mul(2_654_435_761) ^ (rank as u32 + 1) << 7
}

/// The documented order.
fn expected(ranks: usize, index: usize) -> u32 {
    let of = |rank| value(rank, index);
    match ranks {
        1 => of(0),
        2 => fold(of(0), of(1)),
        3 => fold(fold(of(0), of(1)), of(2)),
        _ => fold(fold(fold(of(0), of(1)), of(2)), fold(of(3), of(4))),
    }
}

fn a_kernel_folds_in_the_fixed_order(rig: Rig) {
    let Some(place) = place() else {
        for ranks in [2, 3, 1, 5].into_iter().take(if rig.is_real { 2 } else { 4 }) {
            rig.run(ranks, &[]);
        }
        return;
    };
    let (comm, stream) = place.join();
    let rank = place.rank;
    let ranks = place.ranks;
    let kernel = Kernel::new(launcher(rig));
    // With two ranks, the last count takes more than one window of the scratch.
    for count in [1, ranks + 1, 1009, if ranks == 2 { 2_100_001 } else { 5000 }] {
        let input = stream.clone_htod(&Vec::from_iter((0..count).map(|index| value(rank, index)))).unwrap();
        let [mut all, mut rooted, mut scattered] = [(); 3].map(|()| input.clone());
        let mut counts = vec![0; ranks];
        counts[0] = count / 3;
        counts[ranks - 1] += count - count / 3;
        comm.all_reduce_in_place(&mut all, kernel).unwrap();
        comm.reduce(&input, &mut rooted, kernel, ranks - 1).unwrap();
        comm.reduce_scatter_v_in_place(&mut scattered, &counts, kernel).unwrap();
        comm.synchronize().unwrap();
        let start: usize = counts[..rank].iter().sum();
        let at_root = 0..if rank == ranks - 1 { count } else { 0 };
        for (buffer, reduced) in [(all, 0..count), (rooted, at_root), (scattered, start..start + counts[rank])] {
            let right = |index| if reduced.contains(&index) { expected(ranks, index) } else { value(rank, index) };
            assert!(stream.clone_dtoh(&buffer).unwrap().into_iter().eq((0..count).map(right)), "{count} {reduced:?}");
        }
    }
    let error = comm.all_reduce_in_place(&mut [0_u32], kernel).unwrap_err();
    assert_eq!(error.to_string(), "all_reduce: a kernel can reduce only device buffers");
    assert_sums(&comm, &stream);
}
on_rigs!(a_kernel_folds_in_the_fixed_order on both backends);

fn a_kernel_that_panics_fails_every_rank(rig: Rig) {
    let Some(place) = place() else { return rig.run(2, &[]) };
    let (comm, stream) = place.join();
    let mut data = stream.alloc_zeros::<u32>(2).unwrap();
    let mut other = stream.alloc_zeros::<u32>(2).unwrap();
    let kernel = Kernel::new(|_| {
        assert_eq!(comm.broadcast_in_place(&mut other, 0).unwrap_err().kind(), ErrorKind::InvalidArgument);
        assert!(place.rank != 1, "bad gradient");
        Ok::<_, DriverError>(())
    });
    let error = comm.reduce_scatter_in_place(&mut data, kernel).and_then(|()| comm.synchronize()).unwrap_err();
    assert_blames(&error, ErrorKind::Aborted, 1, &["rank 1 panicked in its reducer: bad gradient"]);
}
on_rigs!(a_kernel_that_panics_fails_every_rank on both backends);

fn an_all_to_all_in_place_may_be_larger_than_the_scratch(rig: Rig) {
    const BLOCK: usize = 1_100_003;
    let Some(place) = place() else { return rig.run(2, &[]) };
    let (comm, stream) = place.join();
    let mut data = stream.clone_htod(&Vec::from_iter((0..2 * BLOCK).map(|index| value(place.rank, index)))).unwrap();
    comm.all_to_all_in_place(&mut data).unwrap();
    comm.synchronize().unwrap();
    let right = |index| value(index / BLOCK, place.rank * BLOCK + index % BLOCK);
    assert!(stream.clone_dtoh(&data).unwrap().into_iter().eq((0..2 * BLOCK).map(right)));
}
on_rigs!(an_all_to_all_in_place_may_be_larger_than_the_scratch on NCCL);
