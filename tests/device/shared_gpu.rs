//! Calls whose data stays on the GPU that the ranks share.

use std::fs::{self, File};
use std::sync::{Arc, Barrier, Mutex};
use std::time::{Duration, Instant};
use std::{env, iter, thread};

use nccl_stub::cudarc::driver::{CudaSlice, CudaStream, DevicePtr};
use nccl_stub::{Communicator, Config, DataType, ErrorKind, Op, RawBufferMut};
use rustix::process::{Resource, Rlimit, Signal, setrlimit};
use tracing::field::Field;
use tracing::{Event, Metadata, Subscriber, span};

use crate::common::fakes;
use crate::common::gpu::{FAKE_NCCL, FAKE_STAGED, ON_GPU, Place, Rig, new_stream, place, succeed};
use crate::graphs::capture;
use crate::{assert_blames, assert_sums, idle, on_rigs};

/// In elements of four bytes, more than one side of a scratch area holds.
const LONG: usize = (8 << 20) + 1001;
const AGREED: &str = "long calls stay on it";

/// What this process has logged.
static LOG: Mutex<String> = Mutex::new(String::new());

struct Logger;

impl Subscriber for Logger {
    fn enabled(&self, metadata: &Metadata<'_>) -> bool {
        metadata.is_event()
    }

    fn event(&self, event: &Event<'_>) {
        event.record(&mut |_: &Field, value: &dyn std::fmt::Debug| *LOG.lock().unwrap() += &format!("{value:?}\n"));
    }

    fn new_span(&self, _: &span::Attributes<'_>) -> span::Id {
        span::Id::from_u64(1)
    }

    fn record(&self, _: &span::Id, _: &span::Record<'_>) {}
    fn record_follows_from(&self, _: &span::Id, _: &span::Id) {}
    fn enter(&self, _: &span::Id) {}
    fn exit(&self, _: &span::Id) {}
}

fn has_logged(words: &str) -> bool {
    LOG.lock().unwrap().contains(words)
}

pub fn join(place: &Place) -> (Communicator, Arc<CudaStream>) {
    tracing::subscriber::set_global_default(Logger).unwrap();
    place.join()
}

/// Makes calls until the ranks have come to one together.
pub fn agree(comm: &Communicator, stream: &Arc<CudaStream>) {
    for _ in 0..100 {
        assert_sums(comm, stream);
        if has_logged(AGREED) {
            return comm.barrier().unwrap();
        }
    }
    panic!("the ranks never agreed:\n{}", LOG.lock().unwrap());
}

pub fn fake_count(name: &str) -> usize {
    // SAFETY: these functions take a flag or nothing, and give a count.
    let count: extern "C" fn(bool) -> usize = unsafe { fakes::function("libcuda.so.1", name) };
    count(false)
}

/// Memory is released on a thread of its own.
#[track_caller]
fn assert_scratch_goes() {
    let began = Instant::now();
    while fake_count("fakeCudaVirtualObjects") > 0 {
        assert!(began.elapsed() < Duration::from_secs(20), "the scratch is still held");
        thread::yield_now();
    }
}

fn open_descriptors() -> usize {
    fs::read_dir("/proc/self/fd").unwrap().count()
}

/// Whether `words` have been logged since this was last asked.
pub fn has_newly_logged(words: &str) -> bool {
    std::mem::take(&mut *LOG.lock().unwrap()).contains(words)
}

#[track_caller]
pub fn assert_all(stream: &Arc<CudaStream>, buffer: &CudaSlice<u32>, expected: u32) {
    assert_eq!(stream.clone_dtoh(buffer).unwrap().into_iter().find(|&value| value != expected), None);
}

/// The second rank blocks, and the third gives host buffers to some calls.
fn long_calls_go_in_pieces_whatever_each_rank_gives(rig: Rig) {
    let Some(place) = place() else {
        let staging = |rank| ["auto", "blocking", "auto"][rank];
        return succeed(rig.spawn(3, |rank, command| command.envs([ON_GPU, ("NCCL_STUB_STAGING", staging(rank))])));
    };
    let (comm, stream) = join(&place);
    agree(&comm, &stream);
    const COUNT: usize = LONG / 3 * 3;
    let input = Vec::from_iter((0..COUNT as u32).map(|index| index + place.rank as u32));
    for on_host in [false, place.rank == 2] {
        let mut results = [input.clone(), input.clone()];
        if on_host {
            comm.all_reduce_in_place(&mut results[0], Op::Sum).unwrap();
            comm.all_to_all_in_place(&mut results[1]).unwrap();
        } else {
            let mut buffers = results.each_ref().map(|input| stream.clone_htod(input).unwrap());
            comm.all_reduce_in_place(&mut buffers[0], Op::Sum).unwrap();
            comm.all_to_all_in_place(&mut buffers[1]).unwrap();
            results = buffers.map(|buffer| stream.clone_dtoh(&buffer).unwrap());
        }
        let block = COUNT / 3;
        let swapped = (0..3).flat_map(|from| (place.rank * block + from..).take(block)).map(|value| value as u32);
        assert!(results[0].iter().copied().eq((0..COUNT as u32).map(|index| 3 * index + 3)));
        assert!(results[1].iter().copied().eq(swapped));
    }
    comm.synchronize().unwrap();
}
on_rigs!(long_calls_go_in_pieces_whatever_each_rank_gives on one GPU);

#[test]
fn scratch_is_taken_at_first_need_and_given_back() {
    let Some(place) = place() else { return FAKE_STAGED.run(2, &[]) };
    let (comm, stream) = join(&place);
    let mut data = stream.alloc_zeros::<u32>(2 << 20).unwrap();
    let own = fake_count("fakeCudaBytes");
    comm.all_reduce_in_place(&mut data.slice_mut(..1000), Op::Sum).unwrap();
    assert_eq!([fake_count("fakeCudaBytes"), fake_count("fakeCudaLaunches")], [own, 0]);
    comm.synchronize().unwrap();
    let descriptors = open_descriptors();
    for _ in 0..100 {
        comm.barrier().unwrap();
        comm.all_reduce_in_place(&mut data, Op::Sum).unwrap();
        if has_logged(AGREED) {
            break;
        }
    }
    comm.synchronize().unwrap();
    assert_eq!(open_descriptors(), descriptors);
    // The fake counts the peer's area too, and a word says which side is next.
    assert_eq!([fake_count("fakeCudaBytes"), fake_count("fakeCudaLaunches")], [own + 2 * (64 << 20) + 4, 4]);
    comm.barrier().unwrap();
    drop(comm);
    assert_scratch_goes();
    while fake_count("fakeCudaBytes") > own {
        thread::yield_now();
    }
}

#[test]
fn ranks_that_cannot_share_agree_to_stage_and_say_why() {
    const CASES: [(&str, &str); 4] = [
        ("FAKE_CUDA_EXPORTS", "cuMemCreate"),
        ("FAKE_CUDA_IMPORTS", "cuMemImportFromShareableHandle"),
        ("FAKE_CUDA_KERNELS", "cuModuleLoadData"),
        ("APART", "different GPUs"),
    ];
    let Some(place) = place() else {
        for (case, _) in CASES {
            let fault = |rank| (rank == 1).then_some((case, "0"));
            succeed(FAKE_STAGED.spawn(2, |rank, command| command.envs([ON_GPU, ("CASE", case)]).envs(fault(rank))));
        }
        return;
    };
    tracing::subscriber::set_global_default(Logger).unwrap();
    let device = usize::from(env::var("APART").is_ok());
    let comm = place.join_with(Config::new().device(device)).unwrap();
    let stream = new_stream(device);
    for _ in 0..20 {
        assert_sums(&comm, &stream);
    }
    let (_, reason) = CASES.into_iter().find(|(case, _)| *case == env::var("CASE").unwrap()).unwrap();
    assert!(has_logged("long calls are staged") && !has_logged(AGREED));
    assert!(comm.all_reduce_value(u8::from(has_logged(reason)), Op::Max).unwrap() == 1);
    assert_eq!(fake_count("fakeCudaLaunches"), 0);
    assert_scratch_goes();
}

#[test]
fn a_rank_that_is_out_of_descriptors_has_all_stage() {
    let Some(place) = place() else { return FAKE_STAGED.run(2, &[("NCCL_STUB_ON_GPU_FROM", "800")]) };
    let (comm, stream) = join(&place);
    comm.all_reduce_in_place(&mut stream.alloc_zeros::<u8>(1).unwrap(), Op::Sum).unwrap();
    comm.synchronize().unwrap();
    if place.rank == 1 {
        setrlimit(Resource::Nofile, Rlimit { current: Some(200), maximum: Some(200) }).unwrap();
        let mut held = Vec::from_iter(iter::from_fn(|| File::open("/dev/null").ok()));
        // The fake driver needs these.
        held.truncate(held.len() - 3);
        for _ in 0..20 {
            assert_sums(&comm, &stream);
        }
        assert!(has_logged("Too many open files"));
    } else {
        for _ in 0..20 {
            assert_sums(&comm, &stream);
        }
    }
    assert!(has_logged("long calls are staged") && !has_logged(AGREED));
    assert_scratch_goes();
}

/// The graph has one piece, so its replays take the two sides in turn.
fn graphs_replay_on_either_side(rig: Rig) {
    let Some(place) = place() else { return rig.run(2, &[ON_GPU]) };
    let (comm, stream) = join(&place);
    // SAFETY: this test has one stream. cudarc's events would spoil a capture.
    unsafe { stream.context().disable_event_tracking() };
    agree(&comm, &stream);
    let mut data = stream.clone_htod(&vec![1_u32; 100_000]).unwrap();
    let graph = capture(&stream, || comm.all_reduce_in_place(&mut data, Op::Sum).unwrap());
    for turn in 0..12 {
        if turn % 3 == place.rank {
            comm.all_reduce_in_place(&mut data, Op::Sum).unwrap();
        } else {
            graph.launch().unwrap();
        }
    }
    drop(comm);
    assert_all(&stream, &data, 1 << 12);
    graph.launch().unwrap();
    assert_all(&stream, &data, u32::MAX);
}
on_rigs!(graphs_replay_on_either_side on one GPU);

/// The victim is hit while pieces are in flight. One that was stopped goes on once the others have failed.
fn a_lost_peer_harms_no_survivor(rig: Rig) {
    let Some(place) = place() else {
        for case in ["killed", "stopped"] {
            let timeout = ("NCCL_STUB_TIMEOUT", if case == "stopped" { "6" } else { "60" });
            let mut ranks = rig.spawn(3, |_, command| command.envs([ON_GPU, timeout, ("CASE", case)]));
            for rank in ranks.iter_mut() {
                rank.expect("reducing");
            }
            thread::sleep(Duration::from_millis(50));
            let victim = ranks.pop().unwrap();
            victim.signal(if case == "killed" { Signal::KILL } else { Signal::STOP });
            for rank in ranks.iter_mut() {
                rank.expect("failed");
            }
            victim.signal(Signal::CONT);
            victim.wait();
            for rank in ranks.iter_mut() {
                rank.tell("go on");
            }
            succeed(ranks);
        }
        return;
    };
    let (comm, stream) = join(&place);
    agree(&comm, &stream);
    let input = stream.clone_htod(&vec![1_u32; LONG]).unwrap();
    let mut sums = stream.alloc_zeros::<u32>(LONG).unwrap();
    println!("reducing");
    let error = loop {
        let called = stream.memset_zeros(&mut sums).map(|()| comm.all_reduce(&input, &mut sums, Op::Sum)).unwrap();
        if let Err(error) = called.and_then(|()| comm.synchronize()) {
            break error;
        }
    };
    if place.rank == 2 {
        return;
    }
    let kind = if env::var("CASE").unwrap() == "killed" { ErrorKind::RankLost } else { ErrorKind::Timeout };
    assert_blames(&error, kind, 2, &[]);
    let left = stream.clone_dtoh(&sums).unwrap();
    // A call that the news turned away has written nothing.
    assert!(left.iter().all(|&sum| sum == 3 || sum == u32::MAX) || left.iter().all(|&sum| sum == 0));
    println!("failed");
    idle();
    assert!(stream.clone_dtoh(&sums).unwrap() == left);
    assert_all(&stream, &input, 1);
    assert_sums(&comm.shrink().unwrap(), &stream);
}
on_rigs!(a_lost_peer_harms_no_survivor on one GPU);

pub fn threads(rig: Rig, ranks: usize, rank: impl Fn(Communicator, Arc<CudaStream>) + Sync) {
    if place().is_none() {
        return rig.run(1, &[]);
    }
    let comms = Communicator::local(ranks, Config::new().device(0)).unwrap();
    thread::scope(|scope| {
        for comm in comms {
            scope.spawn(|| rank(comm, new_stream(0)));
        }
    });
}

/// Until both calls have returned, the first rank's stream is held up.
fn threads_do_not_wait_for_their_streams(rig: Rig) {
    static RETURNED: Barrier = Barrier::new(3);
    unsafe extern "C" fn hold_up(_: *mut std::ffi::c_void) {
        RETURNED.wait();
    }
    threads(rig, 2, |comm, stream| {
        let mut data = stream.clone_htod(&vec![1_u32; 1 << 20]).unwrap();
        let mut inbox = stream.alloc_zeros::<u32>(1 << 20).unwrap();
        assert_sums(&comm, &stream);
        comm.barrier().unwrap();
        if comm.rank() == 0 {
            let launch = nccl_stub::cudarc::driver::result::stream::launch_host_function;
            // SAFETY: the function takes no data, and does not call the driver.
            unsafe { launch(stream.cu_stream(), hold_up, std::ptr::null_mut()) }.unwrap();
        }
        comm.all_reduce_in_place(&mut data, Op::Sum).unwrap();
        let peer = 1 - comm.rank();
        comm.group(|group| group.send(&data, peer).and_then(|()| group.recv(&mut inbox, peer))).unwrap();
        // The peer's copy comes before this.
        stream.memset_zeros(&mut data).unwrap();
        RETURNED.wait();
        assert_all(&stream, &inbox, 2);
    });
}
on_rigs!(threads_do_not_wait_for_their_streams on one GPU);

fn threads_may_mix_host_and_device_buffers_and_fail_cleanly(rig: Rig) {
    threads(rig, 3, |comm, stream| {
        let mut on_host = vec![1_u32; 400_000];
        let mut data = stream.clone_htod(&on_host).unwrap();
        if comm.rank() == 1 {
            comm.all_reduce_in_place(&mut on_host, Op::Sum).unwrap();
        } else {
            comm.all_reduce_in_place(&mut data, Op::Sum).unwrap();
            on_host = stream.clone_dtoh(&data).unwrap();
        }
        assert!(on_host.iter().all(|&sum| sum == 3));
        // From a device to the host, and from there to a device. The first send waits long enough to sleep.
        let mut relayed = vec![0_u32; on_host.len()];
        match comm.rank() {
            0 => comm.send(&data, 1).unwrap(),
            1 => {
                thread::sleep(Duration::from_millis(20));
                comm.recv(&mut relayed, 0).and_then(|()| comm.send(&relayed, 2)).unwrap();
            }
            _ => {
                stream.memset_zeros(&mut data).unwrap();
                comm.recv(&mut data, 1).unwrap();
                assert_all(&stream, &data, 3);
            }
        }
        comm.barrier().unwrap();
        if comm.rank() > 0 {
            return assert!(comm.barrier().is_err());
        }
        let input = stream.clone_htod(&on_host).unwrap();
        assert_eq!(comm.all_reduce(&input, &mut data, Op::Sum).unwrap_err().kind(), ErrorKind::Mismatch);
        assert_all(&stream, &data, u32::MAX);
        assert_all(&stream, &input, 3);
    });
}
on_rigs!(threads_may_mix_host_and_device_buffers_and_fail_cleanly on one GPU);

/// Random bytes are often NaN, infinite or subnormal. With 2 ranks, the first 65,536 are every pair of bytes, and 32 ranks
/// fill the kernel's stack.
fn the_kernel_gives_the_bits_of_the_cpu(rig: Rig) {
    if place().is_none() {
        return rig.run(1, &[]);
    }
    for (ranks, len) in [(2, 1 << 17), (23, 264), (32, 264)] {
        threads(rig, ranks, |comm, stream| {
            let mut input = vec![0; len];
            fastrand::Rng::with_seed(comm.rank() as u64).fill(&mut input);
            if ranks == 2 {
                for pair in 0..=u16::MAX {
                    input[usize::from(pair)] = pair.to_le_bytes()[comm.rank()];
                }
            }
            for &data_type in DataType::ALL {
                let ops = if ranks == 2 { Op::ALL } else { &[Op::Sum] };
                let is_bitwise = |op| matches!(op, Op::BitAnd | Op::BitOr | Op::BitXor);
                for &op in ops.iter().filter(|&&op| !(data_type.is_float() && is_bitwise(op))) {
                    assert_alike(&comm, &stream, &input, data_type, |data| comm.all_reduce_in_place(data, op));
                }
                assert_alike(&comm, &stream, &input, data_type, |data| comm.scan_in_place(data, Op::Sum));
            }
        });
    }
}
on_rigs!(the_kernel_gives_the_bits_of_the_cpu on one GPU);

/// Makes `call` on `input` in host memory, and on the device at an address that is not aligned.
fn assert_alike(
    comm: &Communicator,
    stream: &Arc<CudaStream>,
    input: &[u8],
    data_type: DataType,
    call: impl Fn(&mut RawBufferMut<'_>) -> nccl_stub::Result<()>,
) {
    let mut on_host = input.to_vec();
    call(&mut RawBufferMut::new(data_type, &mut on_host).unwrap()).unwrap();
    let shift = comm.rank() % 3 * data_type.size();
    let padded = stream.clone_htod(&[&[7; 16][..shift], input, &[7; 16]].concat()).unwrap();
    let address = padded.device_ptr(stream).0 + shift as u64;
    // SAFETY: the bytes are within the buffer, which is used and freed on this one stream.
    let on_device = unsafe { RawBufferMut::device(data_type, address, input.len(), stream.cu_stream().cast()) };
    call(&mut on_device.unwrap()).unwrap();
    assert!(stream.clone_dtoh(&padded).unwrap() == [&[7; 16][..shift], &on_host, &[7; 16]].concat(), "{data_type}");
}

#[test]
fn a_lent_buffer_is_checked_against_its_receive() {
    threads(FAKE_STAGED, 2, |comm, stream| {
        let mut data = stream.clone_htod(&vec![1_u32; (1 << 20) + comm.rank()]).unwrap();
        let error = if comm.rank() == 0 { comm.send(&data, 1) } else { comm.recv(&mut data, 0) }.unwrap_err();
        assert_eq!(error.kind(), ErrorKind::Mismatch, "{error}");
        assert_all(&stream, &data, [1, u32::MAX][comm.rank()]);
    });
}

/// Staging would pin memory. It is what is left if a rank cannot load the kernel.
#[test]
fn what_nccl_lacks_is_folded_on_the_device() {
    let Some(place) = place() else {
        for kernels in ["1", "0"] {
            let loads = |rank| if rank == 1 { kernels } else { "1" };
            succeed(
                FAKE_NCCL.spawn(2, |rank, command| command.env("CASE", kernels).env("FAKE_CUDA_KERNELS", loads(rank))),
            );
        }
        return;
    };
    let (comm, stream) = place.join();
    let mut flags = stream.clone_htod(&vec![1_u32 << place.rank; 2_200_001]).unwrap();
    let mut halves = stream.clone_htod(&[-7_i16 * place.rank as i16; 5]).unwrap();
    let mut totals = stream.clone_htod(&[1.5_f32; 5]).unwrap();
    comm.all_reduce_in_place(&mut flags, Op::BitOr).unwrap();
    comm.all_reduce_in_place(&mut halves, Op::Avg).unwrap();
    comm.scan_in_place(&mut totals, Op::Sum).unwrap();
    comm.synchronize().unwrap();
    assert_all(&stream, &flags, 3);
    assert_eq!(stream.clone_dtoh(&halves).unwrap(), [-3; 5]);
    assert_eq!(stream.clone_dtoh(&totals).unwrap(), [[1.5, 3.0][place.rank]; 5]);
    // SAFETY: this is the function's type.
    let bytes: extern "C" fn(bool) -> usize = unsafe { fakes::function("libcuda.so.1", "fakeCudaBytes") };
    assert_eq!(bytes(true) == 0, env::var("CASE").unwrap() == "1");
}
