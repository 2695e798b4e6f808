"""The parts of LightGBM's C API that its Python package does not offer."""

import ctypes
import struct
from collections.abc import Mapping
from typing import Any

import lightgbm
import numpy as np
import scipy.sparse
from numpy.typing import NDArray

from .._errors import Error
from . import private
from .matrix import Matrix
from .params import Params

_TYPE_CODES = {"float32": 0, "float64": 1, "int32": 2, "int64": 3}
# A dense matrix is put in row order this many values at a time.
_BATCH_VALUES = 1 << 20


def call(name: str, *arguments: Any) -> None:
    """Calls `LGBM_name`. Arrays are passed by address, and a mapping as LightGBM's text of parameters."""
    library = private.library()
    if not hasattr(library, f"LGBM_{name}"):
        raise Error(f"LightGBM {lightgbm.__version__} is not supported: it lacks LGBM_{name}", "unavailable")
    if getattr(library, f"LGBM_{name}")(*map(_as_argument, arguments)) != 0:
        raise lightgbm.basic.LightGBMError(library.LGBM_GetLastError().decode())


def _as_argument(value: Any) -> Any:
    if isinstance(value, Mapping):
        return private.params_as_text(value).encode()
    return ctypes.c_void_p(value.ctypes.data) if isinstance(value, np.ndarray) else value


def warn_of_ignored_aliases(given: Mapping[str, Any], params: Params) -> None:
    """Lets LightGBM read each parameter that was `given` under several names, so that it says which it ignores."""
    repeated: dict[str, Any] = {}
    for main, aliases in private.aliases().items():
        values = {alias: given[alias] for alias in aliases if given.get(alias) is not None}
        # LightGBM's package chooses among the objectives itself, and they may be functions.
        if len(values) > 1 and main != "objective":
            repeated |= values
    if repeated:
        # LightGBM checks the number of classes and the metrics against the objective.
        context = {name: params.plain().get(name) for name in ("objective", "num_class", "verbosity")}
        call("GetSampleCount", 1, context | repeated, ctypes.byref(ctypes.c_int()))


def threads(params: Params) -> int:
    """The number of threads that LightGBM takes."""
    chosen = int(params.number("num_threads", 0))
    openmp_default = getattr(private.library(), "omp_get_max_threads", lambda: 1)
    return chosen if chosen > 0 else int(openmp_default())


def predictions(booster: lightgbm.Booster, index: int, rows: int) -> NDArray[np.float64]:
    """What LightGBM keeps up to date for one of its sets, with a column for each class if there are several."""
    found = np.empty((rows, booster.num_model_per_iteration()), order="F")
    call("BoosterGetPredict", private.handle_of(booster), index, ctypes.byref(ctypes.c_int64()), found)
    return found if found.shape[1] > 1 else found[:, 0]


def settle_dart(booster: lightgbm.Booster, rows: int) -> None:
    """Gives a new `dart` booster with a custom objective the same random draws in every process.

    The first request for its scores draws a number or not, by a flag that LightGBM leaves uninitialised. So this makes
    that request, and then has the generator seeded again.
    """
    predictions(booster, 0, rows)
    call("BoosterResetParameter", private.handle_of(booster), {})


def sample_indices(rows: int, params: Mapping[str, Any]) -> NDArray[np.int32]:
    """The rows, in order, from which LightGBM would choose the bins of a table of `rows` rows."""
    count = ctypes.c_int()
    call("GetSampleCount", rows, params, ctypes.byref(count))
    indices = np.empty(count.value, np.int32)
    call("SampleIndices", rows, params, indices, ctypes.byref(count))
    return indices[: count.value]


def create_from_sample(sample: Any, rows: int, all_rows: int, params: Mapping[str, Any]) -> ctypes.c_void_p:
    """An unfilled dataset for `rows` of a table's `all_rows`, with the bins of a CSC `sample`, which is spoilt."""
    values = sample.data.astype(np.float64, copy=False)
    indices = sample.indices.astype(np.int32, copy=False)
    starts = sample.indptr[:-1].astype(np.uintp)
    columns = [array.ctypes.data + starts * array.itemsize for array in (values, indices)]
    shape = sample.shape[1], np.diff(sample.indptr).astype(np.int32), sample.shape[0]
    handle = ctypes.c_void_p()
    call(
        "DatasetCreateFromSampledColumn", *columns, *shape, rows, ctypes.c_int64(all_rows), params, ctypes.byref(handle)
    )
    return handle


def create_by_reference(reference: lightgbm.Dataset, rows: int) -> ctypes.c_void_p:
    """An unfilled dataset for `rows` rows, with the bins of `reference`."""
    handle = ctypes.c_void_p()
    call("DatasetCreateByReference", private.handle_of(reference), ctypes.c_int64(rows), ctypes.byref(handle))
    return handle


def push_rows(handle: ctypes.c_void_p, matrix: Matrix) -> None:
    rows, width = matrix.shape
    if scipy.sparse.issparse(matrix):
        starts = matrix.indptr, _TYPE_CODES[matrix.indptr.dtype.name]
        indices = np.ascontiguousarray(matrix.indices, np.int32)
        values = np.ascontiguousarray(matrix.data)
        sizes = map(ctypes.c_int64, (rows + 1, matrix.nnz, width, 0))
        call("DatasetPushRowsByCSR", handle, *starts, indices, values, _TYPE_CODES[values.dtype.name], *sizes)
        return
    step = _BATCH_VALUES // width + 1
    for start in range(0, rows, step):
        batch = np.ascontiguousarray(matrix[start : start + step])
        call("DatasetPushRows", handle, batch, _TYPE_CODES[batch.dtype.name], len(batch), width, start)


def describe_bins(dataset: lightgbm.Dataset) -> list[bytes]:
    """The bins of each feature in use, sorted, since a dataset's own order of features depends on its length."""
    # A dataset made by reference has one feature in each group.
    probe = lightgbm.Dataset(np.empty(0))
    private.set_handle(probe, create_by_reference(dataset, 1))
    buffer = ctypes.c_void_p()
    size = ctypes.c_int32()
    byte = ctypes.c_uint8()
    call("DatasetSerializeReferenceToBinary", private.handle_of(probe), ctypes.byref(buffer), ctypes.byref(size))
    data = bytearray(size.value)
    get_byte = private.library().LGBM_ByteBufferGetAt
    for index in range(size.value):
        get_byte(buffer, index, ctypes.byref(byte))
        data[index] = byte.value
    call("ByteBufferFree", buffer)
    # A line of text and a version, each padded to 8 bytes. Then the header and the groups, each after its length.
    offset = (data.index(b"\n") // 8 + 2) * 8
    records = []
    while offset < len(data):
        end = offset + 8 + struct.unpack_from("Q", data, offset)[0]
        records.append(bytes(data[offset:end]))
        offset = end
    return sorted(records[1:])
