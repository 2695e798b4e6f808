"""Finds the rows in a `lightgbm.Dataset`, whatever it was made from."""

import copy
from typing import Any

import lightgbm
import numpy as np

from .._communicator import Communicator
from . import files, private
from .params import Params, without_forced_bins
from .peers import gather
from .shard import FIELD_TYPES, Shard, path_of


def is_constructed(dataset: lightgbm.Dataset) -> bool:
    return private.handle_of(dataset) is not None


def read(dataset: lightgbm.Dataset, params: Params) -> Shard:
    """This rank's rows. A Dataset that has only binned rows is left constructed."""
    if not isinstance(dataset, lightgbm.Dataset):
        raise TypeError(f"expected a lightgbm.Dataset, not {type(dataset).__name__}")
    path = path_of(dataset)
    if not is_constructed(dataset) and dataset.used_indices is not None and dataset.reference is not None:
        shard = read(dataset.reference, params)
        if shard.features is None:
            return _read_binned(dataset, params)
        shard = shard.take_rows(np.asarray(dataset.used_indices, np.intp))
    elif is_constructed(dataset) and dataset.data is None or path is not None and files.is_binary(path):
        return _read_binned(dataset, params)
    else:
        shard = Shard.of(dataset.data) if path is None else files.read(path, Params(dataset.params, params))
    fields = {name: getattr(dataset, name, None) for name in FIELD_TYPES}
    # After continuing a model, a Dataset has that model's predictions for initial scores.
    shard.set_fields(dataset.group, **fields | ({"init_score": None} if private.has_continued_a_model(dataset) else {}))
    if shard.rows and "label" not in shard.fields:
        raise ValueError("the Dataset has no label")
    if shard.columns is None and isinstance(dataset.feature_name, list) and not is_constructed(dataset):
        shard.columns = dataset.feature_name
    return shard


def construct(dataset: lightgbm.Dataset, params: Params) -> lightgbm.Dataset:
    """Has LightGBM construct the Dataset, with the parameters that `lightgbm.train` would pass on."""
    given = without_forced_bins(params.plain()) if is_constructed(dataset) else params.plain()
    return private.update_params(dataset, given).construct()


def _read_binned(dataset: lightgbm.Dataset, params: Params) -> Shard:
    shard = Shard(None, construct(dataset, params).num_data())
    fields: dict[str, Any] = {name: dataset.get_field(name) for name in ("label", "weight", "init_score")}
    shard.set_fields(dataset.get_group(), position=getattr(dataset, "position", None), **fields)
    return shard


def read_own_share(comm: Communicator, dataset: lightgbm.Dataset, params: Params) -> tuple[lightgbm.Dataset, Shard]:
    """Like `read`, but if every rank was given the same file, each takes a share, as on LightGBM's own network."""
    path = path_of(dataset) if isinstance(dataset, lightgbm.Dataset) and not is_constructed(dataset) else None
    shard = read(dataset, params)
    contents = None if path is None or params.flag("pre_partition") else files.digest(path)
    if set(gather(comm, contents)) != {contents} or contents is None:
        return dataset, shard
    is_own = np.arange(shard.units) % comm.ranks == comm.rank
    if shard.features is None:
        return dataset.subset(shard.rows_of(is_own).tolist()).construct(), shard.take(is_own)
    return copy.copy(dataset), shard.take(is_own)
