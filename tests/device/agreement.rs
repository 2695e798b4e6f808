//! All ranks take one backend, and give one reason.

use std::{env, fs, thread};

use nccl_stub::{Backend, Communicator, Config, ErrorKind};

use crate::common::fakes;
use crate::common::gpu::{FAKE_AUTO, FAKE_NCCL, Rig, new_stream, place, succeed};
use crate::{assert_sums, on_rigs};

/// Prints the outcome of the join, once it has seen that the communicator works.
fn is_rank() -> bool {
    let Some(place) = place() else { return false };
    let has_gpu = env::var("FAKE_CUDA_DEVICES").is_err();
    match place.join_with(if env::var("NAME_NO_DEVICE").is_ok() { Config::new() } else { Config::new().device(0) }) {
        Ok(comm) => {
            if has_gpu && comm.device().is_some() {
                assert_sums(&comm, &new_stream(0));
            } else {
                comm.all_reduce_in_place(&mut [comm.rank() as i64 + 1; 100], nccl_stub::Op::Sum).unwrap();
            }
            println!("outcome {}: {}", comm.backend(), comm.backend_reason());
        }
        Err(error) => println!("outcome {:?} {:?}: {error}", error.kind(), error.rank()),
    }
    true
}

/// The outcome that all four ranks share, when those that `odd` lists have `variables` set.
#[track_caller]
fn outcome(rig: Rig, odd: &[usize], variables: &[(&str, &str)]) -> String {
    let mut ranks = rig
        .spawn(4, |rank, command| if odd.contains(&rank) { command.envs(variables.iter().copied()) } else { command });
    let outcomes: Vec<_> = ranks.iter_mut().map(|rank| rank.expect("outcome")).collect();
    succeed(ranks);
    assert!(outcomes.iter().all(|outcome| *outcome == outcomes[0]), "{outcomes:#?}");
    outcomes[0].clone()
}

#[test]
fn one_rank_without_nccl_takes_all_to_the_cpu_or_fails_all() {
    if is_rank() {
        return;
    }
    assert_eq!(outcome(FAKE_AUTO, &[], &[]), "nccl: NCCL 2.28.9 is usable on every rank");
    let absent = ("NCCL_STUB_LIBRARY", "/absent/libnccl.so.2");
    let found = outcome(FAKE_AUTO, &[0, 1, 2, 3], &[absent]);
    assert!(found.starts_with("cpu: no rank can use NCCL: "), "{found}");
    let found = outcome(FAKE_AUTO, &[1, 3], &[absent]);
    assert!(found.starts_with("cpu: rank 1 cannot use NCCL (nor can 1 other rank): "), "{found}");
    for (variable, words) in [
        (absent, "/absent/libnccl.so.2"),
        (("FAKE_CUDA_DEVICES", "0"), "CUDA_ERROR_NO_DEVICE"),
        (("NAME_NO_DEVICE", "1"), "names no device"),
        (("NCCL_COMM_BLOCKING", "1"), "NCCL_COMM_BLOCKING"),
        (("FAKE_NCCL_VERSION", "22707"), "has NCCL 2.27.7 and rank 0 has 2.28.9"),
        (("NCCL_HOSTID", "rank-1"), "shares a GPU with rank 1"),
        (
            ("FAKE_NCCL_FAIL", "ncclCommInitRankConfig=2"),
            "cannot start NCCL: ncclCommInitRankConfig failed with code 2",
        ),
        (("FAKE_NCCL_FAIL_LATER", "ncclCommInitRankConfig=1"), "ncclCommInitRankConfig was told to fail"),
        (("NCCL_STUB_BACKEND", "cpu"), "the backend is set to cpu"),
    ] {
        let found = outcome(FAKE_AUTO, &[2], &[variable]);
        assert!(found.starts_with("cpu: rank 2 ") && found.contains(words), "{found}");
        let found = outcome(FAKE_NCCL, &[2], &[variable]);
        assert!(
            found.starts_with("Unavailable Some(2): NCCL is required, but rank 2 ") && found.contains(words),
            "{found}"
        );
    }
}

#[test]
fn an_init_that_never_ends_falls_back_at_the_deadline() {
    if !is_rank() {
        let variables = [("FAKE_NCCL_STALL", "ncclCommInitRankConfig"), ("NCCL_STUB_TIMEOUT", "3")];
        let found = outcome(FAKE_AUTO, &[0, 1, 2, 3], &variables);
        assert!(found.starts_with("cpu: ") && found.contains("still in progress after 3s"), "{found}");
    }
}

fn ranks_that_share_a_gpu_are_staged(rig: Rig) {
    let Some(place) = place() else {
        return succeed(Rig { backend: Backend::Auto, ..rig }.spawn(2, |_, command| command.env_remove("NCCL_HOSTID")));
    };
    let (comm, stream) = place.join();
    assert_eq!(comm.backend_reason(), "rank 1 shares a GPU with rank 0, which NCCL refuses");
    assert_sums(&comm, &stream);
}
on_rigs!(ranks_that_share_a_gpu_are_staged on NCCL);

#[test]
fn threads_with_a_device_each_use_nccl_and_leave_nothing_behind() {
    if place().is_none() {
        return FAKE_NCCL.run(1, &[]);
    }
    let rank = |rank| {
        let comm = Communicator::join_named("devices", rank, 3, Config::new().device(rank)).unwrap();
        let stream = new_stream(rank);
        assert_sums(&comm, &stream);
        comm.all_reduce_in_place(&mut stream.alloc_zeros::<u16>(9).unwrap(), nccl_stub::Op::BitOr).unwrap();
        comm.all_to_all_in_place(&mut stream.alloc_zeros::<u16>(9).unwrap()).unwrap();
        drop(comm);
        stream.synchronize().unwrap();
    };
    thread::scope(|scope| {
        for each in 0..3 {
            scope.spawn(move || rank(each));
        }
    });
    assert_eq!(["ncclCommFinalize", "ncclCommDestroy", "ncclCommAbort"].map(fakes::nccl_count), [3, 3, 0]);
    // SAFETY: these are the functions' types.
    let (bytes, retained): (extern "C" fn(bool) -> usize, extern "C" fn() -> isize) = unsafe {
        (fakes::function("libcuda.so.1", "fakeCudaBytes"), fakes::function("libcuda.so.1", "fakeCudaRetained"))
    };
    assert_eq!((bytes(true), bytes(false), retained()), (0, 0, 0));
}

#[test]
fn with_no_device_named_nothing_is_loaded() {
    let Some(place) = place() else { return FAKE_AUTO.run(2, &[]) };
    let comm = place.join_with(Config::new()).unwrap();
    comm.split(Some(0), 0).unwrap().unwrap().synchronize().unwrap();
    assert!(!fs::read_to_string("/proc/self/maps").unwrap().contains("libfake_"));
    let error = comm.all_reduce_in_place(&mut new_stream(0).alloc_zeros::<u8>(1).unwrap(), nccl_stub::Op::Sum);
    assert_eq!(error.unwrap_err().kind(), ErrorKind::InvalidArgument);
}

fn under_a_fixed_address_only_a_split_keeps_nccl(rig: Rig) {
    let Some(place) = place() else {
        let address = std::net::TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap().to_string();
        return Rig { backend: Backend::Auto, ..rig }.run(3, &[("NCCL_COMM_ID", &address)]);
    };
    let comm =
        Communicator::join(&nccl_stub::UniqueId::new().unwrap(), place.rank, 3, Config::new().device(0)).unwrap();
    let stream = new_stream(0);
    let half = comm.split(Some(u32::MAX - place.rank as u32 % 2), 0).unwrap().unwrap();
    let all = comm.subgroup(&[2, 1, 0]).unwrap();
    assert_eq!(
        [&comm, &half, &all].map(Communicator::backend),
        [Backend::Nccl, Backend::Nccl, Backend::Cpu],
        "{}",
        comm.backend_reason()
    );
    assert!(all.backend_reason().contains("NCCL_COMM_ID"));
    for comm in [&comm, &half, &all] {
        assert_sums(comm, &stream);
    }
}
on_rigs!(under_a_fixed_address_only_a_split_keeps_nccl on NCCL);
