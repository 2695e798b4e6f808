"""Trains unmodified LightGBM over a communicator, to the model that one machine would give from all the ranks' rows."""

import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any, TypeVar

import lightgbm

from ._boosting import private, training
from ._boosting.network import attached
from ._boosting.options import check_learner, refuse_other_networks
from ._boosting.params import Params
from ._boosting.peers import aborting
from ._communicator import Communicator

__all__ = ["fit", "network", "train"]

Estimator = TypeVar("Estimator", bound=lightgbm.LGBMModel)

_USUAL_CAUSES = "The ranks' classes or parameters may differ, or their columns, bins or validation rows"
_ADVICE = "nccl_stub.lightgbm.train and fit make the ranks' classes and bins agree, and name parameters that differ."


def train(
    comm: Communicator, params: Mapping[str, Any], train_set: lightgbm.Dataset, *args: Any, **kwargs: Any
) -> lightgbm.Booster:
    """`lightgbm.train`, where each rank has its own rows in `train_set` and in each validation set.

    Every rank gets the same model, as good as one machine's on the whole table, however the rows are divided.
    Metrics and early stopping go by all ranks' rows. What stands in the way, such as a parameter or a column that
    differs, is an error on every rank before training starts.

    Leave the Datasets unconstructed. A parameter that is not known to keep this promise is refused by name.
    """
    with aborting(comm):
        private.require_supported()
        if comm.ranks > 1:
            return training.train(comm, params, train_set, *args, **kwargs)[0]
        refuse_other_networks(Params(params))
        return lightgbm.train(dict(params), train_set, *args, **kwargs)


def fit(comm: Communicator, estimator: Estimator, X: Any, y: Any, **fit_arguments: Any) -> Estimator:
    """`estimator.fit(X, y, **fit_arguments)` with what `train` promises, for each rank's own rows.

    The estimator is an `LGBMClassifier`, `LGBMRegressor` or `LGBMRanker`. It is fitted in place, and returned.
    Classes and class weights are those of all ranks' labels. A query's rows must all be on one rank.
    """
    with aborting(comm):
        private.require_supported()
        if not isinstance(estimator, lightgbm.LGBMModel):
            raise TypeError(f"{type(estimator).__name__} is no LGBMClassifier, LGBMRegressor or LGBMRanker")
        if comm.ranks > 1:
            # Only this needs scikit-learn.
            from ._boosting import estimators

            estimators.fit(comm, estimator, X, y, fit_arguments)
        else:
            refuse_other_networks(Params(estimator.get_params()))
            estimator.fit(X, y, **fit_arguments)
    return estimator


@contextmanager
def network(comm: Communicator, tree_learner: str = "data") -> Iterator[dict[str, Any]]:
    """Makes `comm` the network of whatever LightGBM does on this thread, and gives the parameters that use it.

    Construct the Dataset and train inside the block. A lost peer ends it with an `nccl_stub.Error`.
    Any other exception aborts the communicator, so that the peers do not wait.

    This is the raw hook. It sees only bytes, so it cannot check that the ranks have the same parameters, columns,
    categories or classes, or that they end with the same model. As on LightGBM's own network, each feature's bins
    come from one rank's rows, and metrics are each rank's own. `train` and `fit` mend all that.
    """
    private.require_supported()
    learner = check_learner(tree_learner)
    with attached(comm, _USUAL_CAUSES, _ADVICE) as traffic:
        yield {"tree_learner": learner, "num_machines": comm.ranks}
    # Bins and label counts cross the network even when each rank grows its own trees.
    if comm.ranks > 1 and not traffic.has_histograms:
        warnings.warn(
            "no tree was grown over the communicator, so any model from this block has seen one rank's rows: "
            "give LightGBM the parameters that network() yields, as in LGBMClassifier(**distributed)",
            RuntimeWarning,
            stacklevel=3,
        )
