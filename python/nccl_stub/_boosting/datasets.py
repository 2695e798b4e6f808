"""Turns each rank's training and validation sets into parts of one table."""

import copy
import ctypes
import warnings
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import lightgbm
import numpy as np

from .._communicator import Communicator
from .._errors import InvalidArgumentError
from . import bins, columns, dealing, fields, library, reading
from .columns import Schema
from .params import Params
from .peers import name_ranks
from .shard import Shard


@dataclass
class Part:
    """A Dataset for LightGBM, and its rows.

    As with `lightgbm.train`, the user's own Dataset ends up constructed. One that needs other rows or bins is copied.
    """

    dataset: lightgbm.Dataset
    shard: Shard
    has_other_rows: bool = False

    @property
    def is_raw(self) -> bool:
        return self.shard.features is not None

    def construct(self, handle: ctypes.c_void_p, table: Schema, params: Params, reference: "Part | None") -> None:
        """Fills `handle` with the rows, and leaves the Dataset as its own `construct` would."""
        if self.has_other_rows or self.dataset._handle is not None:
            self.dataset = copy.copy(self.dataset)
        dataset = self.dataset
        dataset._handle, dataset._predictor, dataset.used_indices = handle, None, None
        library.push_rows(handle, self.shard.features)
        self.shard.set_on(dataset)
        dataset.params = params.plain()
        dataset.reference = None if reference is None else reference.dataset
        dataset.categorical_feature = (reference or self).dataset.categorical_feature
        dataset.pandas_categorical = table.pandas_categorical if table.columns or table.categories else None
        dataset.set_feature_name(table.feature_names or "auto")
        dataset.feature_name = dataset.get_feature_name()
        if self.has_other_rows:
            dataset.data = self.shard.features
        if dataset.free_raw_data:
            dataset.data = None


def prepare(
    comm: Communicator,
    params: Params,
    train_set: lightgbm.Dataset,
    valid_sets: Sequence[lightgbm.Dataset],
    earlier_categories: Sequence[list[Any]],
) -> tuple[Part, list[Part]]:
    """The constructed training part, and a part for each of `valid_sets`. `params` is changed to suit them."""
    train = Part(*reading.read_own_share(comm, train_set, params))
    others = {id(each): Part(each, reading.read(each, params)) for each in valid_sets if each is not train_set}
    rows = fields.agree(comm, train.shard, "the training set")
    for valid in others.values():
        fields.agree(comm, valid.shard, "a validation set")

    are_raw = all(comm.all_gather_object(train.is_raw))
    source = _users_bins(comm, train, params, are_raw, all(valid.is_raw for valid in others.values()))
    table = None
    if are_raw:
        own = columns.describe(train.shard, train.dataset, params) if train.shard.rows else None
        table = columns.agree(comm, own, earlier_categories if source is None else source.pandas_categorical or [])
    for part in (train, *others.values()):
        if part.is_raw:
            what = "the training set" if part is train else "a validation set"
            columns.align(part.shard, table or columns.of_constructed(source, part.shard), what)
    table = table or columns.of_constructed(source, Shard(None, 0))

    sample = bins.gather_sample(comm, train.shard, rows, params) if source is None else None
    _place_rows(comm, train, params, rows, can_move=are_raw)
    if source is None:
        params.pop("categorical_feature", None)
        params.update({"categorical_feature": table.categorical_features} if table.categorical_features else {})
        train.construct(bins.create(comm, sample, train.shard.rows, sum(rows), params), table, params, None)
    elif train.has_other_rows or train.dataset is not source:
        handle = library.create_by_reference(source, train.shard.rows)
        train.construct(handle, table, Params(params, source.get_params()), Part(source, train.shard))
    for valid in others.values():
        if valid.is_raw:
            _construct_valid(valid, train, table, params)
    return train, [others.get(id(each), train) for each in valid_sets]


def _users_bins(comm: Communicator, train: Part, params: Params, are_raw: bool, are_valids_raw: bool) -> Any:
    """The constructed Dataset whose bins the user asked for, if they are the same on every rank. Otherwise None."""
    dataset, source = train.dataset, None
    if not train.is_raw or dataset._handle is not None and not are_valids_raw:
        source = dataset
    elif dataset.used_indices is None:
        source = dataset.reference
    if source is not None:
        reading.construct(source, params)
    error = bins.difference(comm, source)
    if error is not None and not are_raw:
        error.add_note("Every rank must let `train` construct its Dataset, or keep its rows with free_raw_data=False.")
        raise error
    return source if error is None else None


def _place_rows(comm: Communicator, train: Part, params: Params, rows: Sequence[int], *, can_move: bool) -> None:
    need = dealing.needs_like_shards(comm, train.shard, params)
    # A custom objective may use the caller's own arrays, row for row.
    if need and (not can_move or params.objective == "custom"):
        outcome = 'training uses tree_learner="data"' if params.learner == "voting" else "the model may be worse"
        cause = "a custom objective" if can_move else "a constructed Dataset"
        warnings.warn(f"{need} needs shards that are alike, and {cause} keeps rows in place: {outcome}", stacklevel=5)
        need, params["tree_learner"] = None, "data"
    if can_move:
        shard = dealing.deal(comm, train.shard, params, evenly=need is not None)
        train.shard, train.has_other_rows = shard, shard is not train.shard
    elif empty := [rank for rank, count in enumerate(rows) if not count]:
        raise InvalidArgumentError(f"the shard is empty on {name_ranks(empty)}, and constructed Datasets lend no rows")


def _construct_valid(valid: Part, train: Part, table: Schema, params: Params) -> None:
    counts = valid.shard.rows > 0 and valid.shard.fields.get("weight", np.ones(1)).any()
    if not counts:
        # LightGBM takes no empty Dataset. Every metric accepts this row, and none will count it.
        group = None if train.shard.group is None else np.ones(1, np.int32)
        valid.shard = Shard(np.zeros((1, table.width)), 1, {"label": np.ones(1, np.float32)}, group)
        valid.has_other_rows = True
    valid.construct(library.create_by_reference(train.dataset, valid.shard.rows), table, params, train)
    valid.shard = valid.shard if counts else replace(valid.shard, rows=0)
