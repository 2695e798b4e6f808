"""Tells the native follower, round by round, what it needs to keep LightGBM's counts and leaves true."""

import os
import re
import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import lightgbm
import numpy as np
from numpy.typing import NDArray

from .. import _native
from .._communicator import Communicator
from . import fields, library, options, private
from .datasets import Part
from .params import Params
from .percentiles import Percentiles
from .sampling import Bagging, Goss, GradientSizes

# LightGBM derives or adjusts these parameters, so they are read from its own account of them.
_SETTLED = re.compile(
    r"^\[(num_leaves|max_depth|min_data_in_leaf|bagging_seed|bagging_by_query): (.+)\]$", re.MULTILINE
)
# LightGBM does not add a smaller starting score.
_LEAST_SCORE = 1e-15


@dataclass
class _Limits:
    num_leaves: int
    max_depth: int
    min_data_in_leaf: int
    num_threads: int


@dataclass(eq=False)
class _Callback:
    call: Callable[[Any], None]
    before_iteration: bool
    order: int

    def __call__(self, env: Any) -> None:
        self.call(env)


class Rounds:
    def __init__(self, comm: Communicator, train: Part, params: Params, is_continuing: bool) -> None:
        shard = train.shard
        self.dataset = train.dataset
        self.initial = params
        self.params = params
        """The parameters, with the changes that callbacks have made."""
        self.seen: dict[str, Any] | None = None
        """The Booster's parameters in the last round."""
        self.iteration = 0
        """LightGBM's own count, which leaves out the rounds that found no split."""

        has_equal_hessians = params.objective in ("regression", "huber") and "weight" not in shard.fields
        # From equal hessians, LightGBM's estimates are the true counts.
        self.is_followed = comm.ranks > 1 and (params.uses_goss or not has_equal_hessians)
        self.sampler = Goss(shard) if params.uses_goss else Bagging(shard, params)
        self.sizes = GradientSizes(comm, shard, params) if params.uses_goss else None
        has_percentiles = params.objective in options.PERCENTILE_OBJECTIVES
        self.percentiles = Percentiles(comm, shard, params) if has_percentiles else None

        self.starting_score = None
        if not is_continuing and "init_score" not in shard.fields:
            percentiles = self.percentiles
            self.starting_score = percentiles.of_labels() if percentiles else fields.mean_score(comm, shard, params)

    @property
    def callbacks(self) -> list[Any]:
        """The callbacks that must run directly before and after the round itself, with all others outside them."""
        return [_Callback(self._before, True, 2**31), _Callback(self._after, False, -(2**31) - 1)]

    def follow(self) -> None:
        """Starts the native follower. Call this once the network is attached."""
        if self.starting_score is not None:
            _native.set_lightgbm_starting_score(self.starting_score)
        if not self.is_followed:
            return
        with tempfile.TemporaryDirectory(prefix="nccl-stub-") as folder:
            path = os.path.join(folder, "rows")
            library.call("DatasetSaveBinary", private.handle_of(self.dataset), os.fsencode(path))
            _native.follow_lightgbm(path, self.percentiles.of_leaves if self.percentiles else None)

    def begin(self, sizes: Callable[[], NDArray[Any]]) -> None:
        """Tells the follower that a round begins. A custom objective calls this, once it has the gradients."""
        if self.is_followed:
            is_drawn = self.sampler.draw(self.iteration, sizes)
            _native.begin_lightgbm_round(self.limits, is_drawn, not self.initial.uses_goss)

    def _before(self, env: Any) -> None:
        booster = env.model
        is_first = self.seen is None
        self._take_changes(booster)
        if is_first and self.initial.boosting == "dart" and self.initial.objective == "custom":
            library.settle_dart(booster, self.dataset.num_data())
        if not self.is_followed or self.initial.objective == "custom":
            return
        if self.percentiles:
            self.percentiles.scores = self._raw_scores(booster, is_first)
        self.begin(lambda: self._gradient_sizes(booster))

    def _after(self, env: Any) -> None:
        if self.is_followed and (_native.end_lightgbm_round() or self.initial.boosting == "rf"):
            self.iteration += 1

    def _take_changes(self, booster: lightgbm.Booster) -> None:
        seen = self.initial.plain() if self.seen is None else self.seen
        changes = Params({name: value for name, value in booster.params.items() if _differs(value, seen.get(name))})
        if self.seen is not None and not changes:
            return
        self.seen = dict(booster.params)
        self.params = Params(self.params, changes)
        options.refuse_change(self.params, changes)
        if self.is_followed:
            self._configure(booster)

    def _configure(self, booster: lightgbm.Booster) -> None:
        account = booster.model_to_string(num_iteration=1).rpartition("\nparameters:")[2]
        settled = {name: int(value) for name, value in _SETTLED.findall(account)}
        threads = library.threads(self.params)
        self.limits = _Limits(settled["num_leaves"], settled["max_depth"], settled["min_data_in_leaf"], threads)
        in_force = Params(self.params, settled, {"num_threads": threads})
        in_force["bagging_by_query"] = bool(settled.get("bagging_by_query"))
        self.sampler.configure(in_force)

    def _raw_scores(self, booster: lightgbm.Booster, is_first: bool) -> Any:
        start = self.starting_score or 0.0
        if not self.initial.flag("boost_from_average", True) or abs(start) <= _LEAST_SCORE:
            start = 0.0
        # Every tree of a forest starts afresh.
        if self.initial.boosting == "rf":
            return start
        scores = self.initial.as_raw(library.predictions(booster, 0, self.dataset.num_data()))
        return scores + start if is_first else scores

    def _gradient_sizes(self, booster: lightgbm.Booster) -> NDArray[Any]:
        assert self.sizes is not None
        return self.sizes.at(library.predictions(booster, 0, self.dataset.num_data()))


def _differs(value: Any, earlier: Any) -> bool:
    return value is not earlier and not np.array_equal(value, earlier)
