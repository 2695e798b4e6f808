"""LightGBM's parameters, under their main names and read as it reads them."""

from collections.abc import Mapping
from functools import cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from . import private

_OBJECTIVE_ALIASES = {
    "regression": "regression_l2 l2 mean_squared_error mse l2_root root_mean_squared_error rmse",
    "regression_l1": "l1 mean_absolute_error mae",
    "mape": "mean_absolute_percentage_error",
    "multiclass": "softmax",
    "multiclassova": "multiclass_ova ova ovr",
    "cross_entropy": "xentropy",
    "cross_entropy_lambda": "xentlambda",
    "rank_xendcg": "xendcg xe_ndcg xe_ndcg_mart xendcg_mart",
    "custom": "none null na",
}
_BOOSTING_ALIASES = {"gbrt": "gbdt", "goss": "gbdt", "random_forest": "rf"}
# The other objectives ignore `reg_sqrt`.
_ROOT_OBJECTIVES = ("regression", "fair", "regression_l1", "quantile", "mape")


@cache
def _main_names() -> dict[str, str]:
    """Each alias's main name. Among the aliases of one name, those that LightGBM prefers come first."""
    return {alias: main for main, names in private.aliases().items() for alias in names}


class Params(dict[str, Any]):
    """Parameters under their main names. Each layer overrides those before it."""

    def __init__(self, *layers: Mapping[str, Any] | None) -> None:
        for layer in filter(None, layers):
            given = {name: value for name, value in layer.items() if value is not None}
            # Each process has its own order for a set, such as one of metrics.
            given |= {name: sorted(value, key=str) for name, value in given.items() if isinstance(value, set)}
            known = {main: given.pop(alias) for alias, main in reversed(_main_names().items()) if alias in given}
            self.update(given | known)

    def plain(self) -> dict[str, Any]:
        """The parameters as LightGBM's library takes them, which is without a function for an objective."""
        return self | {"objective": "none"} if callable(self.get("objective")) else dict(self)

    def text(self, name: str, default: str = "") -> str:
        return _as_text(self.get(name, default))

    def number(self, name: str, default: float) -> float:
        return float(self.get(name, default))

    def flag(self, name: str, default: bool = False) -> bool:
        return self.text(name, str(default)) in ("true", "+")

    def is_on(self, name: str) -> bool:
        """Whether a flag, a text or a list of numbers has a value that does anything."""
        return bool(set(self.text(name).split(",")) - {"", "0", "false", "-"})

    @property
    def objective(self) -> str:
        name = "custom" if callable(self.get("objective")) else self.text("objective", "regression")
        return next((main for main, aliases in _OBJECTIVE_ALIASES.items() if name in aliases.split()), name)

    @property
    def learner(self) -> str:
        return self.text("tree_learner", "data").removesuffix("_parallel")

    @property
    def boosting(self) -> str:
        name = self.text("boosting", "gbdt")
        return _BOOSTING_ALIASES.get(name, name)

    @property
    def uses_goss(self) -> bool:
        return "goss" in (self.text("boosting"), self.text("data_sample_strategy"))

    @property
    def sampled_fraction(self) -> float:
        """The least share of some kind of row that bagging or GOSS keeps."""
        if self.uses_goss:
            return self.number("other_rate", 0.1)
        if self.number("bagging_freq", 0) <= 0:
            return 1.0
        return min(self.number(f"{kind}bagging_fraction", 1) for kind in ("", "pos_", "neg_"))

    def as_raw(self, values: NDArray[Any]) -> NDArray[Any]:
        """A regression's labels or predictions on the scale that it is trained on, which `reg_sqrt` changes."""
        if self.flag("reg_sqrt") and self.objective in _ROOT_OBJECTIVES:
            return np.asarray(np.sign(values) * np.sqrt(np.abs(values)))
        return values


def without_forced_bins(params: Mapping[str, Any]) -> dict[str, Any]:
    """The parameters for a constructed Dataset, which takes even the same file of forced bins for a change."""
    return {name: value for name, value in params.items() if name != "forcedbins_filename"}


def _as_text(value: Any) -> str:
    """The same text for values that LightGBM reads alike."""
    if isinstance(value, list | tuple | np.ndarray):
        return ",".join(f"[{_as_text(item)}]" if np.ndim(item) else _as_text(item) for item in value)
    text = str(value).strip().lower()
    try:
        return repr(float(text)).removesuffix(".0")
    except ValueError:
        return text
