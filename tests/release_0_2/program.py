"""Uses what the manual of release 0.2.0 added to that of 0.1.0, and no other package.

Start five ranks with `nccl-stub run -n 5`.
"""

import asyncio
import zlib
from array import array
from concurrent.futures import ThreadPoolExecutor

import nccl_stub
from nccl_stub import Communicator, UniqueId

RANKS = 5


def float_sums(comm):
    """The digest depends on the order of the additions, which is the same in ordinary buffers and shared ones."""
    values = array("d", ((index * 7919 + comm.rank * 104_729) % 10_007 / 7 - 700 for index in range(20_000)))
    shared = comm.alloc_shared(len(values), "f64")
    memoryview(shared)[:] = values
    for buffer in (values, shared):
        comm.all_reduce_in_place(buffer)
        assert zlib.crc32(buffer) == 1_157_236_213


def values_and_scans(comm):
    assert comm.all_reduce_value(comm.rank) == 10
    assert comm.all_reduce_value(comm.rank / 2, "max") == 2.0
    first_row = array("q", [7])
    comm.exclusive_scan(array("q", [1000]), first_row)
    assert list(first_row) == [1000 * comm.rank]
    power = array("i", [2])
    comm.scan_in_place(power, op="prod")
    assert list(power) == [2 << comm.rank]


def fixed_point(comm):
    gradients = [0.25, -0.5, 0.125]
    fixed = comm.fixed_point(1.0, len(gradients))
    own = sum(fixed.encode(gradient) for gradient in gradients)
    assert fixed.decode(comm.all_reduce_value(own)) == -0.625


def objects(comm):
    assert comm.gather_object(comm.rank, root=1) == ([0, 1, 2, 3, 4] if comm.rank == 1 else None)
    assert comm.scatter_object(list("abcde") if comm.rank == 0 else None) == "abcde"[comm.rank]
    assert comm.all_reduce_object([comm.rank], lambda low, high: low + high) == [0, 1, 2, 3, 4]
    blocks = [b"x" * length for length in range(RANKS)]
    assert comm.scatter_bytes(blocks if comm.rank == 0 else None) == blocks[comm.rank]
    assert comm.gather_bytes(blocks[comm.rank]) == (blocks if comm.rank == 0 else None)
    if comm.rank == 0:
        comm.send_object({"depth": 6}, 1)
        comm.send_bytes(b"cuts", 1)
    elif comm.rank == 1:
        assert comm.recv_object(0) == {"depth": 6}
        assert comm.recv_bytes(0) == b"cuts"


def batches_labels_and_statistics(comm):
    histograms = [array("q", [feature] * 8) for feature in range(6)]
    with comm.labelled("histograms").batch() as batch, ThreadPoolExecutor(3) as pool:
        list(pool.map(lambda feature: batch.all_reduce_in_place(feature, histograms[feature]), range(6)))
    assert [list(histogram) for histogram in histograms] == [[RANKS * feature] * 8 for feature in range(6)]

    comm.labelled("leaves").all_reduce_in_place(array("q", [0] * 64))
    stats = comm.stats()
    [row] = [row for row in stats.rows if row.label == "leaves"]
    assert (row.operation, row.calls, row.bytes) == ("all_reduce", 1, 512)
    assert "histograms" in str(stats)


def requests(comm):
    everyone = array("i", [0] * RANKS)
    comm.start(lambda group: group.all_gather(array("i", [comm.rank]), everyone)).wait(timeout=90)
    assert list(everyone) == [0, 1, 2, 3, 4]

    async def add_up():
        await comm.start_all_reduce(everyone)

    asyncio.run(add_up())
    assert list(everyone) == [0, 5, 10, 15, 20]


def replacement(comm):
    """Rank 2 leaves a second job, which is encrypted, and comes back as its own replacement."""
    settings = {"transport": "tcp", "encrypt": True, "order": "hosts", "min_survivors": 3, "timeout": 90}
    first_id = comm.broadcast_object(UniqueId() if comm.rank == 0 else None)
    second_id = comm.broadcast_object(UniqueId() if comm.rank == 0 else None)
    doomed = Communicator.join(first_id, comm.rank, RANKS, **settings)
    comm.barrier()
    if comm.rank == 2:
        doomed.abort("no rows")
        doomed.close()
        regained = Communicator.join(second_id, comm.rank, RANKS, **settings)
    else:
        try:
            doomed.barrier()
        except nccl_stub.Error as error:
            assert (error.kind, error.rank) == ("aborted", 2), error
        else:
            raise AssertionError("the barrier passed")
        regained = doomed.replace(90, id=second_id)
        doomed.close()
    with regained:
        assert (regained.rank, regained.ranks, regained.is_replacement) == (comm.rank, RANKS, comm.rank == 2)
        assert regained.all_reduce_value(1) == RANKS


with Communicator.from_env(timeout=90) as world:
    assert world.ranks == RANKS
    float_sums(world)
    values_and_scans(world)
    fixed_point(world)
    objects(world)
    batches_labels_and_statistics(world)
    requests(world)
    replacement(world)
    if world.rank == 0:
        print("ok")
