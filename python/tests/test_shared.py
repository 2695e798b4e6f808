"""Shared buffers, through the buffer protocol and DLPack."""

import gc
import os

import nccl_stub
import numpy as np
import pytest
from nccl_stub import Communicator
from support import launched, output_of, program


def sums_in_place():
    comm = Communicator.from_env()
    whole = np.asarray(comm.alloc_shared(100_000, np.float32))
    assert whole.dtype == np.float32 and not whole.any()
    whole[:] = comm.rank + 1
    comm.all_reduce_in_place(whole[10:90_000].reshape(-1, 10))
    assert (whole[10:90_000] == 6).all() and (whole[:10] == comm.rank + 1).all()
    with open("/proc/self/maps") as maps:
        assert any(line.startswith(f"{whole.ctypes.data:x}-") and " rw-s " in line for line in maps)
    print("shared")


def test_processes_share_a_buffer_and_reduce_any_part_of_it():
    assert launched(3, sums_in_place).count("shared") == 3


@pytest.mark.parametrize("dtype", ["f64", " F64 ", "float64", np.float64, np.dtype("float64"), float])
def test_a_type_may_be_named_as_numpy_names_it(dtype):
    buffer = Communicator.local(1)[0].alloc_shared(3, dtype)
    assert (len(buffer), buffer.dtype, memoryview(buffer).format, bytes(buffer)) == (3, "f64", "d", bytes(24))


def test_both_protocols_show_the_same_memory_and_keep_it_alive():
    with Communicator.local(1)[0] as comm:
        buffer = comm.alloc_shared(5, "i16")
        comm.all_reduce_in_place(buffer)
        assert len(np.asarray(comm.alloc_shared(0))) == 0
    first, second = np.asarray(buffer), np.from_dlpack(buffer)
    buffer.__dlpack__(), buffer.__dlpack__(max_version=(1, 0))
    del buffer
    gc.collect()
    first[2] = 7
    del first
    assert second.dtype == np.int16 and second.tolist() == [0, 0, 7, 0, 0]


def test_types_that_only_dlpack_has_can_be_reduced():
    (comm,) = Communicator.local(1)
    buffer = comm.alloc_shared(4, "bfloat16")
    comm.all_reduce_in_place(buffer)
    with pytest.raises(BufferError, match="DLPack"):
        memoryview(buffer)


def test_bad_requests_are_errors_that_leave_the_communicator_usable():
    (comm,) = Communicator.local(1)
    for count, dtype, words in [(1 << 60, "f64", "cannot allocate"), (-1, "f32", "count"), (1, "text", "data type")]:
        with pytest.raises(nccl_stub.Error, match=words):
            comm.alloc_shared(count, dtype)
    comm.barrier()


def forks_with_a_shared_buffer():
    comm = Communicator.from_env()
    values = np.asarray(comm.alloc_shared(100_000, "i64"))
    values[:] = 1
    reader, writer = os.pipe()
    if (child := os.fork()) == 0:
        values[:50_000] = 7
        os.read(reader, 1)
        os._exit(0 if values.sum() == 7 * 50_000 + 50_000 else 1)
    values[50_000:] = 2
    comm.all_reduce_in_place(values[50_000:])
    os.write(writer, b"!")
    assert os.waitpid(child, 0)[1] == 0, "the child saw its parent's writes"
    comm.all_reduce_in_place(values)
    assert values[[0, -1]].tolist() == [2, 8]
    with open("/proc/self/maps") as maps:
        assert any(line.startswith(f"{values.ctypes.data:x}-") and " rw-s " in line for line in maps)


def test_a_forked_child_has_a_copy_of_its_own():
    launched(2, forks_with_a_shared_buffer)


def allocates_alone():
    def resident():
        with open("/proc/self/statm") as statm:
            return int(statm.read().split()[1]) * os.sysconf("SC_PAGESIZE")

    (comm,) = Communicator.local(1)
    before = resident()
    buffer = comm.alloc_shared(32 << 20, "u8")
    assert resident() - before >= len(buffer)


def test_a_buffer_that_is_not_shared_counts_as_in_use_at_once():
    output_of(program(allocates_alone))
