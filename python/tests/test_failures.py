"""Lost, slow and interrupted ranks end in exceptions that carry the rank."""

import contextlib
import logging
import os
import pickle
import signal
import threading
import time

import numpy as np
import pytest
from nccl_stub import Communicator, Error, InvalidArgumentError, UniqueId
from support import DEADLINE, finish, outcomes, output_of, program, started


def test_an_exception_in_a_with_block_reaches_the_peers():
    def run(comm):
        if comm.rank == 1:
            raise MemoryError("the table is too big")
        comm.barrier()

    first, own, last = outcomes(3, run)
    assert isinstance(own, MemoryError)
    for error in first, pickle.loads(pickle.dumps(last)):
        assert (type(error), error.kind, error.rank) == (Error, "aborted", 1)
        assert "MemoryError: the table is too big" in str(error)


def test_a_reducer_that_raises_fails_every_rank():
    def merge(left, right):
        raise KeyError("bad sketch")

    own, peer = outcomes(2, lambda comm: comm.all_reduce_bytes(b"x", merge))
    assert isinstance(own, KeyError) and (peer.rank, "bad sketch" in str(peer)) == (0, True)


def test_a_timeout_names_the_missing_rank_sticks_and_is_logged(caplog):
    waiting, absent = Communicator.local(2, timeout=0.2)
    with waiting, caplog.at_level(logging.WARNING, "nccl_stub"):
        for _ in range(2):
            with pytest.raises(Error) as raised:
                waiting.barrier()
            assert (raised.value.kind, raised.value.rank) == ("timeout", 1)
        assert waiting.failure().kind == "timeout"
    assert "the communicator failed" in caplog.text
    absent.close()


def test_leaving_the_block_reports_a_request_that_nobody_waited_for():
    comm, peer = Communicator.local(2, timeout=DEADLINE)
    with pytest.raises(Error) as raised, comm:
        comm.start_all_reduce(np.ones(2))
        peer.close()
    assert (raised.value.kind, raised.value.rank) == ("rank_left", 1)
    with pytest.raises(InvalidArgumentError, match="closed"):
        comm.barrier()
    comm.close()


def test_the_interrupt_setting_ends_a_join():
    with pytest.raises(Error, match="interrupted"):
        Communicator.join_named("nobody comes", 0, 2, interrupt=lambda: True, timeout=DEADLINE)


def join_and_die(text):
    comm = Communicator.join(UniqueId.parse(text), 0, 2, timeout=DEADLINE)
    comm.barrier()
    os.kill(os.getpid(), signal.SIGKILL)


def test_the_survivor_of_a_killed_rank_shrinks():
    unique_id = UniqueId()
    with started(program(join_and_die, str(unique_id))), Communicator.join(unique_id, 1, 2, timeout=DEADLINE) as comm:
        with pytest.raises(Error) as raised:
            comm.barrier()
            comm.barrier()
        assert (raised.value.kind, raised.value.rank) == ("rank_lost", 0)
        with comm.shrink() as survivors:
            assert survivors.all_gather_object(comm.rank) == [1]


def wait_until_interrupted(text, place):
    """Blocks at `place`. Another thread, which must be able to run meanwhile, then sends Ctrl-C."""
    signal.signal(signal.SIGINT, signal.default_int_handler)
    sent = []

    def press():
        sent.append(time.monotonic())
        os.kill(os.getpid(), signal.SIGINT)

    timer = threading.Timer(0.3, press)
    with contextlib.suppress(KeyboardInterrupt):
        if place == "join":
            timer.start()
        comm = Communicator.join(UniqueId.parse(text), 0, 3 if place == "join" else 2, timeout=DEADLINE)
        timer.start()
        comm.all_reduce_in_place(np.ones(4)) if place == "collective" else comm.start_all_reduce(np.ones(4)).wait()
        raise AssertionError("the call returned")
    print(time.monotonic() - sent[0])


@pytest.mark.parametrize("place", ["join", "collective", "request"])
def test_ctrl_c_frees_a_blocked_call_and_tells_the_peers(place):
    unique_id = UniqueId()
    with started(program(wait_until_interrupted, str(unique_id), place)) as child:
        with pytest.raises(Error, match=None if place == "join" else "interrupted") as raised:
            comm = Communicator.join(unique_id, 1, 3 if place == "join" else 2, timeout=DEADLINE)
            child.wait(DEADLINE)
            comm.barrier()
        # Far below the timeout, with room for a busy machine. benches/python/overheads.py measures the delay.
        assert float(finish(child)) < 5
    assert raised.value.rank == 0


def end_with_work_in_flight():
    global kept
    kept = Communicator.local(2, timeout=DEADLINE)
    threading.Thread(target=kept[0].barrier, daemon=True).start()
    first, second = Communicator.local(2, timeout=DEADLINE)
    first.start_all_reduce(np.ones(4))
    second.start_all_reduce(np.ones(4))
    if (child := os.fork()) == 0:
        with pytest.raises(InvalidArgumentError, match="fork"):
            kept[1].barrier()
        raise SystemExit
    print(os.waitpid(child, 0)[1], kept[1].failure())


def test_the_interpreter_exits_and_forks_with_work_in_flight():
    assert output_of(program(end_with_work_in_flight)) == "0 None\n"
