"""Gives every rank's shards the same columns, in the same order and with the same categories."""

import contextlib
import graphlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Any

import lightgbm
import numpy as np

from .._communicator import Communicator
from .._errors import Error, InvalidArgumentError
from . import files, frames
from .frames import Categories
from .params import Params
from .peers import disagreement, gather, listing, require_same
from .shard import Shard


@dataclass
class Schema:
    """A table's columns. Positions count in its own order."""

    width: int
    columns: list[str] | None
    has_header: bool = False
    is_ragged: bool = False
    feature_names: list[str] | None = None
    categories: dict[int, Categories] = field(default_factory=dict)
    categorical: list[int] | None = None
    """The features that the user declared categorical. With None, they are the unordered `categories`."""

    @property
    def categorical_features(self) -> list[int]:
        unordered = [index for index, each in self.categories.items() if not each.is_ordered]
        return unordered if self.categorical is None else self.categorical

    @property
    def pandas_categorical(self) -> list[list[Any]]:
        return [each.values for each in self.categories.values()]

    def name(self, index: int) -> str:
        return repr(self.columns[index]) if self.columns else str(index)


def describe(shard: Shard, dataset: lightgbm.Dataset, params: Params) -> Schema:
    """The columns of this rank's `shard`, which has raw rows."""
    assert shard.features is not None
    names = dataset.feature_name if isinstance(dataset.feature_name, list) else shard.columns
    schema = Schema(shard.features.shape[1], shard.columns, shard.has_header, shard.is_ragged, names)
    if frames.is_pandas(shard.features):
        schema.categories = frames.categories_of(shard.features)
    if dataset.categorical_feature not in ("auto", None):
        schema.categorical = files.positions(dataset.categorical_feature, names)
    if "categorical_feature" in params and not schema.categorical_features:
        schema.categorical = files.positions(params["categorical_feature"], names)
    return schema


def of_constructed(dataset: lightgbm.Dataset, shard: Shard) -> Schema:
    """The columns that the bins of `dataset` fix. The bins do not name their categories, so `shard` does."""
    names = dataset.get_feature_name()
    schema = Schema(len(names), None, feature_names=names)
    if shard.columns is not None and set(spelt := [name.replace(" ", "_") for name in shard.columns]) == set(names):
        schema.columns = [shard.columns[spelt.index(name)] for name in names]
    if frames.is_pandas(shard.features):
        own = frames.categories_of(shard.features)
        found = [index for index, source in enumerate(_order(shard.columns, schema)) if source in own]
        if len(found) != len(lists := dataset.pandas_categorical or []):
            raise ValueError("the frame's categorical columns are not those of the Dataset that has the bins")
        schema.categories = {index: Categories(values, False) for index, values in zip(found, lists, strict=True)}
    return schema


def agree(comm: Communicator, own: Schema | None, earlier: Sequence[list[Any]]) -> Schema:
    """The whole table's columns, in the order of the first rank that has rows. Ranks with no rows are ignored.

    `earlier` has the categories of a model that is being continued, whose codes must stay.
    """
    schemas = {rank: each for rank, each in enumerate(gather(comm, own, Schema, Categories)) if each is not None}
    first_rank, first = next(((r, each) for r, each in schemas.items() if each.columns), next(iter(schemas.items())))
    for rank, each in schemas.items():
        if each.columns and first.columns and (difference := _difference(each.columns, first.columns)):
            message = f"ranks disagree on the columns: beside rank {first_rank}, rank {rank} {difference}"
            raise Error(message, "mismatch", rank)
        if each.columns and not each.has_header and each.columns != first.columns:
            orders = {first_rank: listing(first.columns or []), rank: listing(each.columns)}
            error = disagreement("the order of the columns", orders)
            error.add_note("A model reads a frame by position, so give every rank's frame the same order.")
            raise error
    if not all(each.is_ragged for each in schemas.values()):
        require_same("the number of columns", {rank: each.width for rank, each in schemas.items()})
    table = Schema(max(each.width for each in schemas.values()), first.columns, feature_names=first.feature_names)
    if table.width == 0:
        raise InvalidArgumentError("the table has no columns")

    categories: dict[int, dict[int, Categories]] = {}
    declared = {}
    for rank, each in schemas.items():
        place = np.argsort(_order(each.columns, table)).tolist()
        for source, found in each.categories.items():
            categories.setdefault(place[source], {})[rank] = found
        if each.categorical is not None:
            declared[rank] = sorted({place[source] for source in each.categorical if 0 <= source < len(place)})
    table.categories = {index: _merge(table.name(index), categories[index]) for index in sorted(categories)}
    if table.categories and len(earlier) == len(table.categories):
        for merged, values in zip(table.categories.values(), earlier, strict=True):
            merged.values = list(dict.fromkeys(values + merged.values))
    chosen = {rank: declared.get(rank, table.categorical_features) for rank in schemas}
    names = {rank: f"[{', '.join(map(table.name, indices))}]" for rank, indices in chosen.items()}
    require_same("the columns in categorical_feature", names)
    table.categorical = chosen[first_rank]
    return table


def align(shard: Shard, table: Schema, what: str) -> None:
    """Turns the shard's features into numbers, in the table's columns."""
    features = shard.features
    if features is None:
        return
    if not shard.rows:
        shard.features = np.empty((0, table.width), np.float32)
        return
    if shard.is_ragged:
        features.resize(shard.rows, table.width)
    if shard.columns and table.columns and (difference := _difference(shard.columns, table.columns)):
        raise ValueError(f"beside the training set, {what} {difference}")
    if features.shape[1] != table.width:
        raise ValueError(f"{what} has {features.shape[1]} columns: expected {table.width}")
    order = _order(shard.columns, table)
    if frames.is_pandas(features):
        shard.features = frames.to_numbers(features, order, table.categories)
    elif order != sorted(order):
        shard.features = features[:][:, order]


def _difference(columns: list[str], expected: list[str]) -> str:
    """Describes how two lists of column names differ, other than in order."""
    lacks = sorted(set(expected) - set(columns))
    adds = sorted(set(columns) - set(expected))
    sides = {"lacks": lacks, "adds": adds}
    words = [
        f"{verb} the column{'s' * (len(each) > 1)} {listing(list(map(repr, each)))}"
        for verb, each in sides.items()
        if each
    ]
    if not words and columns != expected and max(len(columns), len(expected)) > len(set(expected)):
        return "has other columns of a repeated name"
    return " and ".join(words)


def _order(columns: list[str] | None, table: Schema) -> list[int]:
    """For each of the table's columns, its position among `columns`."""
    if not columns or not table.columns or columns == table.columns:
        return list(range(table.width))
    position = {name: index for index, name in enumerate(columns)}
    return [position[name] for name in table.columns]


def _merge(name: str, everyone: Mapping[int, Categories]) -> Categories:
    """What `astype("category")` gives on the whole column, unless the ranks chose an order."""
    held = {rank: each for rank, each in everyone.items() if each.values} or everyone
    first, *others = held.values()
    if all(each == first for each in others):
        return first
    require_same(f"whether the column {name} is ordered", {rank: each.is_ordered for rank, each in held.items()})
    kinds = {
        rank: {"text" if isinstance(value, str) else "numbers" for value in each.values} for rank, each in held.items()
    }
    if {"text"} in kinds.values() and {"numbers"} in kinds.values():
        raise disagreement(f"the type of the column {name}", {rank: " and ".join(sorted(kinds[rank])) for rank in held})
    lists = [each.values for each in held.values()]
    union = list(dict.fromkeys(value for values in lists for value in values))
    with contextlib.suppress(TypeError):
        if not first.is_ordered or all(values == sorted(values) for values in lists):
            return Categories(sorted(union), first.is_ordered)
    if not first.is_ordered:
        return Categories(union, False)
    steps = {step for values in lists for step in pairwise(values)}
    sorter = graphlib.TopologicalSorter[Any](dict.fromkeys(union, ()))
    for lower, higher in steps:
        sorter.add(higher, lower)
    with contextlib.suppress(graphlib.CycleError):
        # The order is the only one possible if some rank vouches for each of its steps.
        if steps.issuperset(pairwise(union := list(sorter.static_order()))):
            return Categories(union, True)
    raise disagreement(f"the order of categories in the column {name}", {r: listing(held[r].values) for r in held})
