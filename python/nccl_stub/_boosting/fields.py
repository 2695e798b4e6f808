"""What the ranks have beside their features: labels, weights, initial scores, positions and queries."""

from collections.abc import Callable

import numpy as np

from .._communicator import Communicator
from .._errors import InvalidArgumentError
from .params import Params
from .peers import gather, require_same
from .shard import Shard

# LightGBM counts a leaf's rows, over all ranks, in 32 bits.
_MAX_ROWS = 2**31 - 1
_TINY = 1e-15

# For the objectives that start from their own rank's mean label, how a mean becomes a score.
_LINKS: dict[str, Callable[[float], float]] = {
    **dict.fromkeys(("regression", "huber", "fair"), float),
    **dict.fromkeys(("poisson", "gamma", "tweedie"), np.log),
    "cross_entropy": lambda mean: np.log(max(mean, _TINY) / max(1 - mean, _TINY)),
    "cross_entropy_lambda": lambda mean: np.log(np.expm1(mean)),
}


def agree(comm: Communicator, shard: Shard, what: str) -> list[int]:
    """Checks that the ranks with rows have the same fields, and returns each rank's number of rows.

    Where others have weights, a rank with none gets weights of 1. As in LightGBM, weights that are all 1 are none.
    """
    scores = shard.fields.get("init_score")
    own = {
        "init_score": "none" if scores is None else f"{scores.shape[1]} for each row",
        "group": "none" if shard.group is None else "given",
        "position": "given" if "position" in shard.fields else "none",
    }
    is_weighted = bool(np.any(shard.fields.get("weight", 1) != 1))
    rows, are_weighted, described = zip(*gather(comm, (shard.rows, is_weighted, own)), strict=True)
    if not 0 < sum(rows) <= _MAX_ROWS:
        raise InvalidArgumentError(f"{what} has {sum(rows)} rows over all ranks: expected 1 to {_MAX_ROWS}")
    holders = [rank for rank in range(comm.ranks) if rows[rank]]
    for name in own:
        require_same(f"the {name} of {what}", {rank: described[rank][name] for rank in holders})
    if any(are_weighted[rank] for rank in holders):
        shard.fields.setdefault("weight", np.ones(shard.rows, np.float32))
    else:
        shard.fields.pop("weight", None)
    return list(rows)


def mean_score(comm: Communicator, shard: Shard, params: Params) -> float | None:
    """The score that one machine would start from, where LightGBM would take the mean of the ranks' own."""
    link = _LINKS.get(params.objective)
    if link is None:
        return None
    labels = params.as_raw(np.nan_to_num(shard.fields["label"]))
    weights = np.nan_to_num(shard.fields.get("weight", np.ones(shard.rows))).astype(np.float64)
    sums = np.array([np.sum(labels * weights), weights.sum()])
    comm.all_reduce_in_place(sums)
    # LightGBM refuses the labels for which this score is no number, and says why.
    with np.errstate(all="ignore"):
        return float(link(sums[0] / sums[1]))
