"""asyncio, timeouts, table libraries' columns, and running out of memory."""

import asyncio
import os
import resource
import signal
import sys
import time

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from nccl_stub import Communicator, Error, InvalidArgumentError
from support import DEADLINE, launched, program, started


def test_a_wait_that_times_out_can_be_repeated():
    first, second = Communicator.local(2, timeout=DEADLINE)
    with first, second:
        request = first.start_all_reduce(total := np.ones(2))
        for timeout in (0, 0.06):
            with pytest.raises(TimeoutError):
                request.wait(timeout=timeout)
        with pytest.raises(InvalidArgumentError):
            request.wait(float("nan"))
        second.all_reduce_in_place(np.ones(2))
        request.wait(float("inf"))
        request.wait(0)
        assert list(total) == [2, 2]


def test_requests_can_be_awaited_while_the_loop_runs():
    async def main(first, second):
        request = first.start_all_reduce(total := np.ones(2))
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(request, 0.05)
        waiters = [asyncio.ensure_future(request) for _ in range(2)]
        await asyncio.sleep(0.01)
        await asyncio.gather(*waiters, second.start_all_reduce(np.ones(2)))
        await request
        assert list(total) == [2, 2]
        asyncio.get_running_loop().call_later(0.01, second.abort, "enough")
        with pytest.raises(Error, match="enough"):
            await first.start_all_reduce(total)

    asyncio.run(main(*Communicator.local(2, timeout=DEADLINE)))


def wait_for_ever(way):
    signal.signal(signal.SIGINT, signal.default_int_handler)
    comm, _absent = Communicator.local(2, timeout=DEADLINE)

    async def main():
        asyncio.get_running_loop().call_later(0.05, lambda: print("waiting", flush=True))
        await comm.start_all_reduce(np.ones(2))

    if way == "await":
        asyncio.run(main())
    request = comm.start_all_reduce(np.ones(2))
    print("waiting", flush=True)
    request.wait(DEADLINE)


@pytest.mark.parametrize("way", ["await", "timeout"])
def test_ctrl_c_ends_a_program_that_waits(way):
    with started(program(wait_for_ever, way)) as child:
        assert child.stdout.readline() == "waiting\n"
        time.sleep(0.1)
        child.send_signal(signal.SIGINT)
        assert child.communicate(timeout=4)[1].splitlines()[-1] == "KeyboardInterrupt"


@pytest.mark.parametrize(
    "column",
    [
        pd.Series([1.0, 2.0]),
        pd.Series([1, 2], dtype="int64[pyarrow]"),
        pd.array([1.0, 2.0], dtype="Float64"),
        pd.DataFrame({"a": [1.0, 2.0], "b": [3.0, 4.0]}),
        pa.array([1.0, 2.0]),
        pa.array([1.0, None]),
        pa.chunked_array([[1.0], [2.0]]),
        pa.table({"a": [1.0, 2.0], "b": [3.0, 4.0]}),
    ],
    ids=lambda column: type(column).__name__,
)
def test_a_column_is_refused_with_advice_that_works(column):
    (comm,) = Communicator.local(1)
    with pytest.raises((TypeError, InvalidArgumentError), match="pass `") as raised:
        comm.all_reduce_in_place(column)
    comm.all_reduce_in_place(eval(str(raised.value).split("`")[1], {"numpy": np, "column": column, "table": column}))


def short_of_memory():
    size = 64 << 20
    with Communicator.from_env(timeout=DEADLINE) as comm:
        data = bytes(size if comm.rank == 0 else 1)
        arguments = {
            "broadcast_bytes": (data,),
            "all_gather_bytes": (data,),
            "all_to_all_bytes": ([b"", data],),
            "gather_bytes": (data, 1),
            "scatter_bytes": ([b"", data],),
            "all_reduce_bytes": (data, lambda low, high: low),
            "broadcast_object": (data,),
        }
        comm.barrier()
        if comm.rank == 1:
            with open("/proc/self/statm") as statm:
                used = int(statm.read().split()[5]) * os.sysconf("SC_PAGE_SIZE")
            resource.setrlimit(resource.RLIMIT_DATA, (used + size * 3 // 2, resource.RLIM_INFINITY))
        for name, given in arguments.items():
            try:
                getattr(comm, name)(*given)
            except MemoryError:
                print(f"{comm.rank}:{name}", flush=True)
        comm.barrier()


@pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")
def test_room_for_bytes_once_but_not_twice_is_a_memory_error():
    assert [line[:2] for line in launched(2, short_of_memory).split()] == ["1:"] * 7
