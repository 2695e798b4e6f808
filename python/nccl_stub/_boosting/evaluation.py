"""Makes each round's metrics those of all ranks' rows, so that every callback sees the same and stops together."""

import copy
import ctypes
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import lightgbm
import numpy as np
import scipy.sparse

from .._communicator import Communicator
from .._errors import InvalidArgumentError
from . import library
from .datasets import Part
from .metrics import OVER_ALL_ROWS, Values
from .params import Params
from .peers import digest, gather
from .shard import Shard, join

Result = tuple[str, float, bool]
"""A metric's name and value, and whether higher is better."""

# Before 4.7, LightGBM's callbacks take plain tuples.
_as_result = getattr(lightgbm.basic, "EvalResult", lambda *fields: fields)


class Evaluation:
    """A callback that runs before all others. It also calls the user's `functions`, in LightGBM's place."""

    order = -(2**31)

    def __init__(
        self, comm: Communicator, params: Params, train: Part, valids: Sequence[Part], functions: Sequence[Any]
    ) -> None:
        # LightGBM numbers the training set 0 and reports it first.
        parts = [(0, train)] if any(part is train for part in valids) else []
        parts += enumerate((part for part in valids if part is not train), 1)
        self.sets = {index: _Set(comm, params, part, functions) for index, part in parts}

    def __call__(self, env: Any) -> None:
        names = [env.model._train_data_name, *env.model.name_valid_sets]
        reported, results = env.evaluation_result_list, []
        count = len(reported) // len(self.sets)
        for place, (index, each) in enumerate(self.sets.items()):
            own = [tuple(result)[1:4] for result in reported[place * count : (place + 1) * count]]
            results += [_as_result(names[index], *result) for result in each.evaluate(env.model, index, own)]
        reported[:] = results


class _Set:
    """One validation set, over all ranks."""

    def __init__(self, comm: Communicator, params: Params, part: Part, functions: Sequence[Callable[..., Any]]) -> None:
        self.comm, self.params, self.dataset, self.functions = comm, params, part.dataset, functions
        self.shard = shard = replace(part.shard, features=None)
        # All ranks' labels, weights and queries, with no features, once a metric has needed them.
        self.whole, self.whole_dataset = Shard(None, 0), part.dataset
        weights = shard.fields.get("weight", np.ones(shard.rows))[: shard.rows].astype(np.float64)
        # A query weighs what its rows do on average.
        queries = 0 if shard.group is None or not shard.rows else np.sum(weights / np.repeat(shard.group, shard.group))
        own = shard.rows, weights.sum(), queries, digest(shard.rows, *shard.fields.values(), shard.group)
        self.rows, self.weights, self.query_weights, digests = zip(*comm.all_gather_object(own), strict=True)
        self.have_same_labels = len(set(digests)) == 1
        if not any(self.rows):
            raise InvalidArgumentError("a validation set has only weights of 0")
        if "auc_mu" in params.text("metric") and params.text("auc_mu_weights") and not self.have_same_labels:
            raise InvalidArgumentError("auc_mu_weights needs the same validation rows on every rank")

    def evaluate(self, booster: lightgbm.Booster, index: int, own: Sequence[Any]) -> list[Result]:
        """The results over all ranks, given this rank's `own` for LightGBM's metrics."""
        comm, names = self.comm, [name for name, _, _ in own]
        values = np.array(comm.all_gather_object([value for _, value, _ in own]))
        is_copied, predictions = False, np.empty(0)
        if self.functions or {"gamma_deviance", *OVER_ALL_ROWS}.intersection(names):
            predictions = self._predict(booster, index)
            # Ranks that all hold the same rows hold them once.
            is_copied = self.have_same_labels and len(set(comm.all_gather_object(digest(predictions)))) == 1
            if not is_copied:
                predictions = np.concatenate(gather(comm, predictions[: self.shard.rows]))
                if not self.whole.rows:
                    self._gather_labels()
        results = list(own)
        if comm.rank == 0 and not is_copied:
            combined = (self._combine(name, values[:, place], predictions) for place, name in enumerate(names))
            results = [(name, value, is_higher) for (name, _, is_higher), value in zip(own, combined, strict=True)]
        for function in self.functions:
            found = function(predictions, self.dataset if is_copied else self.whole_dataset)
            results += [tuple(each)[:3] for each in (found if isinstance(found, list) else [found])]
        # A last bit that differed between processors could stop one rank alone.
        return list(comm.broadcast_object(results))

    def _combine(self, name: str, values: Values, predictions: Values) -> float:
        if name in OVER_ALL_ROWS:
            labels, weights = self.whole.fields["label"], self.whole.fields.get("weight", np.ones(self.whole.rows))
            scores = self._raw(predictions) if name == "auc_mu" else predictions
            return OVER_ALL_ROWS[name](labels.astype(np.float64), scores, weights.astype(np.float64))
        by_query = name.startswith(("ndcg@", "map@"))
        shares = np.array(
            self.query_weights if by_query else self.rows if name == "cross_entropy_lambda" else self.weights
        )
        values, shares = values[shares > 0], shares[shares > 0]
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
        """The predictions that LightGBM keeps up to date, with a column for each class if there are several."""
        predictions = np.empty((self.dataset.num_data(), booster.num_model_per_iteration()), order="F")
        library.call("BoosterGetPredict", booster._handle, index, ctypes.byref(ctypes.c_int64()), predictions)
        return predictions if predictions.shape[1] > 1 else predictions[:, 0]

    def _gather_labels(self) -> None:
        self.whole = join(gather(self.comm, self.shard))
        self.whole_dataset = dataset = copy.copy(self.dataset)
        dataset._handle, dataset.data = None, None
        # One usable feature keeps LightGBM from warning that there is none.
        params = {"min_data_in_bin": 1, "feature_pre_filter": False, "num_threads": self.params["num_threads"]}
        sample = scipy.sparse.csc_matrix([[0.0], [1.0]])
        dataset._handle = library.create_from_sample(sample, self.whole.rows, 2, params)
        self.whole.set_on(dataset)
