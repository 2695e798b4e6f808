"""Calls a custom objective with the rows that its rank was given, wherever they are trained on.

A row's *home* is the rank that the user gave it to. `dealing.py` moves some rows to other ranks before training.
"""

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
    """Wraps the user's objective for LightGBM, so that it sees each row on the row's home rank.

    The objective may index the caller's own arrays, which know nothing of moved rows. So the scores go home, and the
    gradients and hessians come back to the ranks that train on the rows. Every rank takes part in both exchanges.
    """
    users_objective = params["objective"]
    # The origin is what this rank was given. It is None on every rank if no rows have moved.
    origin = train.origin
    home_dataset = train.dataset
    if origin is not None and origin.shard.rows:
        # The objective reads labels and weights from its Dataset, so those must be the home rows'.
        home_dataset = without_features(origin.dataset, origin.shard, params)

    def objective(scores: Values, _: lightgbm.Dataset) -> tuple[Values, Values]:
        home_scores = scores if origin is None else origin.route.send_back(scores)
        # A rank that was given no rows has no Dataset of them to show, and its empty scores serve as derivatives.
        derivatives = users_objective(home_scores, home_dataset) if len(home_scores) else (home_scores, home_scores)
        gradients, hessians = (_by_row(each, home_scores.shape) for each in derivatives)
        if origin is not None:
            gradients = origin.route.send_on(gradients)
            hessians = origin.route.send_on(hessians)
        # The follower must know which rows this round samples. GOSS draws them by gradient times hessian, added up over
        # the classes, so the round can begin only now. Other samplers never call the lambda.
        rounds.begin(lambda: np.abs(gradients * hessians).reshape(len(scores), -1).sum(axis=1))
        return gradients, hessians

    return objective


def _by_row(derivatives: Any, shape: tuple[int, ...]) -> Values:
    """Gives gradients or hessians the `shape` of the scores, so that they can travel between ranks row by row.

    LightGBM also takes them flat, with all of one class's values before the next class's. That is Fortran's order.
    """
    values = np.asarray(derivatives, np.float32)
    if values.size != np.prod(shape):
        raise ValueError(f"the objective gave {values.size} gradients or hessians for scores of the shape {shape}")
    return values.ravel("F").reshape(shape, order="F")
