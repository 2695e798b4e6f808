"""Which arrays and settings are taken as they are, and how the rest are refused."""

import array
import ctypes
import mmap
import pickle
import sys

import numpy as np
import pytest
from nccl_stub import Communicator, Error, InvalidArgumentError, UniqueId
from numpy.testing import assert_array_equal
from support import OnlyDlpack, on_threads, outcomes

PROTOCOLS = pytest.mark.parametrize("wrap", [lambda values: values, OnlyDlpack], ids=["buffer", "dlpack"])


@pytest.fixture
def comm():
    with Communicator.from_env() as comm:
        yield comm
        assert comm.all_gather_object("still usable") == ["still usable"]


def read_only(values):
    values.flags.writeable = False
    return values


@PROTOCOLS
@pytest.mark.parametrize("dtype", ["i1", "u1", "i2", "u2", "i4", "u4", "i8", "u8", "f2", "f4", "f8"])
def test_each_number_type_is_reduced_as_itself(wrap, dtype):
    inputs = np.array([[-1, 5], [2, -3]]).astype(dtype)

    def run(comm):
        values = inputs[comm.rank].copy()
        comm.all_reduce_in_place(wrap(values), "max")
        assert_array_equal(values, inputs.max(0))

    on_threads(2, run)


@PROTOCOLS
@pytest.mark.parametrize("shape", [(), (0,), (3, 0), (1, 1), (2, 3, 4)])
def test_any_shape_is_a_flat_run(wrap, shape):
    def run(comm):
        values = np.full(shape, comm.rank + 1.0)
        comm.all_reduce_in_place(wrap(values))
        assert_array_equal(values, np.full(shape, 3.0))

    on_threads(2, run)


@pytest.mark.parametrize(
    "make",
    [
        lambda: bytearray(2),
        lambda: mmap.mmap(-1, 2),
        lambda: array.array("d", [0, 0]),
        lambda: (ctypes.c_long * 2)(),
        lambda: memoryview(bytearray(9))[1:].cast("f"),
    ],
    ids=["bytearray", "mmap", "array", "ctypes", "unaligned"],
)
def test_anything_with_a_buffer(make):
    def run(comm):
        values = make()
        values[1] = comm.rank + 1
        comm.all_reduce_in_place(values)
        return values[0], values[1]

    assert on_threads(2, run) == [(0, 3)] * 2


@PROTOCOLS
@pytest.mark.parametrize("dtype", [bool, np.complex64, np.complex128])
def test_bools_and_complex_numbers_move_but_do_not_reduce(comm, wrap, dtype):
    sent, received = np.array([1, 0, 2]).astype(dtype), np.zeros(3, dtype)
    comm.all_gather(wrap(read_only(sent)), wrap(received))
    assert_array_equal(received, sent)
    with pytest.raises(InvalidArgumentError, match=f"sum needs integers or floats, not {sent.dtype}"):
        comm.all_reduce_in_place(wrap(received))


@PROTOCOLS
@pytest.mark.parametrize(
    "values, cause",
    [
        (read_only(np.ones(4)), "is read-only"),
        (np.ones(8)[::2], "is not C-contiguous"),
        (np.ones(4)[::-1], "is not C-contiguous"),
        (np.ones((2, 3), order="F"), "is not C-contiguous"),
        (np.ones(4, np.dtype("f4").newbyteorder()), "byte order"),
        (np.ones(4, object), "holds object|cannot be used in place"),
        (np.ones(4, np.longdouble), "holds float128|cannot be used in place"),
        (np.ones(4, "i4,f4"), "holds .*f0|cannot be used in place"),
        (np.ones(4, "datetime64[s]"), "cannot be used in place"),
    ],
)
def test_an_array_that_would_need_a_copy_or_a_cast_is_refused(comm, wrap, values, cause):
    with pytest.raises(InvalidArgumentError, match=f"all_reduce_in_place: the buffer .*({cause})"):
        comm.all_reduce_in_place(wrap(values))


def test_an_old_dlpack_capsule_is_only_read(comm):
    values, out = np.arange(3.0), np.zeros(3)
    old = OnlyDlpack(values)
    old.__dlpack__ = lambda stream=None: values.__dlpack__()
    comm.all_gather(old, out)
    assert_array_equal(out, values)
    with pytest.raises(InvalidArgumentError, match="read-only"):
        comm.all_gather(out, old)


@PROTOCOLS
def test_no_reference_to_an_array_is_left(comm, wrap):
    values = np.ones(3)
    wrapped = wrap(values)
    before = sys.getrefcount(values)
    comm.all_reduce_in_place(wrapped)
    with pytest.raises(InvalidArgumentError):
        comm.all_reduce_in_place(wrapped, "bit_or")
    assert sys.getrefcount(values) == before


@pytest.mark.parametrize(
    "call, kind, cause",
    [
        (
            lambda c: c.all_reduce(np.ones(2, "f4"), np.ones(2, "i4")),
            ValueError,
            "holds f32 but the receive buffer i32",
        ),
        (lambda c: c.all_reduce(np.ones(2), np.ones(3)), ValueError, "has 3 elements: expected 2"),
        (lambda c: c.all_reduce(b"ab", b"cd"), ValueError, "the receive buffer is read-only"),
        (lambda c: c.all_reduce([1.0], np.ones(1)), TypeError, "the send buffer is of type list"),
        (lambda c: c.all_reduce(np.ones(1), None), TypeError, "the receive buffer is of type NoneType"),
        (lambda c: c.reduce(np.ones(2), None), ValueError, "has 0 elements: expected 2"),
        (lambda c: c.reduce(None, None), ValueError, "None"),
        (lambda c: c.all_reduce_in_place(np.float64(1)), ValueError, "read-only"),
        (lambda c: c.all_reduce_in_place(np.ones(1), "add"), ValueError, "expected one of sum, prod"),
        (lambda c: c.broadcast_in_place(np.ones(1), 1), ValueError, "root 1 is out of range"),
        (lambda c: c.broadcast_in_place(np.ones(1), -1), ValueError, "rank -1 is out of range"),
        (lambda c: c.all_gather_v_in_place(np.ones(1), [-1]), ValueError, "-1 is out of range"),
        (lambda c: c.all_gather_bytes(5), TypeError, "bytes-like"),
        (lambda c: c.split(-1), ValueError, "color -1 is out of range"),
        (pickle.dumps, TypeError, "send a UniqueId"),
        (lambda c: Communicator(), TypeError, "from_env"),
        (lambda c: Communicator.join("ab", 0, 1), TypeError, "UniqueId.parse"),
        (lambda c: UniqueId.from_bytes(b"short"), ValueError, "5 bytes"),
    ],
)
def test_a_bad_argument_names_its_cause(comm, call, kind, cause):
    with pytest.raises(kind, match=cause):
        call(comm)


def test_ranks_with_different_types_of_one_width_disagree():
    errors = outcomes(2, lambda comm: comm.all_reduce_in_place(np.ones(2, ["f4", "i4"][comm.rank])))
    assert [(error.kind, "f32" in str(error), "i32" in str(error)) for error in errors] == [
        ("mismatch", True, True)
    ] * 2


@pytest.mark.parametrize(
    "name, value",
    [
        ("timeout", 0),
        ("timeout", float("nan")),
        ("timeout", "soon"),
        ("device", -1),
        ("backend", "gloo"),
        ("transport", 3),
        ("ports", (1, 70000)),
        ("max_bytes", -1),
        ("interrupt", True),
    ],
)
def test_a_bad_setting_is_named(name, value):
    with pytest.raises(Error, match=f"{name}=.* is not valid") as raised:
        Communicator.from_env(**{name: value})
    assert raised.value.kind == "invalid_config"


def test_settings_may_be_none_or_loosely_typed_but_not_unknown():
    Communicator.from_env(device=None, interrupt=None, timeout=float("inf"), backend=" CPU", ports=[4000, 4100]).close()
    for value in None, 5:
        with pytest.raises(TypeError, match='no setting "time_out": expected one of device'):
            Communicator.from_env(time_out=value)
