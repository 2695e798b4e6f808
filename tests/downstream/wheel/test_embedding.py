"""A wheel that embeds the crate, beside our own wheel and without it."""

import os
import signal
import socket
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import dask.array
import nccl_stub
import nccl_stub.dask
import numpy as np
import pytest
import trainer
from distributed import Client, LocalCluster
from nccl_stub import Communicator, _hand_off
from support import COMMAND, DEADLINE, on_threads, outcomes, output_of

X = np.random.default_rng(0).normal(size=999)
Y = X**3


def shard(rank):
    """Of three, with the second empty."""
    rows = [slice(0, 100), slice(0, 0), slice(100, None)][rank]
    return X[rows].tolist(), Y[rows].tolist()


def with_bad_target(rank):
    x, y = shard(rank)
    return x, [float("inf"), *y[1:]] if rank == 2 else y


@pytest.fixture(scope="module")
def client():
    settings = {"n_workers": 3, "threads_per_worker": 1, "host": "127.0.0.1", "dashboard_address": None}
    with LocalCluster(**settings) as cluster, Client(cluster) as client:
        yield client


def on_dask(client, function, y):
    columns = dask.array.from_array(X, chunks=((100, 0, 899),)), dask.array.from_array(y, chunks=((100, 0, 899),))
    return nccl_stub.dask.map_shards(client, function, *columns, timeout=DEADLINE)


def test_under_dask_it_trains_one_machines_model_and_a_ranks_own_error_ends_the_job(client):
    def train(comm, x, y):
        return trainer.train(x.tolist(), y.tolist())

    assert on_dask(client, train, Y) == [trainer.train(X.tolist(), Y.tolist())] * 3
    for _ in range(5):
        with pytest.raises(ValueError, match="a target is infinite"):
            on_dask(client, train, np.append(Y[:-1], np.inf))


def test_under_dask_another_thread_must_be_given_the_communicator(client):
    def count(comm, x, y):
        with ThreadPoolExecutor(1) as pool:
            return str(pool.submit(trainer.count_on_pool).exception()), pool.submit(
                trainer.count_on_pool, comm
            ).result()

    for refusal, ranks in on_dask(client, count, Y):
        assert "pass its comm" in refusal and ranks == 3


def test_an_error_in_the_extension_fails_the_python_communicator_with_the_same_cause():
    def run(comm):
        with pytest.raises((ValueError, nccl_stub.Error)):
            trainer.train(*with_bad_target(comm.rank), comm=comm)
        comm.barrier()

    for _ in range(20):
        for error in outcomes(3, run):
            assert (error.kind, error.rank) == ("aborted", 2)
            assert str(error).endswith("ValueError: a target is infinite")


def test_a_mismatch_in_the_extension_keeps_its_kind_on_both_sides():
    def run(comm):
        with pytest.raises(nccl_stub.Error, match="rank 1 has 0.1") as raised:
            trainer.train(*shard(comm.rank), 0.1 if comm.rank == 1 else 0.3, comm)
        return [(error.kind, error.rank) for error in (raised.value, comm.failure())]

    for _ in range(20):
        assert on_threads(3, run) == [[("mismatch", 1)] * 2] * 3


@pytest.mark.parametrize("has_joined", [False, True])
def test_an_exception_in_python_ends_the_extensions_wait_with_that_cause(has_joined):
    def run(comm):
        if has_joined:
            trainer.count_on_pool(comm)
        if comm.rank == 1:
            raise KeyError("no such column")
        trainer.count_on_pool(comm)

    for _ in range(20):
        first, _own, third = outcomes(3, run)
        for error in (first, third):
            assert (error.kind, error.rank) == ("aborted", 1)
            assert "no such column" in str(error)


def test_the_extension_has_the_same_ranks_and_settings_and_joins_once():
    def run(comm):
        with comm.split(0, -comm.rank) as backwards:
            kept = trainer.Kept(backwards)
            assert trainer.count_on_pool(backwards) == 3
            assert [row.calls for row in backwards.stats().rows if row.label == "hand-off"] == [1]
            return kept.place()

    found = on_threads(3, run, transport="tcp")
    assert found == [(2, [2, 1, 0], "tcp"), (1, [2, 1, 0], None), (0, [2, 1, 0], "tcp")]


def test_the_python_communicators_timeout_and_interrupt_hold_in_the_extension():
    def run(comm):
        kept = trainer.Kept(comm)
        comm.barrier()
        joined.set()
        return kept.barrier() if comm.rank == 0 else ended.wait(DEADLINE)

    def first_error(**config):
        def watched(comm):
            try:
                return run(comm)
            finally:
                ended.set()

        joined.clear()
        ended.clear()
        return outcomes(2, watched, **config)[0]

    joined, ended = threading.Event(), threading.Event()
    assert "interrupted" in str(first_error(interrupt=joined.is_set))
    error = first_error(timeout=3)
    assert (error.kind, error.rank) == ("timeout", 1)


def test_closing_the_python_communicator_leaves_the_extensions_even_if_that_is_kept():
    kept = {}

    def run(comm):
        kept[comm.rank] = trainer.Kept(comm)
        kept[comm.rank].barrier()
        if comm.rank == 0:
            kept[0].barrier()

    error, _ = outcomes(2, run)
    assert (error.kind, error.rank) == ("rank_left", 1)


@pytest.mark.parametrize("on_pool", [True, False])
def test_ctrl_c_ends_a_wait_and_the_peers_are_told(on_pool):
    first, second = Communicator.local(2, timeout=DEADLINE)
    with ThreadPoolExecutor(1) as pool:
        joining = pool.submit(trainer.Kept, second)
        kept = trainer.Kept(first)
        joining.result()
    threading.Timer(0.3, os.kill, (os.getpid(), signal.SIGINT)).start()
    began = time.monotonic()
    with pytest.raises(KeyboardInterrupt):
        trainer.count_on_pool(first) if on_pool else kept.barrier()
    assert time.monotonic() - began < DEADLINE / 2
    with pytest.raises(nccl_stub.Error, match="rank 0 aborted.*(KeyboardInterrupt|interrupted)"):
        second.barrier()


def test_a_wheel_of_another_protocol_is_refused_by_name(monkeypatch):
    (comm,) = Communicator.local(1)
    monkeypatch.setattr(_hand_off, "PROTOCOL", 99)
    monkeypatch.setattr(nccl_stub, "__version__", "9.0.0")
    with pytest.raises(nccl_stub.Error, match=r"nccl_stub 9.0.0 speaks hand-off protocol 99.* embeds nccl-stub \d"):
        trainer.count_on_pool(comm)
    monkeypatch.setitem(sys.modules, "nccl_stub._hand_off", None)
    with pytest.raises(nccl_stub.Error, match="has no hand-off"):
        trainer.count_on_pool(comm)


def test_without_our_wheel_it_joins_the_launchers_job_and_errors_keep_their_kind_and_rank():
    program = """
import os, sys
sys.modules["nccl_stub"] = None
import trainer
assert trainer.count_on_pool() == 2
try:
    trainer.train([], [], float(os.environ["NCCL_STUB_RANK"]))
except RuntimeError as error:
    os.write(1, f"{error.kind} {error.rank};".encode())
"""
    assert output_of([*COMMAND, "run", "-n", "2", "--", sys.executable, "-c", program]).count("mismatch 1;") == 2


def test_under_a_launcher_with_a_named_rendezvous_the_halves_of_a_split_stay_apart():
    program = """
import nccl_stub, trainer
with nccl_stub.Communicator.from_env(timeout=30) as comm, comm.split(comm.rank // 3) as part:
    assert trainer.count_on_pool(part) == part.ranks
"""
    with socket.create_server(("127.0.0.1", 0)) as unused:
        address = f"127.0.0.1:{unused.getsockname()[1]}"
    output_of([*COMMAND, "run", "-n", "5", "--", sys.executable, "-c", program], NCCL_COMM_ID=address)
