//! What a rank is told of its host and of the first join.

use nccl_stub::{Communicator, Config};

use crate::cpu::World;

#[test]
fn the_ranks_of_a_host_divide_its_cores() {
    let cores = std::thread::available_parallelism().unwrap().get();
    assert_eq!(Communicator::local(1, Config::new()).unwrap()[0].core_share(), cores);
    World::Mixed.run(3, Config::new(), |comm| {
        assert_eq!((comm.local_ranks(), comm.core_share()), (3, (cores / 3).max(1)));
        let alone = comm.split(Some(comm.rank() as u32), 0).unwrap().unwrap();
        assert_eq!((alone.local_ranks(), alone.core_share()), (1, comm.core_share()));
    });
}

#[test]
fn original_ranks_last_through_splits_and_shrinks() {
    World::Shm.run(4, Config::new(), |comm| {
        assert_eq!(comm.original_ranks(), [0, 1, 2, 3]);
        let backwards = comm.split(Some(0), -(comm.rank() as i64)).unwrap().unwrap();
        assert_eq!(backwards.original_ranks(), [3, 2, 1, 0]);
        let mut current = backwards;
        for (leaver, left) in [(2, &[3, 1, 0][..]), (3, &[1, 0])] {
            current.barrier().unwrap();
            if comm.rank() == leaver {
                return;
            }
            current.barrier().unwrap_err();
            current = current.shrink().unwrap();
            assert_eq!(current.original_ranks(), left);
        }
    });
}
