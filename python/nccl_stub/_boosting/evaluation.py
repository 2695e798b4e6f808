"""Makes each round's metrics those of all ranks' rows, so that every callback sees the same and stops together."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import lightgbm
import numpy as np

from .._communicator import Communicator
from .._errors import InvalidArgumentError
from . import library, private
from .datasets import Part, without_features
from .metrics import MEANS, OVER_ALL_ROWS, Values
from .params import Params
from .peers import broadcast, digest, gather
from .shard import Shard, join

Result = tuple[str, float, bool]
"""A metric's name and value, and whether higher is better."""


class Evaluation:
    """A callback that runs before all others. It also calls the user's `functions`, in LightGBM's place."""

    def __init__(
        self, comm: Communicator, params: Params, train: Part, valids: Sequence[Part], functions: Sequence[Any]
    ) -> None:
        # LightGBM overrides an order that is not the instance's own.
        self.order = -(2**31)
        # LightGBM numbers the training set 0 and reports it first.
        parts = [(0, train)] if any(part is train for part in valids) else []
        parts += enumerate((part for part in valids if part is not train), 1)
        self.sets = {index: _Set(comm, params, part, functions) for index, part in parts}

    def __call__(self, env: Any) -> None:
        names = [private.training_set_name(env.model), *env.model.name_valid_sets]
        reported = env.evaluation_result_list
        results = []
        count = len(reported) // len(self.sets)
        for place, (index, each) in enumerate(self.sets.items()):
            own = [tuple(result)[1:4] for result in reported[place * count : (place + 1) * count]]
            results += [
                private.evaluation_result(names[index], *result) for result in each.evaluate(env.model, index, own)
            ]
        reported[:] = results


class _Set:
    """One validation set, whose rows are spread over all ranks."""

    def __init__(self, comm: Communicator, params: Params, part: Part, functions: Sequence[Callable[..., Any]]) -> None:
        self.comm = comm
        self.params = params
        self.dataset = part.dataset
        self.functions = functions
        self.shard = shard = replace(part.shard, features=None)
        # All ranks' labels, weights and queries, with no features, once a metric has needed them.
        self.whole = Shard(None, 0)
        self.whole_dataset = part.dataset
        self.index_of_copy: int | None = None
        """Under dart, the number by which LightGBM knows the training set as a validation set."""
        weights = shard.fields.get("weight", np.ones(shard.rows))[: shard.rows].astype(np.float64)
        # A query weighs what its rows do on average.
        queries = 0 if shard.group is None or not shard.rows else np.sum(weights / np.repeat(shard.group, shard.group))
        own = shard.rows, weights.sum(), queries, digest(shard.rows, *shard.fields.values(), shard.group)
        self.rows, self.weights, self.query_weights, digests = zip(*gather(comm, own), strict=True)
        self.have_same_labels = len(set(digests)) == 1
        if not any(self.rows):
            raise InvalidArgumentError("a validation set has only weights of 0")
        if "auc_mu" in params.text("metric") and params.text("auc_mu_weights") and not self.have_same_labels:
            raise InvalidArgumentError("auc_mu_weights needs the same validation rows on every rank")

    def evaluate(self, booster: lightgbm.Booster, index: int, own: Sequence[Any]) -> list[Result]:
        """The results over all ranks, given this rank's `own` for LightGBM's metrics."""
        comm = self.comm
        names = [name for name, _, _ in own]
        for name in names:
            if name.partition("@")[0] not in {*MEANS, *OVER_ALL_ROWS, "auc"}:
                raise InvalidArgumentError(f"the metric {name} is newer than this version of nccl-stub")
        values = np.empty((comm.ranks, len(own)))
        comm.all_gather(np.array([value for _, value, _ in own], np.float64), values)
        needs_all_rows = bool(self.functions or OVER_ALL_ROWS.keys() & names)
        is_copied = False
        predictions = np.empty(0)
        if needs_all_rows or "auc" in names or "gamma_deviance" in names:
            predictions = self._predict(booster, index)
            # If all ranks hold the same rows, those rows count once.
            is_copied = self.have_same_labels and len(set(gather(comm, digest(predictions)))) == 1
        results = list(own)
        if not is_copied:
            predictions = predictions[: self.shard.rows]
            auc = self._auc(predictions) if "auc" in names else np.nan
            if needs_all_rows:
                predictions = np.concatenate(gather(comm, predictions))
                self._gather_labels()
            for place, (name, _, is_higher) in enumerate(own if comm.rank == 0 else ()):
                value = auc if name == "auc" else self._combine(name, values[:, place], predictions)
                results[place] = name, value, is_higher
        for function in self.functions:
            found = function(predictions, self.dataset if is_copied else self.whole_dataset)
            results += [_plain(*tuple(each)[:3]) for each in (found if isinstance(found, list) else [found])]
        # A last bit that differed between processors could stop one rank alone.
        return broadcast(comm, results)

    def _auc(self, predictions: Values) -> float:
        fields = {name: values[: self.shard.rows] for name, values in self.shard.fields.items()}
        area = self.comm.roc_auc(predictions, fields["label"] > 0, fields.get("weight"))
        # LightGBM gives 1 for rows of one class.
        return 1.0 if np.isnan(area) else area

    def _combine(self, name: str, values: Values, predictions: Values) -> float:
        if name in OVER_ALL_ROWS:
            labels = self.whole.fields["label"]
            weights = self.whole.fields.get("weight", np.ones(self.whole.rows))
            scores = self._raw(predictions) if name == "auc_mu" else predictions
            return OVER_ALL_ROWS[name](labels.astype(np.float64), scores, weights.astype(np.float64))
        by_query = name.startswith(("ndcg@", "map@"))
        shares = np.array(
            self.query_weights if by_query else self.rows if name == "cross_entropy_lambda" else self.weights
        )
        values = values[shares > 0]
        shares = shares[shares > 0]
        if name == "gamma_deviance":
            return float(values.sum())
        return float(
            np.average(values**2, weights=shares) ** 0.5 if name == "rmse" else np.average(values, weights=shares)
        )

    def _raw(self, predictions: Values) -> Values:
        """Scores whose differences within a row order the rows as those of the raw scores do."""
        if self.params.objective == "custom":
            return predictions
        clipped = np.clip(predictions, np.finfo(float).tiny, 1 - np.finfo(float).epsneg)
        return np.asarray(np.log(clipped if self.params.objective == "multiclass" else clipped / (1 - clipped)))

    def _predict(self, booster: lightgbm.Booster, index: int) -> Values:
        # Asked for the training set's scores, dart drops trees for a round that may never come. So LightGBM is given
        # the training set again, as a validation set.
        if index == 0 and self.params.boosting == "dart":
            if self.index_of_copy is None:
                library.call("BoosterAddValidData", private.handle_of(booster), private.handle_of(self.dataset))
                self.index_of_copy = len(booster.name_valid_sets) + 1
            index = self.index_of_copy
        return library.predictions(booster, index, self.dataset.num_data())

    def _gather_labels(self) -> None:
        if not self.whole.rows:
            self.whole = join(gather(self.comm, self.shard, Shard))
            self.whole_dataset = without_features(self.dataset, self.whole, self.params)
            self.whole_dataset.data = None


def _plain(name: Any, value: Any, is_higher_better: Any) -> Result:
    return str(name), float(value), bool(is_higher_better)
