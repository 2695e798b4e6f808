"""Finds the rows that bagging or GOSS grows each round's trees on, by drawing them as LightGBM does."""

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .. import _native
from .._communicator import Communicator
from .params import Params
from .shard import Shard

Values = NDArray[Any]

_BAGGING = ("bagging_fraction", "pos_bagging_fraction", "neg_bagging_fraction")


class Bagging:
    def __init__(self, shard: Shard, params: Params) -> None:
        self.shard = shard
        self.is_positive = shard.fields["label"] > 0
        self.may_bag_by_label = params.objective == "binary" and bool(self.is_positive.any())
        self.settings: list[float] = []
        self.is_drawn: bytes | None = None

    def configure(self, params: Params) -> None:
        """Takes the parameters in force, before the first round and whenever a callback has reset any."""
        self.frequency = int(params.number("bagging_freq", 0))
        fraction, positive, negative = (params.number(name, 1) for name in _BAGGING)
        settings = [self.frequency, fraction, positive, negative]
        self.is_due = settings != self.settings
        if not self.is_due:
            return
        self.settings = settings
        is_by_label = self.may_bag_by_label and min(positive, negative) < 1
        self.chances = (positive, negative) if is_by_label else (fraction, fraction)
        self.is_by_query = params.flag("bagging_by_query")
        self.draws = _native.LightgbmDraws(int(params["bagging_seed"]), self.shard.rows)
        self.is_drawn = None

    def draw(self, iteration: int, sizes: Callable[[], Values]) -> bytes | None:
        """A byte for each row, which is 1 if it is drawn, or None for all the rows."""
        if self.frequency <= 0 or min(self.chances) >= 1:
            return None
        # LightGBM takes a bag that happened to have every row for a sign that bagging is off.
        has_every_row = self.is_drawn is not None and 0 not in self.is_drawn
        if self.is_due or iteration % self.frequency == 0 and not has_every_row:
            self.is_due = False
            self.is_drawn = self._draw_queries() if self.is_by_query else self._draw_rows()
        return self.is_drawn

    def _draw_rows(self) -> bytes:
        return self.draws.bag(self.is_positive.tobytes(), *self.chances)

    def _draw_queries(self) -> bytes:
        assert self.shard.group is not None
        is_drawn = self.draws.bag(bytes(self.shard.units), *self.chances)
        return np.repeat(np.frombuffer(is_drawn, np.uint8), self.shard.group).tobytes()


class Goss:
    """Draws rows as GOSS does. They can differ from LightGBM's where two gradients differ only in their last bit."""

    def __init__(self, shard: Shard) -> None:
        self.rows = shard.rows

    def configure(self, params: Params) -> None:
        self.params = params
        self.draws = _native.LightgbmDraws(int(params["bagging_seed"]), self.rows)

    def draw(self, iteration: int, sizes: Callable[[], Values]) -> bytes | None:
        """Draws a round's rows.

        `sizes` gives each row's gradient times its hessian, without sign, added up over the classes.
        """
        if iteration < int(1 / self.params.number("learning_rate", 0.1)):
            return None
        rates = self.params.number("top_rate", 0.2), self.params.number("other_rate", 0.1)
        return self.draws.goss(sizes().astype(np.float32).tobytes(), *rates, int(self.params["num_threads"]))


class GradientSizes:
    """What GOSS ranks rows by under a built-in objective, up to a constant factor."""

    def __init__(self, comm: Communicator, shard: Shard, params: Params) -> None:
        self.params = params
        self.labels = np.nan_to_num(shard.fields["label"]).astype(np.float64)[:, None]
        self.weights = shard.fields.get("weight", np.ones(shard.rows)).astype(np.float64)[:, None]
        if params.objective == "binary":
            self.labels = (self.labels > 0) * 1.0
        elif params.objective in ("multiclass", "multiclassova"):
            self.labels = (np.trunc(self.labels) == np.arange(params.number("num_class", 1))) * 1.0
        if params.objective in ("binary", "multiclassova"):
            self.weights = self.weights * self._class_weights(comm)

    def _class_weights(self, comm: Communicator) -> Values:
        counts = np.stack([self.labels.sum(axis=0), (1 - self.labels).sum(axis=0)])
        comm.all_reduce_in_place(counts)
        positive, negative = counts.max(axis=0) / np.maximum(counts, 1) if self.params.flag("is_unbalance") else (1, 1)
        return np.where(self.labels > 0, positive * self.params.number("scale_pos_weight", 1), negative)

    def at(self, predictions: Values) -> Values:
        """Each row's gradient size at `predictions`, which are LightGBM's outputs, such as probabilities."""
        sizes = self._unweighted(predictions.reshape(len(self.labels), -1)) * self.weights**2
        return np.asarray(np.abs(sizes).sum(axis=1))

    def _unweighted(self, predictions: Values) -> Any:
        params = self.params
        labels = params.as_raw(self.labels)
        errors = params.as_raw(predictions) - labels
        match params.objective:
            case "regression":
                return errors
            case "regression_l1":
                return np.sign(errors)
            case "mape":
                return np.sign(errors) / np.maximum(1, np.abs(labels))
            case "quantile":
                return np.where(errors >= 0, 1 - params.number("alpha", 0.9), params.number("alpha", 0.9))
            case "huber":
                return np.minimum(np.abs(errors), params.number("alpha", 0.9))
            case "fair":
                return errors / (np.abs(errors) + params.number("fair_c", 1)) ** 3
            case "poisson":
                return errors * predictions
            case "gamma":
                return errors * labels / predictions**2
            case "tweedie":
                power = params.number("tweedie_variance_power", 1.5)
                return errors * ((power - 1) * labels + (2 - power) * predictions) * predictions ** (2 - 2 * power)
            case _:
                return errors * predictions * (1 - predictions)
