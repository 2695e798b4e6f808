"""Dask's side of `fit` and `predict`: its collections as sets of rows, and predictions as collections."""

import uuid
from collections.abc import Sequence
from typing import Any

import distributed
import numpy as np
import scipy.sparse
from dask.delayed import delayed

from .._communicator import Communicator
from .._errors import InvalidArgumentError
from .dask_shards import require_collection, require_one_shuffle, with_whole_rows
from .prediction import Predictor
from .rows import Rows
from .training import Outcome, Training

_ROW_FOR_ROW = ("sample_weight", "init_score", "qid", "group")


def take_sets(X: Any, y: Any, keywords: dict[str, Any]) -> tuple[list[Rows], list[int]]:
    """Takes the arguments that hold rows out of `keywords`.

    Returns the sets, of which the first is the training set, and each validation set's place among them.
    """
    require_collection(X)
    pairs = _take_pairs(keywords)
    training = {"X": X, "y": y}
    valid_sets = [{"X": features, "y": labels} for features, labels in pairs]
    for name in _ROW_FOR_ROW:
        if (column := keywords.pop(name, None)) is not None:
            training[name] = column
        for place, column in _by_place(f"eval_{name}", keywords.pop(f"eval_{name}", None), len(pairs)).items():
            valid_sets[place][name] = column

    sets = [training]
    validation = []
    for rows in valid_sets:
        if rows["X"] is X and rows["y"] is y:
            validation.append(0)
        else:
            validation.append(len(sets))
            sets.append(rows)
    for rows in sets:
        if rows["y"] is None or isinstance(rows["y"], str):
            raise TypeError(f"y is {rows['y']!r}: expected the labels, such as a Dask series")
        if "qid" in rows and "group" in rows:
            raise InvalidArgumentError("give a set's queries as either qid or group, and not both")
        if has_queries(rows) != has_queries(training):
            raise InvalidArgumentError("queries are needed in every set or in none: give both qid and eval_qid")
        require_one_shuffle({name: column for name, column in rows.items() if name != "group"})
    return sets, validation


def has_queries(rows: Rows) -> bool:
    return "qid" in rows or "group" in rows


def _take_pairs(keywords: dict[str, Any]) -> list[tuple[Any, Any]]:
    pairs = keywords.pop("eval_set", None)
    features = keywords.pop("eval_X", None)
    labels = keywords.pop("eval_y", None)
    if features is None and labels is None:
        return [pairs] if isinstance(pairs, tuple) else list(pairs or ())
    if pairs is not None or features is None or labels is None:
        raise InvalidArgumentError("give either eval_set, or both eval_X and eval_y")
    return list(zip(features, labels, strict=True)) if isinstance(features, tuple) else [(features, labels)]


def _by_place(name: str, columns: Any, count: int) -> dict[int, Any]:
    """An `eval_` argument, which LightGBM takes as a list or a dict, by the place of the validation set."""
    if not isinstance(columns, dict | list | tuple | None):
        raise TypeError(f"{name} is of type {type(columns).__name__}: expected a list, with an item for each set")
    places = columns if isinstance(columns, dict) else dict(enumerate(columns or ()))
    if any(place not in range(count) for place in places):
        raise InvalidArgumentError(f"{name} has items for more than the {count} validation sets")
    return {place: column for place, column in places.items() if column is not None}


class OnColumns:
    """Makes a `Training` take a shard of each set's columns, one after another, which `names` lists."""

    def __init__(self, training: Training, names: Sequence[Sequence[str]]) -> None:
        self.training = training
        self.names = names

    def __call__(self, comm: Communicator, shards: list[Any]) -> Outcome | None:
        sets = [{name: shards.pop(0) for name in names} for names in self.names]
        for rows in sets:
            _require_same_order(comm, rows)
        return self.training(comm, sets, distributed.get_worker().state.nthreads)


def _require_same_order(comm: Communicator, rows: Rows) -> None:
    """Refuses columns whose indexes differ only in order. Rows pair by position, so those pairs are torn apart."""
    indexes = {name: column.index for name, column in rows.items() if hasattr(column, "iloc")}
    if "X" not in indexes:
        return
    from pandas.util import hash_pandas_object

    for name, index in indexes.items():
        if all(comm.all_gather_object(index.equals(indexes["X"]))):
            continue
        own = int(hash_pandas_object(index).sum()) - int(hash_pandas_object(indexes["X"]).sum())
        if sum(comm.all_gather_object(own)) % 2**64 == 0:
            raise InvalidArgumentError(
                f"{name} has the index of its X in another order, so their rows do not pair: "
                "select both from one frame, and if you persist, persist that frame"
            )


def predict(predictor: Predictor, X: Any) -> Any:
    require_collection(X)
    if X.ndim != 2:
        raise InvalidArgumentError(f"X has {X.ndim} dimensions: expected 2")
    # The model is one task of the graph, so that a worker gets it once.
    shared = delayed(predictor, name=f"model-{uuid.uuid4().hex}", traverse=False)
    if not hasattr(X, "chunks"):
        X = X[predictor.choose_features(list(X.columns))]
        return X.map_partitions(_predict_frame, shared, meta=_predict_frame(X._meta, predictor))
    if X.shape[1] != len(predictor.feature_names):
        raise InvalidArgumentError(f"X has {X.shape[1]} columns, and the model has {len(predictor.feature_names)}")
    X = with_whole_rows(X)
    meta = predictor(scipy.sparse.csr_matrix((0, 0)) if scipy.sparse.issparse(X._meta) else np.empty((0, 0)))
    if predictor.labels is None:
        return X.map_blocks(_predict_block, shared, drop_axis=1, meta=meta)
    return X.map_blocks(_predict_block, shared, chunks=(X.chunks[0], (len(predictor.labels),)), meta=meta)


def _predict_frame(frame: Any, predictor: Predictor) -> Any:
    import pandas

    outcome = predictor(frame)
    if predictor.labels is None:
        # With its type inferred, text would have another type than an empty partition has.
        dtype = object if outcome.dtype.kind == "U" else outcome.dtype
        return pandas.Series(outcome, frame.index, dtype, predictor.kind)
    return pandas.DataFrame(outcome, frame.index, predictor.labels)


def _predict_block(block: Any, predictor: Predictor) -> Any:
    return predictor(block)
