"""Turns each rank's training and validation sets into parts of one table."""

import copy
import ctypes
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import lightgbm
import numpy as np
import scipy.sparse

from .._communicator import Communicator
from .._errors import InvalidArgumentError
from . import bins, columns, dealing, fields, files, library, private, reading
from .columns import Schema
from .params import Params
from .peers import gather
from .shard import Shard


@dataclass
class Origin:
    """What a rank was given, before rows moved. The shard has no features."""

    dataset: lightgbm.Dataset
    shard: Shard
    route: dealing.Route


@dataclass
class Part:
    """A Dataset for LightGBM, and its rows.

    As with `lightgbm.train`, the user's own Dataset ends up constructed. One that needs other rows or bins is copied.
    """

    dataset: lightgbm.Dataset
    shard: Shard
    has_other_rows: bool = False
    origin: Origin | None = None

    @property
    def is_raw(self) -> bool:
        return self.shard.features is not None

    def construct(self, handle: ctypes.c_void_p, table: Schema, params: Params, reference: "Part | None") -> None:
        """Fills `handle` with the rows, and leaves the Dataset as its own `construct` would."""
        if self.has_other_rows or reading.is_constructed(self.dataset):
            self.dataset = copy.copy(self.dataset)
        dataset = self.dataset
        private.set_handle(dataset, handle)
        dataset.used_indices = None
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
) -> tuple[Part, list[Part], int]:
    """The constructed training part, a part for each of `valid_sets`, and all ranks' number of training rows.

    `params` is changed to suit them.
    """
    train = Part(*reading.read_own_share(comm, train_set, params))
    others = {id(each): Part(each, reading.read(each, params)) for each in valid_sets if each is not train_set}
    rows = fields.agree(comm, train.shard, "the training set")
    for valid in others.values():
        fields.agree(comm, valid.shard, "a validation set")

    are_raw = all(gather(comm, train.is_raw))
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
    _place_rows(comm, train, params, can_move=are_raw)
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
    return train, [others.get(id(each), train) for each in valid_sets], sum(rows)


def _users_bins(comm: Communicator, train: Part, params: Params, are_raw: bool, are_valids_raw: bool) -> Any:
    """The constructed Dataset whose bins the user asked for, or None unless every rank has the same bins."""
    dataset = train.dataset
    source = None
    if not train.is_raw or reading.is_constructed(dataset) and not are_valids_raw:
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


def _place_rows(comm: Communicator, train: Part, params: Params, *, can_move: bool) -> None:
    if (plan := dealing.plan(comm, train.shard, params)) is None:
        return
    reason, owners = plan
    if not can_move:
        raise InvalidArgumentError(
            f"{reason}, and the rows of a constructed Dataset cannot move: "
            "let `train` construct it, or keep its rows with free_raw_data=False"
        )
    given = replace(train.shard, features=None)
    train.shard, route = dealing.move(comm, train.shard, owners)
    train.origin = Origin(train.dataset, given, route)
    train.has_other_rows = True


def _construct_valid(valid: Part, train: Part, table: Schema, params: Params) -> None:
    counts = valid.shard.rows > 0 and valid.shard.fields.get("weight", np.ones(1)).any()
    if not counts:
        # LightGBM takes no empty Dataset. Every metric accepts this row, and none will count it.
        group = None if train.shard.group is None else np.ones(1, np.int32)
        valid.shard = Shard(np.zeros((1, table.width)), 1, {"label": np.ones(1, np.float32)}, group)
        valid.has_other_rows = True
    valid.construct(library.create_by_reference(train.dataset, valid.shard.rows), table, params, train)
    valid.shard = valid.shard if counts else replace(valid.shard, rows=0)


def without_features(like: lightgbm.Dataset, shard: Shard, params: Params) -> lightgbm.Dataset:
    """A constructed copy of a Dataset for the user's functions, with only the labels and other fields of `shard`."""
    dataset = copy.copy(like)
    private.set_handle(dataset, None)
    # One usable feature keeps LightGBM from warning that there is none.
    sample = scipy.sparse.csc_matrix([[0.0], [1.0]])
    binning = {"min_data_in_bin": 1, "feature_pre_filter": False, "num_threads": params["num_threads"]}
    private.set_handle(dataset, library.create_from_sample(sample, shard.rows, 2, binning))
    shard.set_on(dataset)
    return dataset


def category_bins(dataset: lightgbm.Dataset) -> dict[str, int]:
    """The number of bins of each categorical feature of a constructed Dataset."""
    names = dataset.get_feature_name()
    positions = files.positions(Params(dataset.params).get("categorical_feature"), names)
    return {names[index]: dataset.feature_num_bin(index) for index in positions if 0 <= index < len(names)}
