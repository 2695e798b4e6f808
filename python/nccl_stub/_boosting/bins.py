"""Constructs Datasets whose bins are those that one machine would choose for the whole table."""

import ctypes
from collections.abc import Sequence
from contextlib import nullcontext
from typing import Any

import lightgbm
import numpy as np
import scipy.sparse

from .._communicator import Communicator
from .._errors import Error
from . import library
from .matrix import Matrix, stack
from .network import attached
from .params import Params
from .peers import digest, disagreement, gather
from .shard import Shard

_SAMPLE_ROWS = 200_000
# Unless the user sets its rows, the sample stops at this many values, which LightGBM holds in 12 bytes each.
_SAMPLE_VALUES = 1 << 25


def gather_sample(comm: Communicator, shard: Shard, rows: Sequence[int], params: Params) -> Matrix:
    """The rows that LightGBM would sample from all the shards end to end, so each shard counts by its size."""
    features: Matrix = shard.features
    values = features.nnz if scipy.sparse.issparse(features) else shard.rows * features.shape[1]
    seeds = {name: params[name] for name in ("seed", "data_random_seed") if name in params}
    everyone = gather(comm, (values, seeds))
    fitting = _SAMPLE_VALUES * sum(rows) // max(1, sum(values for values, _ in everyone))
    # The estimators pass LightGBM's default on as if it were a choice.
    if (count := int(params.number("bin_construct_sample_cnt", _SAMPLE_ROWS))) == _SAMPLE_ROWS:
        count = max(1, min(count, fitting))
    sampling = everyone[0][1] | {"bin_construct_sample_cnt": count, "verbosity": params.get("verbosity")}
    indices = library.sample_indices(sum(rows), sampling)
    indices = indices - sum(rows[: comm.rank])
    parts = gather(comm, features[indices[(indices >= 0) & (indices < shard.rows)]])
    return stack([part for part in parts if part.shape[0]])


def create(comm: Communicator, sample: Matrix, own_rows: int, all_rows: int, params: Params) -> ctypes.c_void_p:
    """An unfilled dataset with the sample's bins.

    A Dataset made with `reference=` would have them too, but would not bundle sparse features, and so train slower.
    """
    # On a network the ranks share out the features, but LightGBM then gives forced bins to the wrong ones.
    is_alone = bool(params.text("forcedbins_filename"))
    with nullcontext() if is_alone else attached(comm, "The ranks may have other versions of LightGBM."):
        return library.create_from_sample(_by_column(sample), own_rows, all_rows, params.plain())


def _by_column(sample: Matrix) -> Any:
    if scipy.sparse.issparse(sample):
        columns = sample.tocsc()
    else:
        rows, width = sample.shape
        values = np.empty((width, rows))
        # Blocks that fit in the cache are transposed several times faster than the whole.
        for start in range(0, rows, 1024):
            values[:, start : start + 1024] = sample[start : start + 1024].T
        indices = np.tile(np.arange(rows, dtype=np.int32), width)
        starts = np.arange(width + 1) * rows
        columns = scipy.sparse.csc_matrix((values.ravel(), indices, starts), sample.shape)
    columns.eliminate_zeros()
    return columns


def difference(comm: Communicator, dataset: lightgbm.Dataset | None) -> Error | None:
    """Why the bins of these constructed Datasets, one from each rank, cannot serve. None if they are the same."""
    if len(set(has_bins := gather(comm, dataset is not None))) > 1 or dataset is None:
        return disagreement("the Dataset", {rank: "binned" if each else "raw" for rank, each in enumerate(has_bins)})
    names = dataset.get_feature_name()
    counts = np.array([dataset.feature_num_bin(index) for index in range(len(names))])
    own = {
        "columns": digest(names),
        "categories": digest(dataset.pandas_categorical or None),
        "bins": digest(counts, *library.describe_bins(dataset)),
    }
    everyone = gather(comm, own)
    for what in own:
        if len(set((digests := {rank: each[what] for rank, each in enumerate(everyone)}).values())) > 1:
            return disagreement(f"the {what} of a constructed Dataset, whose digests are", digests)
    return None
