"""Calls a custom objective with the rows that its rank was given, wherever they are trained on."""

from collections.abc import Callable
from typing import Any

import lightgbm
import numpy as np
from numpy.typing import NDArray

from .datasets import Part, without_features
from .params import Params
from .rounds import Rounds

Values = NDArray[Any]
Objective = Callable[[Values, lightgbm.Dataset], tuple[Values, Values]]


def at_home(params: Params, train: Part, rounds: Rounds) -> Objective:
    """Wraps the user's objective for LightGBM.

    The objective may index the caller's own arrays, so scores go back to the ranks that were given their rows.
    """
    function = params["objective"]
    origin = train.origin
    home = train.dataset
    if origin is not None and origin.shard.rows:
        home = without_features(origin.dataset, origin.shard, params)

    def objective(scores: Values, _: lightgbm.Dataset) -> tuple[Values, Values]:
        own = scores if origin is None else origin.route.send_back(scores)
        derivatives = function(own, home) if len(own) else (own, own)
        gradients, hessians = (_by_row(each, own.shape) for each in derivatives)
        if origin is not None:
            gradients = origin.route.send_on(gradients)
            hessians = origin.route.send_on(hessians)
        rounds.begin(lambda: np.abs(gradients * hessians).reshape(len(scores), -1).sum(axis=1))
        return gradients, hessians

    return objective


def _by_row(derivatives: Any, shape: tuple[int, ...]) -> Values:
    """Gives derivatives one row for each row of data. LightGBM also takes them with the classes end to end."""
    values = np.asarray(derivatives, np.float32)
    if values.size != np.prod(shape):
        raise ValueError(f"the objective gave {values.size} gradients or hessians for scores of the shape {shape}")
    return values.ravel("F").reshape(shape, order="F")
