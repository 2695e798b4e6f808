"""LightGBM's parameters: their aliases, which must be the same on every rank, and which cannot be distributed."""

import os
import socket
from collections import Counter
from collections.abc import Iterable, Mapping
from functools import cache
from pathlib import Path
from typing import Any

import lightgbm
import numpy as np

from .._communicator import Communicator
from .._errors import InvalidArgumentError
from .peers import require_same

# How a rank reads its file, computes or logs, and the seeds of choices that it makes alone.
_OWN = {
    *("data", "header", "label_column", "weight_column", "group_column", "precise_float_parser", "two_round"),
    *("num_threads", "force_col_wise", "force_row_wise", "deterministic", "device_type", "gpu_device_id"),
    *("gpu_platform_id", "local_listen_port", "num_machines", "time_out", "output_model", "verbosity"),
    *("bagging_seed", "data_random_seed", "extra_seed", "objective_seed"),
    # Its positions count in the rank's own order, so it is compared once the columns are aligned.
    "categorical_feature",
}
_OBJECTIVE_ALIASES = {
    "regression": "regression_l2 l2 mean_squared_error mse l2_root root_mean_squared_error rmse",
    "regression_l1": "l1 mean_absolute_error mae",
    "mape": "mean_absolute_percentage_error",
    "multiclass": "softmax",
    "multiclassova": "multiclass_ova ova ovr",
    "cross_entropy": "xentropy",
    "cross_entropy_lambda": "xentlambda",
    "custom": "none null na",
}


@cache
def _main_names() -> dict[str, str]:
    """Each alias's main name. Among the aliases of one name, those that LightGBM prefers come first."""
    aliases = lightgbm.basic._ConfigAliases._get_all_param_aliases()
    return {alias: main for main, names in aliases.items() for alias in names}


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

    @property
    def objective(self) -> str:
        name = "custom" if callable(self.get("objective")) else self.text("objective", "regression")
        return next((main for main, aliases in _OBJECTIVE_ALIASES.items() if name in aliases.split()), name)

    @property
    def learner(self) -> str:
        return self.text("tree_learner", "data").removesuffix("_parallel")

    @property
    def sampled_fraction(self) -> float:
        """The least share of some kind of row that bagging or GOSS keeps."""
        if "goss" in (self.text("boosting"), self.text("data_sample_strategy")):
            return self.number("other_rate", 0.1)
        if self.number("bagging_freq", 0) <= 0:
            return 1.0
        return min(self.number(f"{kind}bagging_fraction", 1) for kind in ("", "pos_", "neg_"))


def without_forced_bins(params: Mapping[str, Any]) -> dict[str, Any]:
    """For a constructed Dataset, which takes even the same file of forced bins for a change."""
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


def check_learner(tree_learner: object) -> str:
    learner = Params({"tree_learner": str(tree_learner)}).learner
    if learner == "feature":
        raise InvalidArgumentError(
            'LightGBM allows tree_learner="feature" only in its command-line program, on any network: '
            'use "data", or "voting" for a wide table'
        )
    if learner not in ("data", "voting"):
        raise InvalidArgumentError(f'tree_learner={tree_learner!r} is not distributed: expected "data" or "voting"')
    return learner


def agree(comm: Communicator, params: Params, arguments: Mapping[str, object]) -> None:
    """Raises on every rank unless the parameters, and what is said of the other `arguments`, are the same."""
    own = {name: params.text(name) for name in params if name not in _OWN}
    own |= {"objective": params.objective, "tree_learner": params.learner}
    if "forcedbins_filename" in own:
        own["forcedbins_filename"] = "given"
    if params.text("device_type") == "cuda":
        own["device_type"] = "cuda"
    samples_features = min(params.number("feature_fraction", 1), params.number("feature_fraction_bynode", 1)) < 1
    if not samples_features and params.text("boosting") != "dart":
        own = {name: value for name, value in own.items() if not name.endswith("seed")}
    described = {f"the parameter {name!r}": value for name, value in own.items()} | dict(arguments)
    everyone = comm.all_gather_object(described)
    for what in dict.fromkeys(what for each in everyone for what in each):
        require_same(what, {rank: each.get(what, "unset") for rank, each in enumerate(everyone)})


def refuse_undistributed(params: Params, ranks: int) -> None:
    check_learner(params.learner)
    if "machines" in params:
        raise InvalidArgumentError(
            "the parameter 'machines' (or 'workers', 'nodes') would open LightGBM's own sockets: leave it out"
        )
    for what, reason in _undistributed(params) if ranks > 1 else ():
        raise InvalidArgumentError(f"LightGBM cannot distribute {what}: {reason}")


def _undistributed(params: Params) -> Iterable[tuple[str, str]]:
    def has_nonzero(name: str) -> bool:
        return bool(set(params.text(name).split(",")) - {"", "0"})

    if params.flag("linear_tree"):
        yield "linear_tree", "each rank would train alone"
    if params.flag("use_quantized_grad") and params.learner == "voting":
        yield 'use_quantized_grad with tree_learner="voting"', 'it would crash, so use "data"'
    if params.text("interaction_constraints"):
        yield "interaction_constraints", "it would read out of bounds at the root of each tree"
    if params.text("device_type") == "cuda":
        yield 'device_type="cuda"', "that learner runs on one machine"
    if params.text("forcedsplits_filename"):
        yield "forcedsplits_filename", "only its serial learner forces splits"
    if has_nonzero("monotone_constraints") and params.text("monotone_constraints_method", "basic") != "basic":
        yield "this monotone_constraints_method", 'it would fall back on "basic", so ask for that'
    for name in filter(has_nonzero, ("cegb_penalty_feature_lazy", "cegb_penalty_feature_coupled")):
        yield name, "each rank would work out other penalties"


def share_threads(comm: Communicator, params: Params) -> int:
    """This rank's `num_threads`: the user's choice, or its share of the cores that the host's ranks may use."""
    boot_id = Path("/proc/sys/kernel/random/boot_id")
    # Containers have their own names, but their host's cores and boot id.
    host = boot_id.read_text() if boot_id.exists() else socket.gethostname()
    cores = os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else set(range(os.cpu_count() or 1))
    everyone = comm.all_gather_object((host, cores))
    if (chosen := int(params.number("num_threads", 0))) > 0:
        return chosen
    if os.environ.get("OMP_NUM_THREADS", "").strip():
        # To LightGBM, this means OpenMP's setting.
        return 0
    users = Counter(core for other_host, other_cores in everyone if other_host == host for core in other_cores)
    return max(1, int(sum(1 / users[core] for core in cores) + 1e-9))
