//! The suite on the CPU engine's transports, and what only that engine promises.

use std::sync::mpsc;
use std::thread;
use std::time::Duration;

use nccl_stub::{Communicator, Config, ErrorKind, Op, Transport, UniqueId};

use crate::common::process::{Child, DEADLINE, again, role};
use crate::memory::Host;
use crate::reference::{mix, noise};
use crate::suite::{self, Effort};

#[derive(Clone, Copy, Debug)]
pub enum World {
    /// Threads that give the same name, and work straight on each other's buffers.
    Named,
    /// Joined by id, so that memory is shared as it is between processes.
    Shm,
    Tcp,
    /// Every third rank takes only TCP.
    Mixed,
    /// TCP as between hosts, encrypted and packed, since odd and even ranks give different addresses.
    Apart,
}

pub const WORLDS: [World; 4] = [World::Named, World::Shm, World::Tcp, World::Mixed];
const SHARES_MEMORY: bool = cfg!(all(target_os = "linux", not(nccl_stub_portable)));

impl World {
    fn transport(self, rank: usize) -> Transport {
        match self {
            Self::Tcp | Self::Apart => Transport::Tcp,
            Self::Mixed if rank % 3 == 1 => Transport::Tcp,
            Self::Shm if SHARES_MEMORY => Transport::Shm,
            _ => Transport::Auto,
        }
    }

    /// Runs `body` on a thread for each rank, and returns the results in rank order.
    pub fn run<T: Send>(self, ranks: usize, config: Config, body: impl Fn(&Communicator) -> T + Sync) -> Vec<T> {
        let id = UniqueId::new().unwrap();
        let config = &config.timeout(DEADLINE);
        let rank = |rank| {
            let config = config.clone().transport(self.transport(rank));
            let comm = match self {
                Self::Named => Communicator::join_named(&id.to_string(), rank, ranks, config),
                Self::Apart => {
                    let config = config.encrypt(true).advertise(["127.0.0.1", "localhost"][rank % 2]);
                    Communicator::join(&id, rank, ranks, config)
                }
                _ => Communicator::join(&id, rank, ranks, config),
            };
            let comm = comm.unwrap();
            for peer in (0..ranks).filter(|&peer| peer != rank) {
                let may_share = self.transport(rank) != Transport::Tcp && self.transport(peer) != Transport::Tcp;
                let shares = may_share && (SHARES_MEMORY || matches!(self, Self::Named));
                assert_eq!(comm.transport(peer), Some(if shares { Transport::Shm } else { Transport::Tcp }));
            }
            body(&comm)
        };
        thread::scope(|scope| {
            let threads: Vec<_> = (0..ranks).map(|each| scope.spawn(move || rank(each))).collect();
            threads.into_iter().map(|thread| thread.join().unwrap()).collect()
        })
    }

    /// 13 ranks are past the size at which the algorithms change.
    fn conform(self) {
        for ranks in [1, 2, 3, 5, 7, 13] {
            let effort = Effort { scenarios: 300 / ranks as u32, block_bytes: (1_300_000 / ranks).min(600_000) };
            self.run(ranks, Config::new(), |comm| suite::run(comm, &Host, effort));
        }
    }
}

#[test]
fn threads_conform() {
    World::Named.conform();
}

#[test]
fn shared_memory_conforms() {
    World::Shm.conform();
}

#[test]
fn tcp_conforms() {
    World::Tcp.conform();
}

#[test]
fn a_mix_of_transports_conforms() {
    World::Mixed.conform();
}

#[test]
fn encrypted_and_packed_links_conform() {
    for ranks in [2, 5] {
        let effort = Effort { scenarios: 120 / ranks as u32, block_bytes: 400_000 / ranks };
        World::Apart.run(ranks, Config::new(), |comm| suite::run(comm, &Host, effort));
    }
}

#[test]
fn processes_conform() {
    if let Some(role) = role() {
        let (rank, id) = role.split_once(' ').unwrap();
        let rank = rank.parse().unwrap();
        let config = Config::new().timeout(DEADLINE).transport(World::Mixed.transport(rank));
        let comm = Communicator::join(&id.parse().unwrap(), rank, 4, config).unwrap();
        return suite::run(&comm, &Host, Effort { scenarios: 100, block_bytes: 600_000 });
    }
    let id = UniqueId::new().unwrap();
    let ranks: Vec<_> = (0..4).map(|rank| Child::spawn(&mut again(format!("{rank} {id}")))).collect();
    for rank in ranks {
        rank.succeed();
    }
}

/// The documented order: neighbours pair off until a power of two is left, and then a balanced tree.
fn tree_sum(mut values: Vec<f32>) -> f32 {
    for pair in 0..values.len() - (1 << values.len().ilog2()) {
        values[pair] += values.remove(pair + 1);
    }
    while values.len() > 1 {
        values = values.chunks(2).map(|pair| pair[0] + pair[1]).collect();
    }
    values[0]
}

#[test]
fn float_sums_have_the_same_bits_whatever_the_size_transport_or_collective() {
    const PERIOD: usize = 101;
    let value = |rank, index| (mix(4, rank, index) as i32 as f32) * 2f32.powi(mix(5, rank, index) as i32 % 12);
    for (world, ranks) in WORLDS.into_iter().flat_map(|world| [3, 6, 11].map(|ranks| (world, ranks))) {
        let sums: Vec<_> =
            (0..PERIOD).map(|index| tree_sum((0..ranks).map(|rank| value(rank, index)).collect())).collect();
        world.run(ranks, Config::new(), |comm| {
            for periods in [1, 10, 400] {
                let input =
                    (0..PERIOD).map(|index| value(comm.rank(), index)).collect::<Vec<_>>().repeat(periods * ranks);
                let mut all = input.clone();
                let mut own = vec![0.0; periods * PERIOD];
                let mut custom = input.clone();
                comm.all_reduce(&input, &mut all, Op::Sum).unwrap();
                comm.reduce_scatter(&input, &mut own, Op::Sum).unwrap();
                custom.truncate(4000);
                let add = |total: &mut [f32], next: &[f32]| {
                    total.iter_mut().zip(next).for_each(|(total, next)| *total += next)
                };
                comm.all_reduce_in_place(&mut custom, add).unwrap();
                for result in [all, own, custom] {
                    assert!(
                        result.chunks(PERIOD).all(|part| sums.starts_with(part)),
                        "{world:?}, {ranks} ranks, {periods}"
                    );
                }
            }
        });
    }
}

/// Each element becomes a number whose decimal digits are the ranks, which shows any operand out of order.
fn ranks_are_spelled_in_order<const N: usize>(comm: &Communicator) {
    let append = |total: &mut [[u64; N]], next: &[[u64; N]]| {
        for (total, next) in total.as_flattened_mut().iter_mut().zip(next.as_flattened()) {
            *total = *total * 10u64.pow(next.ilog10() + 1) + next;
        }
    };
    let expected = (1..=comm.ranks() as u64).fold(0, |digits, rank| digits * 10 + rank);
    for count in [1, 23, 70_001 / N] {
        let mut own = vec![[comm.rank() as u64 + 1; N]; count];
        let mut apart = own.clone();
        comm.all_reduce(&own, &mut apart, append).unwrap();
        comm.all_reduce_in_place(&mut own, append).unwrap();
        assert!(own.iter().chain(&apart).all(|element| *element == [expected; N]), "{count} x {N}");
    }
}

#[test]
fn typed_closures_get_whole_elements_of_any_size_in_rank_order() {
    for (world, ranks) in [(World::Named, 2), (World::Tcp, 2), (World::Named, 5)] {
        world.run(ranks, Config::new(), |comm| {
            ranks_are_spelled_in_order::<1>(comm);
            ranks_are_spelled_in_order::<3>(comm);
            ranks_are_spelled_in_order::<50>(comm);
        });
    }
}

/// A pair cuts long buffers into shorter pieces, and may write them past the cache. A group takes the general path.
#[test]
fn a_pair_moves_long_unaligned_buffers_whichever_path_each_rank_takes() {
    let block =
        |from: usize, to: usize| (0..251).map(|at| (at + 3 * from + to) as u8).collect::<Vec<_>>().repeat(50_001);
    World::Shm.run(2, Config::new(), |comm| {
        let rank = comm.rank();
        let len = block(0, 0).len();
        let send = [block(rank, 0), block(rank, 1)].concat();
        let mut memory = vec![0; 2 * len + 5];
        let recv = &mut memory[5..];
        for grouping_rank in [1, 2] {
            macro_rules! call {
                ($method:ident($($argument:expr),*)) => {
                    if rank == grouping_rank {
                        comm.group(|group| group.$method($($argument),*)).unwrap()
                    } else {
                        comm.$method($($argument),*).unwrap()
                    }
                };
            }
            call!(all_to_all(&send, &mut *recv));
            assert!(*recv == [block(0, rank), block(1, rank)].concat());
            call!(all_gather(&send[..len], &mut *recv));
            assert!(*recv == [block(0, 0), block(1, 0)].concat());
            recv[(1 - rank) * len..][..len].fill(0);
            call!(all_gather_in_place(&mut *recv));
            assert!(*recv == [block(0, 0), block(1, 0)].concat());
            call!(all_reduce(&send[..len / 4], &mut recv[..len / 4], Op::Max));
            assert!(recv[..len / 4] == block(1, 0)[..len / 4]);
            call!(broadcast(&send, &mut *recv, 1));
            assert!(*recv == [block(1, 0), block(1, 1)].concat());
        }
    });
}

#[test]
fn a_short_send_may_be_received_after_a_collective() {
    for world in WORLDS {
        world.run(3, Config::new(), |comm| {
            let messages = [noise(1, 0, 5), noise(2, 0, 3000)];
            let mut total = vec![1u32; 50_000];
            if comm.rank() == 0 {
                for message in &messages {
                    comm.send(message, 1).unwrap();
                }
            }
            comm.all_reduce_in_place(&mut total, Op::Sum).unwrap();
            assert!(total.iter().all(|&sum| sum == 3));
            if comm.rank() == 1 {
                for message in &messages {
                    let mut inbox = vec![0; message.len()];
                    comm.recv(&mut inbox, 0).unwrap();
                    assert_eq!(&inbox, message);
                }
            }
        });
    }
}

#[test]
fn a_panic_in_the_callers_code_fails_the_operation_on_every_rank() {
    for (world, is_merge) in WORLDS.into_iter().flat_map(|world| [(world, false), (world, true)]) {
        let errors = world.run(4, Config::new(), |comm| {
            let explode = || assert!(comm.rank() != 2, "bad gradient");
            let merge = |low, _| {
                explode();
                low
            };
            if is_merge {
                comm.all_reduce_bytes(b"sketch", merge).unwrap_err()
            } else {
                comm.all_reduce_in_place(&mut [1u8], |_: &mut [u8], _: &[u8]| explode()).unwrap_err()
            }
        });
        for error in errors {
            assert_eq!((error.kind(), error.rank()), (ErrorKind::Aborted, Some(2)));
            assert!(error.to_string().contains("rank 2 panicked in its reducer: bad gradient"), "{error}");
        }
    }
}

#[test]
fn a_peer_cannot_make_a_rank_allocate_past_the_limit() {
    let errors = World::Shm.run(3, Config::new().max_bytes(1000), |comm| {
        assert_eq!(comm.broadcast_bytes(&[7; 1000], 1).unwrap().len(), 1000);
        comm.all_gather_bytes(&vec![7; if comm.rank() == 1 { 1001 } else { 0 }]).unwrap_err()
    });
    for error in errors {
        assert_eq!((error.kind(), error.rank()), (ErrorKind::LimitExceeded, Some(1)));
        assert!(error.to_string().contains("limit of 1000"), "{error}");
    }
}

#[test]
fn a_reducer_that_calls_its_own_communicator_is_refused_and_does_not_deadlock() {
    World::Named.run(2, Config::new(), |comm| {
        let mut inner = None;
        comm.all_reduce_in_place(&mut [1u8], |_: &mut [u8], _: &[u8]| inner = comm.barrier().err()).unwrap();
        assert_eq!(inner.unwrap().kind(), ErrorKind::InvalidArgument);
    });
}

#[test]
fn elements_that_cannot_be_carried_are_refused() {
    let comm = Communicator::local(1, Config::new()).unwrap().remove(0);
    let error = comm.broadcast_in_place(&mut [(); 3], 0).unwrap_err();
    assert!(error.to_string().contains("an element has 0 bytes"), "{error}");
    let mut huge = bytemuck::zeroed_vec::<[u8; 1 << 20]>(1);
    let error = comm.all_reduce_in_place(&mut huge, |_: &mut [[u8; 1 << 20]], _: &[[u8; 1 << 20]]| {}).unwrap_err();
    assert!(error.to_string().contains("over this world's limit"), "{error}");
    comm.barrier().unwrap();
}

#[test]
fn one_thread_drives_every_rank_with_requests() {
    let comms = Communicator::local(3, Config::new().timeout(DEADLINE)).unwrap();
    let requests: Vec<_> =
        comms.iter().map(|comm| comm.start_all_reduce(vec![comm.rank() as i64; 9], Op::Sum)).collect();
    // The communicators may go first.
    drop(comms);
    for request in requests {
        assert_eq!(request.wait().unwrap(), [3; 9]);
    }
}

#[test]
fn a_failed_request_gives_its_buffers_back() {
    let comms = Communicator::local(2, Config::new().timeout(DEADLINE)).unwrap();
    let [first, second] = [1u8, 2].map(|value| comms[0].start_all_reduce(vec![value], Op::Sum));
    assert!(!first.wait_timeout(Duration::from_millis(20)));
    let (sender, outcome) = mpsc::channel();
    second.on_done(move |result| sender.send(result).unwrap());
    comms[1].abort("no more rows");
    let late = || comms[0].start_all_reduce(vec![3], Op::Sum).wait();
    for (value, result) in (1..).zip([first.wait(), outcome.recv_timeout(DEADLINE).unwrap(), late()]) {
        let failed = result.unwrap_err();
        assert!(failed.error().to_string().contains("rank 1 aborted after 0 collectives: no more rows"), "{failed}");
        assert_eq!(failed.into_buffers().unwrap(), [value]);
    }
    assert_eq!(comms[0].synchronize().unwrap_err().rank(), Some(1));
}
