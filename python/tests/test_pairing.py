"""Programs that could pair the wrong calls, use one array twice, hang or exhaust memory, and get an error instead."""

import contextlib
import itertools
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from nccl_stub import Communicator, Error, InvalidArgumentError
from support import DEADLINE, on_threads, outcomes, output_of, program


def in_a_batch(comm, values, fails):
    with comm.batch() as batch:
        batch.all_reduce_in_place("age", values)
        if fails:
            raise KeyError


def in_a_group(comm, values, fails):
    with comm.group() as group:
        if fails:
            raise KeyError
        group.all_reduce_in_place(values)


def by_swapping(comm, values, fails):
    theirs = np.empty_like(values)
    with comm.group() as group:
        group.send(values, 1 - comm.rank)
        group.recv(theirs, 1 - comm.rank)
        if fails:
            raise KeyError
    values += theirs


def in_a_request_that_is_refused_at_once(comm, values, fails):
    comm.start_all_reduce(values[::2] if fails else values).wait()


def in_a_request_that_is_refused_later(comm, values, fails):
    comm.start(lambda group: group.all_reduce(values, np.empty(1, int) if fails else values)).wait()


WAYS = [in_a_batch, in_a_group, by_swapping, in_a_request_that_is_refused_at_once, in_a_request_that_is_refused_later]


def second_sum(add, failing_ranks):
    def rank(comm):
        with contextlib.suppress(KeyError, InvalidArgumentError):
            add(comm, np.full(4, 1), comm.rank in failing_ranks)
        add(comm, values := np.full(4, 100), False)
        return values.tolist()

    return outcomes(2, rank)


@pytest.mark.parametrize("add", WAYS)
def test_the_call_after_one_that_a_rank_alone_abandoned_is_a_mismatch(add):
    for error in second_sum(add, [1]):
        assert isinstance(error, Error) and error.kind == "mismatch" and "after abandoning 1" in str(error), error


@pytest.mark.parametrize("add", WAYS)
def test_ranks_that_all_abandon_a_call_go_on(add):
    assert second_sum(add, [0, 1]) == [[200] * 4] * 2


def test_a_refused_blocking_call_may_be_corrected():
    def rank(comm):
        values = np.ones(4)
        if comm.rank == 1:
            with pytest.raises(InvalidArgumentError):
                comm.all_reduce(values, np.ones(3))
            with pytest.raises(InvalidArgumentError), comm.group() as group:
                group.all_reduce(values, np.ones(3))
        comm.all_reduce_in_place(values)
        return values[0]

    assert on_threads(2, rank) == [2, 2]


def test_a_refused_request_that_nobody_waits_for_shows_in_synchronize():
    (comm,) = Communicator.local(1)
    for _ in range(50):
        request = comm.start(lambda group: group.all_gather(np.ones(1), np.ones(2)))
        with pytest.raises(InvalidArgumentError, match="nobody has waited for.*all_gather"):
            comm.synchronize()
        with pytest.raises(InvalidArgumentError, match="all_gather"):
            request.wait()
    with pytest.raises(InvalidArgumentError, match="nobody has waited for"), comm:
        comm.start(lambda group: group.all_gather(np.ones(1), np.ones(2)))


@pytest.mark.parametrize("first, second", [(0, 1), (1, 0), (1, 1)])
def test_a_request_may_not_overlap_another_threads_collective(first, second):
    waiting = threading.Event()
    comm, _peer = Communicator.local(2, timeout=DEADLINE, interrupt=waiting.set)
    calls = [comm.all_reduce_in_place, lambda values: comm.start_all_reduce(values).wait()]
    with ThreadPoolExecutor(1) as pool:
        earlier = pool.submit(calls[first], np.ones(2))
        assert waiting.wait(DEADLINE)
        for call in [lambda: calls[second](np.ones(2)), earlier.result]:
            with pytest.raises(Error, match="two threads at once.*A lock is no cure"):
                call()


@pytest.mark.parametrize("first", ["send", "recv"])
@pytest.mark.parametrize("part", [slice(0, 6), slice(5, 8), slice(2, 3)])
def test_a_group_may_not_receive_into_an_array_that_it_sends_or_receives(first, part):
    comm, _peer = Communicator.local(2, timeout=DEADLINE)
    values = np.ones(8)

    def add(group):
        getattr(group, first)(values[:6], 1)
        group.send(np.ones(1), 1)
        group.recv(values[part], 1)

    words = rf"{first} \(call 1 of the group\) and recv \(call 3 of the group\) overlap"
    with pytest.raises(InvalidArgumentError, match=words), comm.group() as group:
        add(group)
    with pytest.raises(InvalidArgumentError, match=words):
        comm.start(add)


def test_a_group_may_use_one_array_in_turn_and_send_it_to_many():
    def rank(comm):
        values = np.full((3, 100_000), comm.rank + 1)
        with comm.group() as group:
            group.all_reduce_in_place(values[0])
            group.all_reduce_in_place(values[0])
            for step in (1, 2):
                group.send(values[0], (comm.rank + step) % 3)
                group.recv(values[step], (comm.rank - step) % 3)
        return np.unique(values).tolist()

    assert on_threads(3, rank) == [[18]] * 3


def waits_in_a_handler_too():
    comm, peer = Communicator.local(2, timeout=DEADLINE)
    request = comm.start_all_reduce(total := np.ones(4))

    def handle(*_):
        threading.Timer(0.2, peer.all_reduce_in_place, [np.ones(4)]).start()
        request.wait()
        print("handled")

    signal.signal(signal.SIGALRM, handle)
    signal.setitimer(signal.ITIMER_REAL, 0.2)
    request.wait()
    print(total[0])


def test_a_signal_handler_may_wait_for_the_request_that_it_interrupted():
    assert output_of(program(waits_in_a_handler_too)).split() == ["handled", "2.0"]


def test_a_call_may_be_added_to_a_batch_while_its_thread_is_adding_one():
    (comm,) = Communicator.local(1)

    class Key(str):
        def __hash__(self):
            batch.all_reduce_in_place(time.monotonic_ns(), np.ones(1))
            return 0

    with comm.batch() as batch:
        batch.all_reduce_in_place(Key("age"), np.ones(1))


def test_an_endless_iterable_is_refused():
    def endless(item):
        yield from itertools.repeat(item, 100_000)
        pytest.fail("the iterable was read on and on")

    (comm,) = Communicator.local(1)
    one = np.ones(1)
    for call in [
        lambda: comm.all_gather_v(one, one, endless(1)),
        lambda: comm.reduce_scatter_v_in_place(one, endless(1)),
        lambda: comm.all_to_all_v(one, [1], [0], np.ones(1), [1], endless(0)),
        lambda: comm.subgroup(endless(0)),
        lambda: comm.all_to_all_bytes(endless(b"")),
        lambda: comm.scatter_bytes(endless(b"")),
        lambda: comm.scatter_object(endless(None)),
    ]:
        with pytest.raises(InvalidArgumentError, match="for each rank"):
            call()
    comm.barrier()


def test_a_product_of_integers_does_not_wrap():
    assert on_threads(3, lambda comm: comm.all_reduce_value(-(2**40), "prod")) == [-(2**120)] * 3
