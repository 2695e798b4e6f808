"""The leaves of the objectives `l1`, `quantile` and `mape`: LightGBM's own percentiles, of all ranks' rows."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .._communicator import Communicator
from . import private
from .params import Params
from .shard import Shard

Values = NDArray[Any]


class Percentiles:
    """One objective's labels and weights, on this rank."""

    def __init__(self, comm: Communicator, shard: Shard, params: Params) -> None:
        self.comm = comm
        # LightGBM holds alpha, the labels and the weights in 32 bits.
        self.alpha = float(np.float32(params.number("alpha", 0.9))) if params.objective == "quantile" else 0.5
        self.labels = params.as_raw(np.nan_to_num(shard.fields["label"]))
        self.weights = shard.fields.get("weight")
        if params.objective == "mape":
            relative = 1 / np.maximum(1, np.abs(self.labels))
            self.weights = relative if self.weights is None else relative * self.weights
        self.scores: Values | float = 0.0
        """The raw scores before the tree that is being grown."""

    def of_labels(self) -> float:
        """The score that boosting starts from."""
        groups = np.zeros(len(self.labels), np.int32)
        return float(np.float32(self._of_groups(self.labels, self.weights, groups, 1)[0]))

    def of_leaves(self, leaf_of_row: bytes, leaves: int) -> list[float]:
        """Each leaf's value. A row outside the tree's sample is in the leaf -1."""
        groups = np.frombuffer(leaf_of_row, np.int32)
        is_drawn = groups >= 0
        residuals = (self.labels.astype(np.float64) - self.scores)[is_drawn]
        weights = None if self.weights is None else self.weights[is_drawn]
        return list(np.nan_to_num(self._of_groups(residuals, weights, groups[is_drawn], leaves)))

    def _of_groups(self, values: Values, weights: Values | None, groups: Values, count: int) -> Values:
        rows = _Rows(self.comm, values, np.ones(len(values)) if weights is None else weights, groups, count)
        return rows.interpolated(self.alpha) if weights is None else rows.weighted(self.alpha)


@dataclass
class _Row:
    """One row of each group. Where a group has no such row, the value is infinite."""

    value: Values
    weight: Values


@dataclass
class _Rows:
    """This rank's rows of `count` groups. Each result has an entry for each group, and is the same on all ranks."""

    comm: Communicator
    values: Values
    weights: Values
    groups: Values
    count: int

    def interpolated(self, alpha: float) -> Values:
        """The percentile between the two nearest rows, counting from the highest so as to round as LightGBM does."""
        sizes = np.maximum(self._total(self.weights), 1)
        place = (sizes - 1) * (1 - alpha)
        upper_index = sizes - 1 - np.floor(place)
        indices = np.stack([upper_index, np.maximum(upper_index - 1, 0)], axis=1)
        fractions = (indices + 0.5) / sizes[:, None]
        found = self.comm.group_quantiles(self.values, self.groups, self.count, fractions.tolist())
        upper, lower = np.array(found, self.values.dtype).T
        return np.asarray(upper - (upper - lower) * (place - np.floor(place)))

    def weighted(self, alpha: float) -> Values:
        """The percentile near the first row, in order of value, whose running weight passes `alpha` of the total."""
        threshold = self._total(self.weights) * alpha
        just_past = [float(np.nextafter(alpha, 1))]
        found = self.comm.group_quantiles(self.values, self.groups, self.count, just_past, self.weights)
        value = np.array(found, self.values.dtype)[:, 0]

        is_below = self.values < value[self.groups]
        weight_below = self._total(self.weights * is_below)
        previous = np.full(self.count, -np.inf, self.values.dtype)
        np.maximum.at(previous, self.groups[is_below], self.values[is_below])
        self.comm.all_reduce_in_place(previous, "max")
        is_left = ~is_below
        first = self._take_lowest(is_left)
        second = self._take_lowest(is_left)

        # Infinities and weights of 0 arise only in the groups that take `value`.
        with np.errstate(invalid="ignore", divide="ignore"):
            gap = value - previous
            if private.VERSION >= (4, 7):
                between = (threshold - weight_below) / first.weight * gap + previous
                near = np.where(first.weight >= 1, between, previous)
            else:
                between = (threshold - (weight_below + first.weight)) / second.weight * gap + previous
                near = np.where(second.weight >= 1, between, value)
        is_at_an_end = np.isinf(previous) | np.isinf(second.value)
        follows_an_equal_row = weight_below + first.weight <= threshold
        return np.where(is_at_an_end | follows_an_equal_row, value, near)

    def _total(self, weights: Values) -> Values:
        sums = np.bincount(self.groups, weights, self.count).astype(np.float64)
        self.comm.all_reduce_in_place(sums)
        return sums

    def _take_lowest(self, is_left: NDArray[np.bool_]) -> _Row:
        """Removes and returns the lowest of the rows that are left. Of equal rows, it is the table's first."""
        lowest = np.full(self.count, np.inf, self.values.dtype)
        np.minimum.at(lowest, self.groups[is_left], self.values[is_left])
        candidates = np.flatnonzero(is_left & (self.values == lowest[self.groups]))
        groups, firsts = np.unique(self.groups[candidates], return_index=True)
        rows = candidates[firsts]
        weights = np.zeros(self.count)
        weights[groups] = self.weights[rows]

        everyone = np.empty((self.comm.ranks, 2, self.count))
        self.comm.all_gather(np.stack([lowest, weights]), everyone)
        holders = everyone[:, 0].argmin(axis=0)
        is_left[rows[holders[groups] == self.comm.rank]] = False
        return _Row(*everyone[holders, :, np.arange(self.count)].T)
