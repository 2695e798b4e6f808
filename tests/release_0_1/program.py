"""Uses only the API of release 0.1.0, and no other package. Start three ranks with `nccl-stub run -n 3`."""

import pickle
import zlib
from array import array

import nccl_stub
from nccl_stub import Communicator, UniqueId


def float_sums(comm):
    """The digest depends on the order of the additions."""
    values = array("d", ((index * 7919 + comm.rank * 104_729) % 10_007 / 7 - 700 for index in range(20_000)))
    comm.all_reduce_in_place(values)
    assert zlib.crc32(values) == 2_384_792_806


def collectives(comm):
    own, one, three = array("i", [comm.rank]), array("i", [0]), array("i", [0] * 3)
    comm.all_reduce(own, one, op="max")
    assert list(one) == [2]
    comm.broadcast(own, one, root=1)
    assert list(one) == [1]
    comm.all_gather(send=own, recv=three)
    assert list(three) == [0, 1, 2]
    comm.reduce_scatter(three, one, "sum")
    assert list(one) == [3 * comm.rank]
    comm.all_to_all_in_place(three)
    assert three == own * 3
    comm.all_gather_v(own * comm.rank, three, counts=[0, 1, 2])
    assert list(three) == [1, 2, 2]
    with comm.group() as group:
        group.send(own, (comm.rank + 1) % 3)
        group.recv(one, peer=(comm.rank - 1) % 3)
    assert list(one) == [(comm.rank - 1) % 3]
    comm.start_all_reduce(own).wait()
    assert list(own) == [3]


def objects(comm):
    assert comm.all_gather_object({"rank": comm.rank}) == [{"rank": rank} for rank in range(3)]
    assert comm.broadcast_bytes(b"cuts" if comm.rank == 0 else None) == b"cuts"
    assert comm.all_reduce_bytes(b"%d" % comm.rank, lambda low, high: low + high) == b"012"
    with comm.split(comm.rank % 2) as part:
        assert (part.rank, part.ranks) == (comm.rank // 2, 2 - comm.rank % 2)


def failure_and_recovery(comm):
    unique_id = pickle.loads(comm.broadcast_bytes(pickle.dumps(UniqueId()) if comm.rank == 0 else None))
    with Communicator.join(unique_id, comm.rank, 3, transport="tcp", timeout=90) as doomed:
        comm.barrier()
        if comm.rank == 2:
            doomed.abort("no rows")
        try:
            doomed.barrier()
        except nccl_stub.Error as error:
            assert (error.kind, error.rank) == ("aborted", 2), error
        else:
            raise AssertionError("the barrier passed")
        with doomed.shrink() as recovered:
            recovered.barrier()


with Communicator.from_env(timeout=90) as world:
    assert (world.ranks, world.backend, nccl_stub.local_rank()) == (3, "cpu", world.rank)
    for check in (float_sums, collectives, objects, failure_and_recovery):
        check(world)
    if world.rank == 0:
        print("ok")
