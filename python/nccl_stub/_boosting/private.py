"""Every name that LightGBM does not promise to keep. A version that lacks one is refused before training."""

import ctypes
import inspect
import re
from collections.abc import Iterator, Mapping
from functools import cache
from typing import Any

import lightgbm
import lightgbm.basic
import lightgbm.sklearn
import numpy as np
from numpy.typing import NDArray

from .._errors import Error

VERSION = tuple(int(number) for number in re.findall(r"\d+", lightgbm.__version__)[:2])
_OLDEST = (4, 2)

_MEMBERS = {
    "basic": ("_LIB", "_ConfigAliases", "_data_from_pandas", "_param_dict_to_str"),
    "basic._ConfigAliases": ("_get_all_param_aliases",),
    "Dataset": ("_update_params",),
    "sklearn": ("_EvalFunctionWrapper",),
    "LGBMModel": ("_process_params",),
}
# What each method sets on its instance.
_ATTRIBUTES = {
    "Dataset.__init__": ("_handle", "_predictor"),
    "Booster.__init__": ("_handle", "_train_data_name"),
    "LGBMModel.__init__": ("_objective", "_n_features_in"),
    "LGBMModel.fit": ("_Booster", "_evals_result", "_best_iteration", "_best_score", "_n_features"),
    "LGBMClassifier.fit": ("_le", "_classes", "_n_classes", "_class_map"),
    "LGBMRanker.fit": ("_eval_at",),
}


def require_supported() -> None:
    if VERSION < _OLDEST:
        oldest = ".".join(map(str, _OLDEST))
        raise Error(f"LightGBM {lightgbm.__version__} is too old: expected {oldest} or later", "unavailable")
    if lacking := list(_lacking()):
        raise Error(f"LightGBM {lightgbm.__version__} is not supported: it lacks {', '.join(lacking)}", "unavailable")


def _lacking() -> Iterator[str]:
    for owner, names in _MEMBERS.items():
        yield from (f"{owner}.{name}" for name in names if not hasattr(_find(owner), name))
    for method, names in _ATTRIBUTES.items():
        owner, _, method_name = method.partition(".")
        mentioned = _names_in(getattr(_find(owner), "__dict__", {}).get(method_name))
        yield from (f"{owner}.{name}" for name in names if name not in mentioned)


def _find(path: str) -> Any:
    found: Any = lightgbm
    for name in path.split("."):
        found = getattr(found, name, None)
    return found


def _names_in(function: Any) -> tuple[str, ...]:
    """The names in a function's code. Tools such as MLflow wrap LightGBM's methods."""
    function = inspect.unwrap(function)
    return function.__code__.co_names if inspect.isfunction(function) else ()


def library() -> ctypes.CDLL:
    found: ctypes.CDLL = vars(lightgbm.basic)["_LIB"]
    return found


@cache
def aliases() -> dict[str, list[str]]:
    """For each parameter, all its names, with those that LightGBM prefers first."""
    return lightgbm.basic._ConfigAliases._get_all_param_aliases()


def params_as_text(params: Mapping[str, Any]) -> str:
    return lightgbm.basic._param_dict_to_str(dict(params))


def frame_as_numbers(frame: Any, categories: list[list[Any]]) -> NDArray[Any]:
    """What a model with these `pandas_categorical` makes of a pandas frame when it predicts."""
    return np.asarray(lightgbm.basic._data_from_pandas(frame, "auto", "auto", categories)[0])


def handle_of(owner: lightgbm.Dataset | lightgbm.Booster) -> Any:
    """LightGBM's handle for a Dataset, or None if the Dataset is not constructed."""
    return owner._handle


def set_handle(dataset: lightgbm.Dataset, handle: ctypes.c_void_p | None) -> None:
    """Gives a Dataset `handle` to own and free. It forgets its earlier handle, and any model that it continued."""
    dataset._handle = handle
    dataset._predictor = None


def has_continued_a_model(dataset: lightgbm.Dataset) -> bool:
    return dataset._predictor is not None


def update_params(dataset: lightgbm.Dataset, params: dict[str, Any]) -> lightgbm.Dataset:
    return dataset._update_params(params)


def has_feature_names(dataset: lightgbm.Dataset) -> bool:
    """Whether the features have names. Only the estimators of 4.7 and later ask."""
    return getattr(dataset, "_has_non_default_feature_names", True)


def training_set_name(booster: lightgbm.Booster) -> str:
    return booster._train_data_name


def evaluation_result(*fields: Any) -> Any:
    """What callbacks take for a set's name, a metric's name and value, and whether higher is better."""
    return lightgbm.basic.EvalResult(*fields) if hasattr(lightgbm.basic, "EvalResult") else fields


def metric_for_train(metric: Any) -> Any:
    """An estimator's custom metric, in the form that `lightgbm.train` takes."""
    return lightgbm.sklearn._EvalFunctionWrapper(metric)


def params_for_train(estimator: Any, eval_at: Any) -> dict[str, Any]:
    """An estimator's parameters, in the form that `lightgbm.train` takes.

    `eval_at` is None unless the estimator is a ranker. A classifier must have its classes.
    """
    if eval_at is not None:
        estimator._eval_at = eval_at
    return dict(estimator._process_params("fit"))


def set_classes(classifier: Any, encoder: Any) -> None:
    """Gives a classifier the classes of `encoder`, which is a fitted `LabelEncoder`."""
    classifier._le = encoder
    classifier._classes = encoder.classes_
    classifier._n_classes = len(encoder.classes_)
    classifier._class_map = {label: code for code, label in enumerate(encoder.classes_)}
    # An earlier fit may have chosen an objective for another number of classes.
    if classifier.objective is None:
        classifier._objective = None


def set_fitted(estimator: Any, booster: lightgbm.Booster, history: dict[str, Any], has_names: bool) -> None:
    estimator._Booster = booster
    estimator._evals_result = history
    estimator._best_iteration = booster.best_iteration
    estimator._best_score = booster.best_score
    estimator._n_features = booster.num_feature()
    estimator._n_features_in = booster.num_feature()
    estimator._fitted_with_feature_names = has_names
    estimator.fitted_ = True
