"""Reads LightGBM's text formats, since its own reader gives rows back only once it has binned them."""

import hashlib
import os
from collections.abc import Iterable, Iterator
from itertools import chain
from typing import Any

import numpy as np
import scipy.sparse
from numpy.typing import NDArray

from .matrix import Matrix
from .params import Params
from .shard import Shard

_BINARY_TOKEN = b"______LightGBM_Binary_File_Token______"
_CHUNK_BYTES = 1 << 22
# The files that LightGBM looks for beside a data file.
_SUFFIXES = {"weight": ".weight", "init_score": ".init", "position": ".position", "group": ".query"}


def is_binary(path: str) -> bool:
    with open(path, "rb") as file:
        return file.read(len(_BINARY_TOKEN)) == _BINARY_TOKEN


def digest(path: str) -> str:
    with open(path, "rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def read(path: str, params: Params) -> Shard:
    """The rows of a CSV, TSV or LibSVM file, with its `header` and `*_column` parameters applied."""
    try:
        return _read(path, params)
    except (ValueError, IndexError) as error:
        raise ValueError(f"cannot read {path}: {error}") from error


def _read(path: str, params: Params) -> Shard:
    with open(path, encoding="utf-8-sig") as file:
        names = file.readline().rstrip("\n").replace("\t", ",").split(",") if params.flag("header") else None
        blocks = iter(lambda: file.readlines(_CHUNK_BYTES), [])
        chunks = filter(None, ([line.strip(" \n") for line in block if line.strip()] for block in blocks))
        if (first := next(chunks, None)) is None:
            return Shard.of(None)
        is_libsvm = any(":" in line for line in first)
        table = (_parse_libsvm if is_libsvm else _parse_delimited)(chain([first], chunks))

    (label,) = positions(params.get("label_column") or 0, names)
    fields: dict[str, Any] = {"label": _column(table, label), "group": None} | dict(_side_files(path))
    features = table[:, np.delete(np.arange(table.shape[1]), label)]
    names = None if names is None or is_libsvm else names[:label] + names[label + 1 :]
    # These positions count without the label. Their columns stay among the model's features, and no tree uses them.
    weight, group, ignored = (positions(params.get(f"{kind}_column"), names) for kind in ("weight", "group", "ignore"))
    if weight:
        fields["weight"] = _column(features, weight[0])
    if group:
        queries = _column(features, group[0])
        fields["group"] = np.diff([0, *np.flatnonzero(np.diff(queries)) + 1, len(queries)])
    unused = weight + group + ignored
    if is_libsvm:
        features.data[np.isin(features.indices, unused)] = 0
    else:
        features[:, unused] = 0
    shard = Shard(features, features.shape[0], columns=names, has_header=names is not None, is_ragged=is_libsvm)
    shard.set_fields(**fields)
    return shard


def positions(value: Any, names: list[str] | None) -> list[int]:
    """The columns that a value such as `2`, `"0,1"`, `"name:age,town"` or `["age", 3]` means."""
    if value is None:
        return []
    items: list[Any] = [value] if isinstance(value, str | int) else list(value)
    if len(items) == 1 and isinstance(text := items[0], str) and text not in (names or ()):
        items = (
            text[5:].split(",") if text.startswith("name:") else list(map(_as_position, filter(None, text.split(","))))
        )
    for item in items:
        if isinstance(item, str) and item not in (names or ()):
            raise ValueError(f"there is no column named {item!r}")
    return [(names or []).index(item) if isinstance(item, str) else int(item) for item in items]


def _as_position(text: str) -> int | str:
    return int(text) if text.strip().isdigit() else text


def _column(matrix: Matrix, index: int) -> NDArray[np.float64]:
    column = matrix[:, [index]]
    return np.ravel(column.toarray() if scipy.sparse.issparse(column) else column)


def _side_files(path: str) -> Iterator[tuple[str, NDArray[Any]]]:
    for name, suffix in _SUFFIXES.items():
        if os.path.exists(path + suffix):
            yield name, np.loadtxt(path + suffix, ndmin=1)


def _spell_nan(text: str) -> str:
    return text.lower().replace("null", "na").replace("nan", "na").replace("na", "nan")


def _parse_delimited(chunks: Iterable[list[str]]) -> Matrix:
    parts = []
    for lines in chunks:
        # With a comma at each end of a line, every empty field lies between two.
        text = _spell_nan("," + ",\n,".join(lines).replace("\t", ",") + ",")
        text = text.replace(",,", ",nan,").replace(",,", ",nan,")
        parts.append(np.loadtxt(text[1:-1].split(",\n,"), delimiter=",", comments=None, ndmin=2))
    return np.concatenate(parts)


def _parse_libsvm(chunks: Iterable[list[str]]) -> Matrix:
    """Parses LibSVM's format. The label becomes column 0, and the other columns move up by one."""
    counts = [0]
    pairs = []
    for lines in chunks:
        counts += [line.count(":") + 1 for line in lines]
        words = _spell_nan("-1 " + " -1 ".join(lines)).replace(":", " ").split()
        pairs.append(np.array(words, np.float64).reshape(-1, 2))
    indices, values = np.concatenate(pairs).T
    return scipy.sparse.csr_matrix((values, indices.astype(np.int32) + 1, np.cumsum(counts)))
