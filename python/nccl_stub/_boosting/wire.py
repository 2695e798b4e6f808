"""The plain format in which ranks exchange values. Reading it runs none of the sender's code.

A message is the length of a JSON text, that text, and the bytes of the arrays that it describes. In the text, an
object with one key stands for each value that JSON lacks.
"""

import dataclasses
import json
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import scipy.sparse
from numpy.typing import NDArray

Bytes = NDArray[np.uint8]

# The length, the text and each array start at a multiple of this, so that arrays are read in place.
_ALIGNMENT = 8


def encode(value: Any) -> Bytes:
    """Takes JSON's values, tuples, any dicts, arrays, sparse matrices and dataclasses."""
    writer = _Writer()
    text = json.dumps(writer.describe(value)).encode()
    text += b" " * (-len(text) % _ALIGNMENT)
    head = np.frombuffer(len(text).to_bytes(_ALIGNMENT, "little") + text, np.uint8)
    return np.concatenate([head, *writer.parts])


def decode(message: Bytes, classes: Sequence[type] = ()) -> Any:
    """`classes` are the dataclasses that the message may hold. Its arrays share the memory of `message`."""
    end = _ALIGNMENT + int.from_bytes(message[:_ALIGNMENT].tobytes(), "little")
    return json.loads(message[_ALIGNMENT:end].tobytes(), object_hook=_Reader(message[end:], classes).build)


class _Writer:
    def __init__(self) -> None:
        self.parts: list[Bytes] = []
        self.length = 0

    def describe(self, value: Any) -> Any:
        if isinstance(value, np.generic):
            value = value.item()
        if value is None or isinstance(value, bool | int | float | str):
            return value
        if isinstance(value, list):
            return [self.describe(item) for item in value]
        if isinstance(value, tuple):
            return {"tuple": self.describe(list(value))}
        if isinstance(value, dict):
            return {"dict": [self.describe(list(pair)) for pair in value.items()]}
        if isinstance(value, np.ndarray):
            return {"objects": self.describe(value.tolist())} if value.dtype == object else self._append(value)
        if scipy.sparse.issparse(value):
            rows = value.tocsr()
            return {"sparse": self.describe([rows.data, rows.indices, rows.indptr, rows.shape])}
        if dataclasses.is_dataclass(value):
            return {"dataclass": self.describe([type(value).__name__, vars(value)])}
        raise TypeError(f"ranks cannot exchange a value of type {type(value).__name__}")

    def _append(self, array: NDArray[Any]) -> Any:
        start = self.length
        padding = np.zeros(-array.nbytes % _ALIGNMENT, np.uint8)
        self.parts += [array.ravel().view(np.uint8), padding]
        self.length += array.nbytes + padding.size
        return {"array": [array.dtype.str, array.shape, start]}


class _Reader:
    def __init__(self, arrays: Bytes, classes: Sequence[type]) -> None:
        self.arrays = arrays
        self.classes = {each.__name__: each for each in classes}

    def build(self, described: dict[str, Any]) -> Any:
        match described:
            case {"tuple": items}:
                return tuple(items)
            case {"dict": pairs}:
                return dict(pairs)
            case {"objects": items}:
                return np.array(items, object)
            case {"array": [dtype, shape, start]}:
                return np.frombuffer(self.arrays, dtype, math.prod(shape), start).reshape(shape)
            case {"sparse": [values, indices, starts, shape]}:
                return scipy.sparse.csr_matrix((values, indices, starts), shape)
            case {"dataclass": [name, fields]} if name in self.classes:
                return self.classes[name](**fields)
        raise ValueError(f"a peer sent a value of an unknown kind: {', '.join(described)}")
