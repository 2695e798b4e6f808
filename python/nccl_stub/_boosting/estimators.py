"""Fits LightGBM's scikit-learn estimators.

Their own `fit` learns classes and class weights from one rank's labels, and refuses an empty shard. So this does
its work with `training.train`, and leaves the attributes that it would.
"""

import copy
import inspect
from collections import Counter
from collections.abc import Mapping
from typing import Any

import lightgbm
import lightgbm.sklearn
import numpy as np
from numpy.typing import NDArray
from sklearn.preprocessing import LabelEncoder
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import column_or_1d

from .._communicator import Communicator
from .._errors import InvalidArgumentError
from . import private, training
from .params import Params
from .peers import gather, listing, require_all_same, require_same

_METRIC_NAMES = {"logloss": "logloss", "error": "error"} | {
    f"{kind}_{name}": name for kind in ("binary", "multi") for name in ("logloss", "error")
}


def fit(
    comm: Communicator,
    estimator: Any,
    X: Any,
    y: Any,
    fit_arguments: Mapping[str, Any],
    *,
    keeps_init_score: bool = False,
) -> None:
    """Fits `estimator` on all ranks' rows. For `keeps_init_score`, see `training.train`."""
    base = next(each for each in type(estimator).__mro__ if each.__module__ == lightgbm.sklearn.__name__)
    bound = inspect.signature(vars(base)["fit"]).bind(estimator, X, y, **fit_arguments)
    bound.apply_defaults()
    given = bound.arguments
    pairs = _validation_pairs(given)
    own = {"the estimator": base.__name__, "the number of validation sets": len(pairs)}
    own["class_weight"] = _describe(estimator.class_weight)
    own["eval_class_weight"] = [_describe(_item(given.get("eval_class_weight"), index)) for index in range(len(pairs))]
    require_all_same(comm, own)

    encoder = None
    if isinstance(estimator, lightgbm.LGBMClassifier):
        encoder = _learn_classes(comm, _labels(y))
        private.set_classes(estimator, encoder)

    def dataset(X: Any, y: Any, class_weight: Any, weight: Any, **others: Any) -> lightgbm.Dataset:
        labels = _labels(y)
        if isinstance(estimator, lightgbm.LGBMRanker) and len(labels) and others["group"] is None:
            raise ValueError("an LGBMRanker needs group, and eval_group for each validation set")
        if class_weight is not None:
            weight = _class_weights(comm, class_weight, labels) * (1 if weight is None else np.asarray(weight))
        encoded = labels if encoder is None else encoder.transform(labels)
        return lightgbm.Dataset(X, encoded, weight=weight, **others)

    options = {name: given.get(name) for name in ("group", "init_score", "feature_name", "categorical_feature")}
    train_set = dataset(X, y, estimator.class_weight, given["sample_weight"], **options)
    # An empty shard's None is both its training rows and its validation rows, so the other ranks decide.
    are_training = np.all(gather(comm, [pair[0] is X and pair[1] is y for pair in pairs]), axis=0)
    valid_sets = []
    for index, pair in enumerate(pairs):
        class_weight, weight, group, scores = (
            _item(given.get(f"eval_{name}"), index) for name in ("class_weight", "sample_weight", "group", "init_score")
        )
        valid_sets.append(
            train_set if are_training[index] else dataset(*pair, class_weight, weight, group=group, init_score=scores)
        )

    params, functions = _params(estimator, given, 0 if encoder is None else len(encoder.classes_))
    history: dict[str, Any] = {}
    booster, has_names = training.train(
        comm,
        params,
        train_set,
        num_boost_round=estimator.n_estimators,
        valid_sets=valid_sets,
        valid_names=given["eval_names"],
        feval=functions,
        keeps_init_score=keeps_init_score,
        init_model=getattr(given["init_model"], "booster_", given["init_model"]),
        callbacks=[*(given["callbacks"] or ()), lightgbm.record_evaluation(history)],
    )
    private.set_fitted(estimator, booster, history, has_names)


def _validation_pairs(given: Mapping[str, Any]) -> list[tuple[Any, Any]]:
    pairs = given["eval_set"]
    features = given.get("eval_X")
    labels = given.get("eval_y")
    if features is None and labels is None:
        return [pairs] if isinstance(pairs, tuple) else list(pairs or ())
    if pairs is not None or features is None or labels is None:
        raise ValueError("give either eval_set, or both eval_X and eval_y")
    return list(zip(features, labels, strict=True)) if isinstance(features, tuple) else [(features, labels)]


def _item(collection: Any, index: int) -> Any:
    """What an `eval_` argument, a list or a dict, has for one validation set."""
    return (collection if isinstance(collection, dict) else dict(enumerate(collection or ()))).get(index)


def _describe(class_weight: Any) -> str:
    if not isinstance(class_weight, dict):
        return str(class_weight)
    return "{" + ", ".join(sorted(f"{label}: {float(weight)}" for label, weight in class_weight.items())) + "}"


def _labels(y: Any) -> NDArray[Any]:
    labels = np.asarray([] if y is None else y)
    labels = column_or_1d(labels) if labels.size else labels.ravel()
    # Readers give a column of objects where a shard could have had missing values.
    if labels.dtype == object and not any(isinstance(label, str) for label in labels):
        labels = np.array(labels.tolist())
    if labels.dtype == object and not all(isinstance(label, str) for label in labels):
        raise ValueError("y has missing labels, or mixes text with numbers")
    if labels.dtype.kind == "f" and not np.isfinite(labels).all():
        raise ValueError("y has missing or infinite labels")
    return np.asarray(labels)


def _learn_classes(comm: Communicator, labels: NDArray[Any]) -> Any:
    if len(labels):
        check_classification_targets(labels)
    held = {rank: classes for rank, classes in enumerate(gather(comm, np.unique(labels))) if len(classes)}
    if not held:
        raise InvalidArgumentError("the training set has 0 rows over all ranks")
    kinds = {rank: "numbers" if classes.dtype.kind in "biuf" else "text" for rank, classes in held.items()}
    require_same("the type of the classes", kinds)
    return LabelEncoder().fit(np.concatenate(list(held.values())))


def _class_weights(comm: Communicator, class_weight: Any, labels: NDArray[Any]) -> NDArray[np.float64]:
    classes, codes, counts = np.unique(labels, return_inverse=True, return_counts=True)
    totals = Counter[Any]()
    for their_classes, their_counts in gather(comm, (classes, counts)):
        totals.update(dict(zip(their_classes.tolist(), their_counts.tolist(), strict=True)))
    if class_weight == "balanced":
        class_weight = {label: totals.total() / (len(totals) * count) for label, count in totals.items()}
    elif not isinstance(class_weight, dict):
        raise InvalidArgumentError(f'class_weight={class_weight!r} is not valid: expected "balanced" or a dict')
    # As in scikit-learn, a key that is no class is taken for a slip if some class has no key.
    if set(class_weight) - set(totals) and (lacking := [label for label in totals if label not in class_weight]):
        raise InvalidArgumentError(f"class_weight names classes that no rank has, and lacks {listing(lacking)}")
    return np.array([class_weight.get(label, 1.0) for label in classes.tolist()], np.float64)[codes]


def _params(estimator: Any, given: Mapping[str, Any], classes: int) -> tuple[dict[str, Any], list[Any]]:
    """The parameters and custom metrics that the estimator would give to `lightgbm.train`."""
    params = private.params_for_train(estimator, given.get("eval_at"))
    # For a default, the estimator has put in all the host's cores.
    params["num_threads"] = Params(estimator.get_params()).get("num_threads", 0)
    eval_metric = given["eval_metric"]
    metrics = copy.deepcopy(eval_metric if isinstance(eval_metric, list) else [eval_metric])
    names = [metric for metric in metrics if isinstance(metric, str)]
    if isinstance(estimator, lightgbm.LGBMClassifier):
        kind = "multi" if classes > 2 or Params(params).objective.startswith("multiclass") else "binary"
        names = [f"{kind}_{_METRIC_NAMES[name]}" if name in _METRIC_NAMES else name for name in names]
    usual = params.get("metric") or []
    usual = [usual] if isinstance(usual, str) else list(usual)
    params["metric"] = [name for name in names if name not in usual] + usual
    return params, [private.metric_for_train(metric) for metric in metrics if callable(metric)]
