"""Moves rows between ranks, in the few cases where LightGBM cannot train on them where they are."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import accumulate
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .._communicator import Communicator
from .._errors import InvalidArgumentError
from .params import Params
from .peers import gather, name_ranks, swap
from .shard import Shard, join

# A rank that expects to sample this many units samples none once in 10^13 rounds.
_EXPECTED_SAMPLE = 30
# These objectives refuse a shard whose labels add up to zero.
_COUNT_OBJECTIVES = ("poisson", "gamma", "tweedie")


@dataclass
class Route:
    """Where rows went, so that values can travel between a row's old rank and its new one."""

    comm: Communicator
    order: NDArray[np.intp]
    """This rank's old rows, by their new ranks."""
    sent: list[int]
    """How many rows this rank sent to each rank."""
    received: list[int]
    """How many of this rank's new rows came from each rank. The rows lie in that order."""

    def send_on(self, values: NDArray[Any]) -> NDArray[Any]:
        """The values of this rank's new rows, given those of its old ones."""
        return self._exchange(values[self.order], self.sent, self.received)

    def send_back(self, values: NDArray[Any]) -> NDArray[Any]:
        """The values of this rank's old rows, given those of its new ones."""
        arrived = self._exchange(values, self.received, self.sent)
        in_place = np.empty_like(arrived)
        in_place[self.order] = arrived
        return in_place

    def _exchange(self, values: NDArray[Any], sent: list[int], received: list[int]) -> NDArray[Any]:
        arrived = np.empty((sum(received), *values.shape[1:]), values.dtype)
        width = math.prod(values.shape[1:])
        send = np.ascontiguousarray(values).ravel()
        self.comm.all_to_all_v(send, *_blocks(sent, width), arrived.ravel(), *_blocks(received, width))
        return arrived


def _blocks(rows: list[int], width: int) -> tuple[list[int], list[int]]:
    """The lengths and starts of blocks that lie end to end."""
    lengths = [count * width for count in rows]
    return lengths, [0, *accumulate(lengths[:-1])]


def _needs_like_shards(comm: Communicator, shard: Shard, params: Params) -> str | None:
    """Names the setting, if any, that works only when each shard is like the whole table."""
    objective = params.objective
    own = None
    if params.uses_goss:
        # Each rank keeps the largest gradients among its own rows.
        own = "goss"
    elif shard.rows and "position" in shard.fields:
        # Each rank learns its own bias for each position.
        own = "position"
    elif objective == "cross_entropy" and shard.rows and not shard.fields.get("weight", np.ones(1)).any():
        own = "the objective cross_entropy, with a shard of no weight,"
    elif (objective in _COUNT_OBJECTIVES or _bags_by_label(params)) and not _is_positive(shard).any():
        what = "bagging by label" if objective == "binary" else f"the objective {objective}"
        own = f"{what}, with a shard that has no label above 0,"
    return next(filter(None, gather(comm, own)), None)


def _bags_by_label(params: Params) -> bool:
    """Whether bagging goes by label, in which case a rank with no positive row would not bag at all."""
    fraction = min(params.number("pos_bagging_fraction", 1), params.number("neg_bagging_fraction", 1))
    return params.objective == "binary" and fraction < 1 and params.number("bagging_freq", 0) > 0


def _is_positive(shard: Shard) -> NDArray[np.bool_]:
    """Whether each unit has a positive label. A query counts as positive."""
    return shard.fields["label"] > 0 if shard.rows and shard.group is None else np.ones(shard.units, bool)


def plan(comm: Communicator, shard: Shard, params: Params) -> tuple[str, NDArray[np.intp]] | None:
    """Why rows must move, and each unit's new rank. None if no row of any rank must."""
    own = shard.units, int(_is_positive(shard).sum()), shard.rows > 0 and shard.group is not None
    counts, positives, have_queries = zip(*gather(comm, own), strict=True)
    if sum(counts) < comm.ranks:
        units = "queries" if any(have_queries) else "rows"
        raise InvalidArgumentError(f"there are fewer {units} than ranks: {sum(counts)} for {comm.ranks}")
    needs_positives = params.objective in _COUNT_OBJECTIVES or _bags_by_label(params)
    if needs_positives and sum(positives) < comm.ranks:
        what = "bagging by label" if _bags_by_label(params) else f"the objective {params.objective}"
        raise InvalidArgumentError(f"{what} needs a label above 0 for each rank, and the table has {sum(positives)}")
    if need := _needs_like_shards(comm, shard, params):
        return f"{need} needs shards that are alike", _in_turn(comm, shard, counts, positives)
    fraction = params.sampled_fraction
    least = min(math.ceil(_EXPECTED_SAMPLE / fraction) if 0 < fraction < 1 else 1, sum(counts) // comm.ranks)
    if small := [rank for rank, count in enumerate(counts) if count < least]:
        flaw = "empty" if least == 1 else "too small for bagging"
        # Topping up could take a shard's last positive row, or give a shard none.
        owners = _in_turn(comm, shard, counts, positives) if needs_positives else _topping_up(comm.rank, counts, least)
        return f"the shard is {flaw} on {name_ranks(small)}", owners
    return None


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
    owners = np.full(counts[rank], rank)
    kept = list(counts)
    for taker in range(len(kept)):
        while kept[taker] < least:
            giver = kept.index(max(kept))
            count = min(kept[giver] - least, least - kept[taker])
            kept[giver] -= count
            kept[taker] += count
            if giver == rank:
                owners[kept[giver] : kept[giver] + count] = taker
    return owners


def move(comm: Communicator, shard: Shard, owners: NDArray[np.intp]) -> tuple[Shard, Route]:
    """The shard that this rank trains on, when each unit has gone to its rank in `owners`."""
    is_kept = owners == comm.rank
    parts = {comm.rank: replace(shard) if is_kept.all() else shard.take(is_kept)}
    for step in range(1, comm.ranks):
        to = (comm.rank + step) % comm.ranks
        source = (comm.rank - step) % comm.ranks
        parts[source] = swap(comm, shard.take(owners == to), to, source)
    row_owners = owners if shard.group is None else np.repeat(owners, shard.group)
    sent = np.bincount(row_owners, minlength=comm.ranks).tolist()
    received = [parts[source].rows for source in range(comm.ranks)]
    route = Route(comm, np.argsort(row_owners, kind="stable"), sent, received)
    filled = [parts[source] for source in range(comm.ranks) if parts[source].rows]
    return filled[0] if len(filled) == 1 else join(filled), route
