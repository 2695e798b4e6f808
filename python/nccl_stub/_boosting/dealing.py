"""Moves rows between ranks, in the few cases where LightGBM cannot train on them where they are."""

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from .._communicator import Communicator
from .._errors import InvalidArgumentError
from .params import Params
from .peers import swap
from .shard import Shard, join

# A rank that expects to sample this many units samples none once in 10^13 rounds.
_EXPECTED_SAMPLE = 30
# These refuse a shard whose labels add up to zero.
_COUNT_OBJECTIVES = ("poisson", "gamma", "tweedie")


def needs_like_shards(comm: Communicator, shard: Shard, params: Params) -> str | None:
    """What, if anything, works only when each shard is like the whole table."""
    objective, own = params.objective, None
    if params.learner == "voting":
        # A column that is constant in each shard would never get a vote.
        own = 'tree_learner="voting"'
    elif objective in ("regression_l1", "quantile", "mape"):
        # A leaf's value is the mean of the ranks' percentiles.
        own = f"the objective {objective}"
    elif shard.rows and "position" in shard.fields:
        # Each rank learns its own bias for each position.
        own = "position"
    elif objective == "cross_entropy" and shard.rows and not shard.fields.get("weight", np.ones(1)).any():
        own = "the objective cross_entropy, with a shard of no weight,"
    elif (objective in _COUNT_OBJECTIVES or _bags_by_label(params)) and not _is_positive(shard).any():
        own = f"the objective {objective}, with a shard that has no label above 0,"
    return next(filter(None, comm.all_gather_object(own)), None)


def _bags_by_label(params: Params) -> bool:
    """If so, a rank with no positive row would not bag at all."""
    fraction = min(params.number("pos_bagging_fraction", 1), params.number("neg_bagging_fraction", 1))
    return params.objective == "binary" and fraction < 1 and params.number("bagging_freq", 0) > 0


def _is_positive(shard: Shard) -> NDArray[np.bool_]:
    """For each unit. A query counts as positive."""
    return shard.fields["label"] > 0 if shard.rows and shard.group is None else np.ones(shard.units, bool)


def deal(comm: Communicator, shard: Shard, params: Params, *, evenly: bool) -> Shard:
    """The shard that this rank trains on, which is `shard` itself if no row of any rank moves.

    With `evenly`, each rank gets a random share of all the rows. Otherwise only ranks with too few are given some.
    """
    own = shard.units, int(_is_positive(shard).sum()), shard.rows > 0 and shard.group is not None
    counts, positives, have_queries = zip(*comm.all_gather_object(own), strict=True)
    if sum(counts) < comm.ranks:
        units = "queries" if any(have_queries) else "rows"
        raise InvalidArgumentError(f"there are fewer {units} than ranks: {sum(counts)} for {comm.ranks}")
    if params.objective in _COUNT_OBJECTIVES and sum(positives) < comm.ranks:
        raise InvalidArgumentError(
            f"the objective {params.objective} needs a label above 0 for each rank, and the table has {sum(positives)}"
        )
    if evenly:
        return _move(comm, shard, _in_turn(comm, shard, counts, positives))
    fraction = params.sampled_fraction
    least = min(math.ceil(_EXPECTED_SAMPLE / fraction) if 0 < fraction < 1 else 1, sum(counts) // comm.ranks)
    return shard if min(counts) >= least else _move(comm, shard, _topping_up(comm.rank, counts, least))


def _in_turn(comm: Communicator, shard: Shard, counts: Sequence[int], positives: Sequence[int]) -> NDArray[np.intp]:
    """Each unit's new rank. All ranks' positive units go round first, by label, and then the others."""
    order = np.random.default_rng(comm.rank).permutation(shard.units)
    if shard.rows and shard.group is None:
        order = order[np.argsort(-shard.fields["label"][order], kind="stable")]
    turns = np.arange(shard.units)
    turns[: positives[comm.rank]] += sum(positives[: comm.rank])
    turns[positives[comm.rank] :] += sum(counts[: comm.rank]) + sum(positives[comm.rank + 1 :])
    owners = np.empty(shard.units, np.intp)
    owners[order] = turns % comm.ranks
    return owners


def _topping_up(rank: int, counts: Sequence[int], least: int) -> NDArray[np.intp]:
    """Each unit's new rank, when the largest shards bring the others up to `least`."""
    owners, kept = np.full(counts[rank], rank), list(counts)
    for taker in range(len(kept)):
        while kept[taker] < least:
            giver = kept.index(max(kept))
            count = min(kept[giver] - least, least - kept[taker])
            kept[giver], kept[taker] = kept[giver] - count, kept[taker] + count
            if giver == rank:
                owners[kept[giver] : kept[giver] + count] = taker
    return owners


def _move(comm: Communicator, shard: Shard, owners: NDArray[np.intp]) -> Shard:
    is_kept = owners == comm.rank
    parts = [replace(shard) if is_kept.all() else shard.take(is_kept)]
    for step in range(1, comm.ranks):
        to, source = (comm.rank + step) % comm.ranks, (comm.rank - step) % comm.ranks
        parts.append(swap(comm, shard.take(owners == to), to, source))
    parts = [part for part in parts if part.rows]
    return parts[0] if len(parts) == 1 else join(parts)
