"""The parts of LightGBM's C API that its Python package does not offer."""

import ctypes
import struct
from collections.abc import Mapping
from typing import Any

import lightgbm
import numpy as np
import scipy.sparse
from numpy.typing import NDArray

from .matrix import Matrix

LIBRARY: ctypes.CDLL = vars(lightgbm.basic)["_LIB"]

_TYPE_CODES = {"float32": 0, "float64": 1, "int32": 2, "int64": 3}
# A dense matrix is put in row order this many values at a time.
_BATCH_VALUES = 1 << 20


def call(name: str, *arguments: Any) -> None:
    """Calls `LGBM_name`. Arrays are passed by address, and a mapping as LightGBM's text of parameters."""
    if getattr(LIBRARY, f"LGBM_{name}")(*map(_as_argument, arguments)) != 0:
        raise lightgbm.basic.LightGBMError(LIBRARY.LGBM_GetLastError().decode())


def _as_argument(value: Any) -> Any:
    if isinstance(value, Mapping):
        return lightgbm.basic._param_dict_to_str(dict(value)).encode()
    return ctypes.c_void_p(value.ctypes.data) if isinstance(value, np.ndarray) else value


def sample_indices(rows: int, params: Mapping[str, Any]) -> NDArray[np.int32]:
    """The rows, in order, from which LightGBM would choose the bins of a table of `rows` rows."""
    count = ctypes.c_int()
    call("GetSampleCount", rows, params, ctypes.byref(count))
    indices = np.empty(count.value, np.int32)
    call("SampleIndices", rows, params, indices, ctypes.byref(count))
    return indices[: count.value]


def create_from_sample(sample: Any, rows: int, all_rows: int, params: Mapping[str, Any]) -> ctypes.c_void_p:
    """A dataset with room for `rows` of a table's `all_rows`, and the bins of a CSC `sample`, which is spoilt."""
    values, indices = sample.data.astype(np.float64, copy=False), sample.indices.astype(np.int32, copy=False)
    starts = sample.indptr[:-1].astype(np.uintp)
    columns = [array.ctypes.data + starts * array.itemsize for array in (values, indices)]
    shape = sample.shape[1], np.diff(sample.indptr).astype(np.int32), sample.shape[0]
    handle = ctypes.c_void_p()
    call(
        "DatasetCreateFromSampledColumn", *columns, *shape, rows, ctypes.c_int64(all_rows), params, ctypes.byref(handle)
    )
    return handle


def create_by_reference(reference: lightgbm.Dataset, rows: int) -> ctypes.c_void_p:
    """A dataset with room for `rows`, and the bins of `reference`."""
    handle = ctypes.c_void_p()
    call("DatasetCreateByReference", reference._handle, ctypes.c_int64(rows), ctypes.byref(handle))
    return handle


def push_rows(handle: ctypes.c_void_p, matrix: Matrix) -> None:
    rows, width = matrix.shape
    if scipy.sparse.issparse(matrix):
        starts = matrix.indptr, _TYPE_CODES[matrix.indptr.dtype.name]
        indices, values = np.ascontiguousarray(matrix.indices, np.int32), np.ascontiguousarray(matrix.data)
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
    probe._handle = create_by_reference(dataset, 1)
    buffer, size, byte = ctypes.c_void_p(), ctypes.c_int32(), ctypes.c_uint8()
    call("DatasetSerializeReferenceToBinary", probe._handle, ctypes.byref(buffer), ctypes.byref(size))
    data = bytearray(size.value)
    for index in range(size.value):
        LIBRARY.LGBM_ByteBufferGetAt(buffer, index, ctypes.byref(byte))
        data[index] = byte.value
    call("ByteBufferFree", buffer)
    # A line of text and a version, each padded to 8 bytes. Then the header and the groups, each after its length.
    offset, records = (data.index(b"\n") // 8 + 2) * 8, []
    while offset < len(data):
        end = offset + 8 + struct.unpack_from("Q", data, offset)[0]
        records.append(bytes(data[offset:end]))
        offset = end
    return sorted(records[1:])
