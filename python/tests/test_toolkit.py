"""Values, objects, scans, fixed point, batches, labels and statistics."""

import operator
import pickle
import random
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from nccl_stub import Communicator, Error, InvalidArgumentError
from support import DEADLINE, launched, on_threads, outcomes


def test_values_are_pythons_own_numbers():
    def rank(comm):
        reduce, r = comm.all_reduce_value, comm.rank
        found = [reduce(r), reduce(r / 2), reduce(np.float32(r), "max"), reduce(np.int8(100)), reduce(-r, "min")]
        found += [reduce(r, "avg"), reduce(r > 0), reduce(r > 0, "min"), reduce(np.bool_(r == 2), "bit_or")]
        found += [reduce(2**63 - 1), reduce(-(2**40) - 1), reduce([0, 0.25, 2][r]), reduce(r + 2, "prod")]
        for bad, kind in [(2**63, InvalidArgumentError), ("1", TypeError), (np.ones(2), TypeError), (1j, TypeError)]:
            with pytest.raises(kind):
                reduce(bad)
        return found

    expected = [3, 1.5, 2.0, 300, -2, 1.0, 2, False, True, 3 * (2**63 - 1), -3 * (2**40 + 1), 2.25, 24]
    assert [repr(found) for found in on_threads(3, rank)] == [repr(expected)] * 3


def test_objects_are_gathered_scattered_sent_and_reduced():
    def rank(comm):
        own, everyone = {"rank": comm.rank}, [{"rank": r} for r in range(3)]
        with pytest.raises(InvalidArgumentError, match="one item for each rank"):
            comm.scatter_object(None, comm.rank)
        with pytest.raises(InvalidArgumentError, match="there are 2 blocks"):
            comm.scatter_object([1, 2], comm.rank)
        assert comm.gather_object(own, 1) == (everyone if comm.rank == 1 else None)
        assert comm.scatter_object(everyone if comm.rank == 0 else None) == own
        assert comm.all_reduce_object([own], operator.add) == everyone
        comm.send_object(own, (comm.rank + 1) % 3)
        assert comm.recv_object((comm.rank - 1) % 3) == everyone[comm.rank - 1]

    on_threads(3, rank)


def test_scans_give_row_offsets():
    def rank(comm):
        rows, ends, starts, least = np.array([10 + comm.rank]), np.array([-1]), np.array([-1]), np.array([2.0])
        comm.scan(rows, ends)
        comm.exclusive_scan(rows, starts)
        comm.exclusive_scan_in_place(least, "min")
        with pytest.raises(InvalidArgumentError, match="avg"):
            comm.scan_in_place(rows, "avg")
        return starts[0], ends[0], least[0]

    assert on_threads(3, rank) == [(0, 10, np.inf), (10, 21, 2), (21, 33, 2)]


def test_fixed_point_sums_do_not_depend_on_the_rank_count():
    values = np.random.default_rng(1).normal(size=1000) * 1e6

    def rank(comm):
        own = values[comm.rank :: comm.ranks]
        fixed = comm.fixed_point(abs(own).max(), len(own))
        for bad in [np.nan, 1e9, np.array([1.0, np.nan])]:
            with pytest.raises(InvalidArgumentError, match="overflow"):
                fixed.encode(bad)
        with pytest.raises(InvalidArgumentError, match="overflow"):
            fixed.with_fraction_bits(60)
        assert fixed.with_fraction_bits(2).encode(-1.3) == -5
        return fixed.decode(comm.all_reduce_value(fixed.encode(own).sum()))

    (total,) = {total for ranks in (1, 2, 5) for total in on_threads(ranks, rank)}
    assert total == pytest.approx(values.sum(), abs=1e-5)


def test_a_batch_pairs_a_thread_pools_calls_by_key():
    def rank(comm):
        histograms = {key: np.full(64, index + comm.rank) for index, key in enumerate([*range(40), "7", "age"])}
        keys = random.Random(comm.rank).sample(list(histograms), len(histograms))
        with comm.batch() as batch, ThreadPoolExecutor(4) as pool:
            list(pool.map(lambda key: batch.all_reduce_in_place(key, histograms[key]), keys))
            with pytest.raises(InvalidArgumentError, match="key 3 is used twice"):
                batch.all_reduce_in_place(np.int64(3), np.ones(1))
        assert [set(histogram) for histogram in histograms.values()] == [{2 * index + 1} for index in range(42)]

        with pytest.raises(InvalidArgumentError, match="not open"):
            batch.all_reduce_in_place(0, np.ones(1))
        with pytest.raises(InvalidArgumentError, match="keys 0 and 'a' overlap"), comm.batch() as batch:
            batch.all_reduce_in_place(0, histograms[0])
            batch.all_reduce_in_place("a", histograms[0][5:])
        with pytest.raises(TypeError, match="integer or text"), comm.batch() as batch:
            batch.all_reduce_in_place(0, histograms[0])
            batch.all_reduce_in_place(1.5, histograms[1])
        assert comm.all_reduce_value(histograms[0][0]) == 2

    on_threads(2, rank)


@pytest.mark.parametrize(("key", "length"), [("age", 3), ("aged", 4)])
def test_batches_that_differ_name_the_key(key, length):
    def rank(comm):
        with comm.batch() as batch:
            batch.all_reduce_in_place(*((key, np.ones(length)) if comm.rank else ("age", np.ones(4))))

    assert all(error.kind == "mismatch" and 'key "age"' in str(error) for error in outcomes(2, rank))


def test_two_threads_overlapping_collectives_raise():
    waiting = threading.Event()
    comm, peer = Communicator.local(2, timeout=DEADLINE, interrupt=waiting.set)
    with comm, peer, ThreadPoolExecutor(1) as pool:
        first = pool.submit(comm.all_reduce_in_place, np.ones(4))
        assert waiting.wait(DEADLINE)
        for call in [lambda: comm.labelled("other").all_reduce_in_place(np.ones(4)), first.result]:
            with pytest.raises(Error, match="two threads at once.*batch"):
                call()
        with pytest.raises(Error, match="two threads at once"):
            peer.recv(np.ones(1), 0)


def mismatched_labels():
    with Communicator.from_env(timeout=DEADLINE) as comm:
        with comm.labelled("the same") as view:
            assert view.all_reduce_value(1) == comm.ranks
        with pytest.raises(Error) as raised:
            comm.labelled("gain" if comm.rank == comm.ranks - 1 else "höhe").all_reduce_in_place(np.ones(4))
        assert raised.value.kind == "mismatch" and '"gain"' in str(raised.value) and '"höhe"' in str(raised.value)


@pytest.mark.parametrize(("ranks", "transport"), [(2, "auto"), (4, "tcp")])
def test_processes_show_each_others_labels(ranks, transport):
    launched(ranks, mismatched_labels, NCCL_STUB_TRANSPORT=transport)


def test_statistics_name_the_late_rank():
    def rank(comm):
        for _ in range(3):
            time.sleep(0.15 * (comm.rank == 1))
            comm.labelled("histogram").start_all_reduce(np.ones(64)).wait()
        return pickle.loads(pickle.dumps(comm.stats()))

    for stats in on_threads(3, rank):
        (row,) = stats.rows
        assert (row.operation, row.label, row.calls, row.bytes) == ("all_reduce", "histogram", 3, 1536)
        assert stats.slowest() == (1, stats.waited_for[1]) and stats.waited_for[1] > 0.1
        assert stats.rank == 1 or row.waiting > 0.1
        assert "histogram" in str(stats) and "rank 1 is the slowest" in str(stats)
