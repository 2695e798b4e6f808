"""LightGBM's metrics that are no mean over rows or queries, so that the ranks' own values cannot give them."""

from collections.abc import Callable
from itertools import combinations
from typing import Any

import numpy as np
from numpy.typing import NDArray

Values = NDArray[Any]

# LightGBM's bound for what counts as zero.
_ZERO = 1e-35


def _steps(is_positive: Values, scores: Values, weights: Values) -> tuple[Values, Values]:
    """The weight of the positive rows and of the others at each distinct score, from the highest down."""
    order = np.argsort(-scores)
    scores = scores[order]
    positive = (weights * is_positive)[order]
    weights = weights[order]
    starts = np.flatnonzero(np.append(True, scores[1:] != scores[:-1]))
    return np.add.reduceat(positive, starts), np.add.reduceat(weights - positive, starts)


def _auc(labels: Values, scores: Values, weights: Values) -> float:
    positive, negative = _steps(labels > 0, scores, weights)
    pairs = positive.sum() * negative.sum()
    return float(np.sum(negative * (positive.cumsum() - positive / 2)) / pairs) if pairs else 1.0


def average_precision(labels: Values, scores: Values, weights: Values) -> float:
    positive, negative = _steps(labels > 0, scores, weights)
    if not positive.any() or not negative.any():
        return 1.0
    precisions = positive.cumsum() / np.maximum((positive + negative).cumsum(), _ZERO)
    return float(np.sum(positive * precisions) / positive.sum())


def auc_mu(labels: Values, scores: Values, weights: Values) -> float:
    """LightGBM's `auc_mu` metric. Only the differences between a row's raw `scores` matter."""
    areas = []
    for first, second in combinations(range(scores.shape[1]), 2):
        rows = (labels == first) | (labels == second)
        is_first = labels[rows] == first
        has_both = is_first.any() and not is_first.all()
        # Scores that were recovered from probabilities would otherwise break ties by their rounding errors.
        margins = np.round(scores[rows, first] - scores[rows, second], 10)
        areas.append(_auc(is_first, margins, weights[rows]) if has_both else np.nan)
    return float(np.mean(areas))


def r2(labels: Values, predictions: Values, weights: Values) -> float:
    residual = np.sum(weights * (labels - predictions) ** 2)
    total = np.sum(weights * (labels - np.average(labels, weights=weights)) ** 2)
    return float(1 - residual / total if total >= _ZERO else residual < _ZERO)


# The metrics that are a mean over rows, or can be had from such a mean. `ndcg@k` and `map@k` are means over queries.
MEANS = {
    *("l1", "l2", "rmse", "quantile", "mape", "huber", "fair", "poisson", "gamma", "gamma_deviance", "tweedie"),
    *("binary_logloss", "binary_error", "multi_logloss", "multi_error", "ndcg", "map"),
    *("cross_entropy", "cross_entropy_lambda", "kullback_leibler"),
}
OVER_ALL_ROWS: dict[str, Callable[[Values, Values, Values], float]] = {
    metric.__name__: metric for metric in (average_precision, auc_mu, r2)
}
