"""Every operation gives what NumPy computes serially, called directly, in a group and in the background."""

import functools
import operator
import pickle
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from nccl_stub import Communicator, Group, InvalidArgumentError, UniqueId
from numpy.testing import assert_array_equal
from support import DEADLINE, on_threads

RANKS, ROOT, COUNTS = 3, 1, [4, 0, 2]
INPUTS = np.random.default_rng(0).integers(1, 100, (RANKS, 6)).astype(np.float64)
TOTAL = INPUTS.sum(0)


def cases(rank):
    """For each method: its arguments, in which `out` receives, and what `out` then holds (None: anything)."""
    mine, own, at_root = INPUTS[rank].copy(), slice(2 * rank, 2 * rank + 2), rank == ROOT
    uneven = slice(sum(COUNTS[:rank]), sum(COUNTS[: rank + 1]))
    gathered = np.concatenate([INPUTS[0, :4], INPUTS[2, 4:]])
    diagonal = np.concatenate([INPUTS[each, 2 * each : 2 * each + 2] for each in range(RANKS)])

    def apart(expected, arguments):
        out = None if expected is None else np.zeros_like(expected)
        return arguments(out), out, expected

    def in_place(expected, *arguments, part=slice(None)):
        buffer = mine.copy()
        return (buffer, *arguments), buffer[part], expected

    return {
        "all_reduce": apart(TOTAL, lambda out: (mine, out)),
        "all_reduce_in_place": in_place(INPUTS.max(0), "max"),
        "reduce": apart(INPUTS.min(0) if at_root else None, lambda out: (mine, out, "min", ROOT)),
        "reduce_in_place": in_place(TOTAL if at_root else mine, "sum", ROOT),
        "scan": apart(INPUTS.cumsum(0)[rank], lambda out: (mine, out)),
        "scan_in_place": in_place(INPUTS[: rank + 1].max(0), "max"),
        "exclusive_scan": apart(INPUTS[:rank].sum(0), lambda out: (mine, out)),
        "exclusive_scan_in_place": in_place(INPUTS[:rank].prod(0), "prod"),
        "broadcast": apart(INPUTS[ROOT], lambda out: (mine if at_root else None, out, ROOT)),
        "broadcast_in_place": in_place(INPUTS[ROOT], ROOT),
        "all_gather": apart(INPUTS, lambda out: (mine, out)),
        "all_gather_in_place": in_place(diagonal),
        "reduce_scatter": apart(INPUTS.prod(0)[own], lambda out: (mine, out, "prod")),
        "reduce_scatter_in_place": in_place(TOTAL[own], part=own),
        "all_to_all": apart(INPUTS[:, own].copy(), lambda out: (mine, out)),
        "all_to_all_in_place": in_place(INPUTS[:, own].ravel()),
        "gather": apart(INPUTS if at_root else None, lambda out: (mine, out, ROOT)),
        "gather_in_place": in_place(diagonal if at_root else mine, ROOT),
        "scatter": apart(INPUTS[ROOT, own], lambda out: (mine if at_root else None, out, ROOT)),
        "scatter_in_place": in_place(INPUTS[ROOT, own], ROOT, part=own),
        "all_gather_v": apart(gathered, lambda out: (mine[uneven], out, COUNTS)),
        "all_gather_v_in_place": in_place(gathered, np.array(COUNTS)),
        "reduce_scatter_v": apart(TOTAL[uneven], lambda out: (mine, out, COUNTS)),
        "reduce_scatter_v_in_place": in_place(INPUTS.max(0)[uneven], COUNTS, "max", part=uneven),
        "all_to_all_v": apart(INPUTS[::-1, 2 * rank], lambda out: (mine, [1] * 3, [0, 2, 4], out, [1] * 3, [2, 1, 0])),
    }


def in_a_group(comm, add):
    with comm.group() as group:
        add(group)


WAYS = {"direct": lambda comm, add: add(comm), "group": in_a_group, "start": lambda comm, add: comm.start(add).wait()}


def test_the_cases_cover_every_method():
    assert {name for name in dir(Group) if not name.startswith("_")} == {*cases(0), "send", "recv"}


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("name", cases(0))
def test_a_collective_equals_numpy(name, way):
    def run(comm):
        arguments, out, expected = cases(comm.rank)[name]
        WAYS[way](comm, operator.methodcaller(name, *arguments))
        assert_array_equal(out, expected, strict=True)

    on_threads(RANKS, run)


@pytest.mark.parametrize(
    "op, fold", [("bit_and", np.bitwise_and), ("bit_or", np.bitwise_or), (" BIT_XOR", np.bitwise_xor)]
)
def test_bitwise_operators(op, fold):
    def run(comm):
        values = INPUTS[comm.rank].astype(np.uint16)
        comm.all_reduce_in_place(values, op)
        assert_array_equal(values, fold.reduce(INPUTS.astype(np.uint16)))

    on_threads(RANKS, run)


def test_a_ring_of_sends_runs_in_a_group():
    def run(comm):
        inbox = np.zeros(6)
        with comm.group() as group:
            group.send(INPUTS[comm.rank], (comm.rank + 1) % RANKS)
            group.recv(inbox, (comm.rank - 1) % RANKS)
        assert_array_equal(inbox, INPUTS[comm.rank - 1])

    on_threads(RANKS, run)


def test_a_group_that_raises_runs_nothing():
    out = np.zeros(6)
    with Communicator.from_env() as comm:
        with pytest.raises(KeyError), comm.group() as group:
            group.all_reduce(TOTAL, out)
            raise KeyError
        with pytest.raises(InvalidArgumentError, match="not open"):
            group.all_reduce(TOTAL, out)
    assert not out.any()


def test_a_request_holds_its_array_until_a_late_peer_comes():
    early, late = Communicator.local(2, timeout=DEADLINE)
    with early, late:
        values = bytearray([1, 2])
        request = early.start_all_reduce(values)
        assert not request.is_done()
        with pytest.raises(BufferError):
            values.clear()
        late.all_reduce_in_place(bytearray([10, 20]))
        request.wait()
        request.wait()
        assert request.is_done() and values == bytes([11, 22])
        values.clear()


def test_objects_and_bytes_of_any_length():
    def run(comm):
        rank = comm.rank
        assert comm.broadcast_object({"model": [1, 2]} if rank == ROOT else lambda: 0, ROOT) == {"model": [1, 2]}
        assert comm.all_gather_object("x" * rank) == ["", "x", "xx"]
        assert comm.broadcast_bytes(bytearray(b"tree") if rank == 0 else None) == b"tree"
        assert comm.all_to_all_bytes([bytes([rank]) * to for to in range(3)]) == [bytes([at]) * rank for at in range(3)]
        assert comm.all_reduce_bytes(b"abc"[rank:], operator.add) == b"abcbcc"

    on_threads(RANKS, run)


def test_split_and_subgroup():
    def run(comm):
        part = comm.split(None if comm.rank == 1 else 7, key=-comm.rank)
        if part is None:
            return None
        with part, comm.subgroup([0, 2]) as pair:
            return part.all_gather_object(comm.rank), pair.all_gather_object(comm.rank)

    assert on_threads(RANKS, run) == [([2, 0], [0, 2]), None, ([2, 0], [0, 2])]


@pytest.mark.parametrize("transport", ["shm", "tcp"])
def test_an_id_joins_after_travelling_in_any_form(transport):
    made = UniqueId()
    ids = [pickle.loads(pickle.dumps(made)), UniqueId.from_bytes(bytes(made)), UniqueId.parse(f" {made}\n".upper())]
    assert set(ids) == {made} and str(made)[:32] not in repr(made)

    def run(rank):
        with Communicator.join(ids[rank], rank, RANKS, transport=transport, timeout=DEADLINE) as comm:
            return comm.all_gather_object(comm.transport((rank + 1) % RANKS))

    with ThreadPoolExecutor(RANKS) as pool:
        assert list(pool.map(run, range(RANKS))) == [[transport] * RANKS] * RANKS


def test_threads_join_by_name():
    with ThreadPoolExecutor(2) as pool:
        comms = pool.map(functools.partial(Communicator.join_named, "job", ranks=2, timeout=DEADLINE), range(2))
    assert [(comm.rank, comm.ranks, comm.backend, comm.device) for comm in comms] == [
        (r, 2, "cpu", None) for r in (0, 1)
    ]
