"""Predicts for one partition, with an outcome whose columns and type are known before any row is read."""

import copy
import warnings
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import lightgbm
import numpy as np
import scipy.sparse

from .._boosting.params import Params
from .._boosting.peers import listing
from .._errors import InvalidArgumentError
from . import frames
from .tables import as_names, require_columns


class Predictor:
    """Calls `model.method(rows, **arguments)`."""

    def __init__(self, model: Any, method: str, arguments: Mapping[str, Any]) -> None:
        if not isinstance(model, lightgbm.LGBMModel | lightgbm.Booster):
            raise TypeError(f"the model is of type {type(model).__name__}: expected a LightGBM estimator or Booster")
        if method not in ("predict", "predict_proba") or not hasattr(model, method):
            known = [name for name in ("predict", "predict_proba") if hasattr(model, name)]
            raise InvalidArgumentError(f"method={method!r} is not valid for this model: expected {listing(known)}")
        is_estimator = isinstance(model, lightgbm.LGBMModel)
        # Prediction is lazy, and the estimator may be fitted again meanwhile.
        self.model = copy.copy(model) if is_estimator else model
        self.booster = self.model.booster_ if isinstance(self.model, lightgbm.LGBMModel) else model
        self.method = method
        self.arguments = dict(arguments)
        # The engine runs a task on each core.
        if "num_threads" not in Params(arguments):
            self.arguments["num_threads"] = 1
        self.feature_names: list[str] = self.booster.feature_name()
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "X does not have valid feature names")
            self.sample = self._call(np.zeros((1, len(self.feature_names))))
            """The outcome for one row."""

    @property
    def kind(self) -> str:
        if self.arguments.get("pred_contrib"):
            return "shap"
        if self.arguments.get("pred_leaf"):
            return "leaf"
        return "probability" if self.method == "predict_proba" and not self.arguments.get("raw_score") else "prediction"

    @property
    def labels(self) -> list[Any] | None:
        """What each column of the outcome stands for, or None if the outcome is one value for each row."""
        if self.sample.ndim == 1:
            return None
        width = self.sample.shape[1]
        if self.kind == "leaf":
            return list(range(width))
        if self.kind != "shap":
            return self._classes(width)
        terms = [*self.feature_names, "base_value"]
        if width == len(terms):
            return terms
        return [f"{label}_{term}" for label in self._classes(width // len(terms)) for term in terms]

    def _classes(self, count: int) -> list[Any]:
        classes = getattr(self.model, "classes_", ())
        return np.asarray(classes).tolist() if len(classes) == count else list(range(count))

    def new_columns(self, output: str | None, available: Sequence[str]) -> list[str]:
        """The names that the outcome gets in a table that has the columns `available`."""
        output = self.kind if output is None else output
        names = [output] if self.labels is None else [f"{output}_{label}" for label in self.labels]
        for name in names:
            if name in available:
                raise InvalidArgumentError(f"the table already has a column {name!r}: give another output")
        return names

    def choose_features(self, available: Sequence[Any], features: Iterable[str] | None = None) -> list[Any]:
        """The columns that the model reads, in its order: `features`, or those that have its features' names."""
        was_trained_on_an_array = all(name == f"Column_{index}" for index, name in enumerate(self.feature_names))
        if features is not None:
            chosen = as_names("features", features)
            require_columns(chosen, available, "the table")
            if set(map(_as_feature_name, chosen)) == set(self.feature_names):
                return self.choose_features(chosen)
        elif was_trained_on_an_array and self.feature_names[0] not in available:
            chosen = list(available)
        else:
            columns = {_as_feature_name(column): column for column in available}
            require_columns(self.feature_names, list(columns), "the table")
            return [columns[name] for name in self.feature_names]
        if len(chosen) != len(self.feature_names):
            raise InvalidArgumentError(f"there are {len(chosen)} features, and the model has {len(self.feature_names)}")
        return chosen

    def __call__(self, rows: Any) -> Any:
        """The outcome for a frame of the chosen features, an array or a sparse matrix."""
        if not rows.shape[0]:
            empty = self.sample[:0]
            return scipy.sparse.csr_matrix(empty) if scipy.sparse.issparse(rows) and self.kind == "shap" else empty
        if frames.is_frame(rows):
            rows = frames.numpy_backed(rows)
            rows = frames.readable(rows, self._categorical_columns(rows))
        outcome = self._call(rows)
        # For sparse rows, LightGBM gives each class's SHAP values apart.
        return scipy.sparse.hstack(outcome, format="csr") if isinstance(outcome, list) else outcome

    def _call(self, rows: Any) -> Any:
        return getattr(self.model, self.method)(rows, **self.arguments)

    def _categorical_columns(self, frame: Any) -> list[Any]:
        """The columns of the frame that the model takes as categorical.

        LightGBM keeps each categorical column's categories but not its name, so the frame must have just as many.
        """
        expected = len(self.booster.pandas_categorical or ())
        blank = [name for name, column in frame.items() if column.isna().all()]
        typed = frames.categorical_columns(frame)
        if len(typed) == expected:
            return typed
        certain = [name for name in typed if name not in blank]
        if len(certain) == expected:
            return certain
        # A column with no value in this partition may have any type, so the model's bins tell what it was.
        bins = self.booster.dump_model(num_iteration=1)["feature_infos"]
        bins_of = {column: bins.get(name) for column, name in zip(frame.columns, self.feature_names, strict=True)}
        likely = [name for name in blank if bins_of[name] and bins_of[name]["values"]]
        unbinned = [name for name in blank if not bins_of[name]]
        for candidates in (likely, likely + unbinned, blank):
            if len(certain) + len(candidates) == expected:
                return certain + candidates
        raise ValueError(
            f"the model has {expected} categorical columns, and these rows have text or categories in {typed}"
        )


def _as_feature_name(column: Any) -> str:
    return str(column).replace(" ", "_")
