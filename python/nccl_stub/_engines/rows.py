"""Makes a rank's rows of a table fit to train on: readable, with whole queries, and about as many as its peers'."""

import pickle
import zlib
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias, TypeVar

import numpy as np
from numpy.typing import NDArray

from .._boosting.peers import swap
from .._communicator import Communicator
from .._partitions import MOST_OF_A_SHARE, join
from . import frames

T = TypeVar("T")

Rows: TypeAlias = dict[str, Any]
"""One training or validation set: `X`, `y`, and any of `sample_weight`, `init_score` and `qid`, row for row."""


def prepare(comm: Communicator, sets: list[Rows]) -> None:
    """Readies each of `sets` in place, so that the old rows are freed. `qid` becomes LightGBM's `group`."""
    _make_readable(comm, sets)
    for rows in sets:
        if "qid" in rows:
            _unite_queries(comm, rows)
            _sort_by_query(rows)
        _even_out(comm, rows)
        if "qid" in rows:
            _sort_by_query(rows)
            rows["group"] = np.unique(rows.pop("qid"), return_counts=True)[1]


def _make_readable(comm: Communicator, sets: Sequence[Rows]) -> None:
    with_frames = [rows for rows in sets if frames.is_frame(rows["X"])]
    for rows in with_frames:
        rows["X"] = frames.numpy_backed(rows["X"])
    # A rank in whose rows a column is always missing learns its type from the others.
    own = {name for rows in with_frames if len(rows["X"]) for name in frames.categorical_columns(rows["X"])}
    categorical = set().union(*comm.all_gather_object(own))
    for rows in with_frames:
        rows["X"] = frames.readable(rows["X"], categorical)
    for rows in sets:
        rows.update({name: frames.as_array(column) for name, column in rows.items() if name != "X"})


def _unite_queries(comm: Communicator, rows: Rows) -> None:
    """Sends each query to the rank that has most of it. A rank that the id's hash picks finds out which that is."""
    if rows["qid"].ndim != 1:
        raise ValueError(f"qid has {rows['qid'].shape[1]} columns: expected one")
    if np.any(rows["qid"] != rows["qid"]) or rows["qid"].dtype == object and None in rows["qid"]:
        raise ValueError("qid has missing query ids")
    ids, codes, sizes = np.unique(rows["qid"], return_inverse=True, return_counts=True)
    judges = np.array([_stable_hash(query) % comm.ranks for query in ids.tolist()], np.intp)
    claims = _exchange(comm, lambda judge: (ids[judges == judge].tolist(), sizes[judges == judge].tolist()))

    largest: dict[Any, int] = {}
    winners: dict[Any, int] = {}
    for rank, (queries, counts) in enumerate(claims):
        for query, count in zip(queries, counts, strict=True):
            if count > largest.get(query, 0):
                largest[query] = count
                winners[query] = rank
    verdicts = _exchange(comm, lambda rank: [winners[query] for query in claims[rank][0]])

    owners = np.empty(len(ids), np.intp)
    for judge, verdict in enumerate(verdicts):
        owners[judges == judge] = verdict
    _move(comm, rows, owners[codes])


def _stable_hash(query: Any) -> int:
    """A hash that is the same in every process, and for 7 as for 7.0. Python's own hash of text is not."""
    return hash(query) if isinstance(query, int | float) else zlib.crc32(ascii(query).encode())


def _sort_by_query(rows: Rows) -> None:
    if np.any(rows["qid"][1:] < rows["qid"][:-1]):
        rows.update(_take(rows, np.argsort(rows["qid"], kind="stable")))


def _even_out(comm: Communicator, rows: Rows) -> None:
    """If the shards are lopsided, those above an even share give their last rows to those below it."""
    counts = np.array(comm.all_gather_object(len(rows["y"])))
    share = -(-counts.sum() // comm.ranks)
    if counts.max() <= share * MOST_OF_A_SHARE:
        return
    # All ranks' spare rows are numbered end to end, and the ranks below an even share take them in turn.
    spare = np.maximum(counts - share, 0)
    capacity = np.maximum(share - counts, 0)
    numbers = spare[: comm.rank].sum() + np.arange(spare[comm.rank])
    owners = np.full(counts[comm.rank], comm.rank)
    owners[share:] = np.searchsorted(np.cumsum(capacity), numbers, side="right")
    if "qid" in rows:
        _, first_rows, sizes = np.unique(rows["qid"], return_index=True, return_counts=True)
        owners = np.repeat(owners[first_rows], sizes)
    _move(comm, rows, owners)


def _move(comm: Communicator, rows: Rows, owners: NDArray[np.intp]) -> None:
    def part_for(rank: int) -> Rows:
        is_owned = owners == rank
        return rows if is_owned.all() else _take(rows, np.flatnonzero(is_owned))

    parts = _exchange(comm, part_for)
    full = [part for part in parts if len(part["y"])] or [parts[comm.rank]]
    rows.update(full[0] if len(full) == 1 else {name: join([part[name] for part in full]) for name in rows})


def _take(rows: Rows, positions: NDArray[np.intp]) -> Rows:
    return {name: (column.iloc if frames.is_frame(column) else column)[positions] for name, column in rows.items()}


def _exchange(comm: Communicator, value_for: Callable[[int], T]) -> list[T]:
    """The rows that each rank has for this rank. They come one rank at a time, and `max_bytes` does not limit them."""
    received = {comm.rank: value_for(comm.rank)}
    for step in range(1, comm.ranks):
        to = (comm.rank + step) % comm.ranks
        source = (comm.rank - step) % comm.ranks
        sent = np.frombuffer(pickle.dumps(value_for(to), pickle.HIGHEST_PROTOCOL), np.uint8)
        received[source] = pickle.loads(swap(comm, sent, to, source).data)
    return [received[rank] for rank in range(comm.ranks)]
