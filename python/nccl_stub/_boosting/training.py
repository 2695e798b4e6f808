"""The steps of `train`, each of which every rank takes together."""

import inspect
import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import lightgbm

from .._communicator import Communicator
from . import datasets, finishing, library, objective, options, private
from .datasets import Part
from .evaluation import Evaluation
from .network import attached
from .params import Params, without_forced_bins
from .rounds import Rounds


def train(
    comm: Communicator, *args: Any, keeps_init_score: bool = False, **kwargs: Any
) -> tuple[lightgbm.Booster, bool]:
    """Takes what `lightgbm.train` does. Also says whether the features have names.

    With `keeps_init_score`, the scores of `init_model` are added to the initial scores, which LightGBM would drop.
    """
    arguments = inspect.signature(lightgbm.train).bind(*args, **kwargs).arguments
    train_set = arguments.pop("train_set")
    if not isinstance(train_set, lightgbm.Dataset):
        raise TypeError(f"train_set is of type {type(train_set).__name__}: expected a lightgbm.Dataset")
    # Before 4.6, LightGBM takes these arguments here too.
    train_set.set_feature_name(arguments.pop("feature_name", "auto"))
    if (categorical := arguments.pop("categorical_feature", "auto")) != "auto":
        train_set.set_categorical_feature(categorical)
    given = arguments.pop("params")
    iterations = {"num_iterations": arguments.pop("num_boost_round", 100)}
    quiet = {name: value for name, value in Params(train_set.params).items() if name == "verbosity"}
    params = Params(iterations, quiet, train_set.get_params(), given)
    valid_sets = _listed(arguments.pop("valid_sets", None))
    functions = _listed(arguments.pop("feval", None))
    callbacks = _listed(arguments.pop("callbacks", None))
    is_kept = arguments.pop("keep_training_booster", False)
    earlier = arguments.get("init_model")
    if earlier is not None and not isinstance(earlier, lightgbm.Booster):
        earlier = lightgbm.Booster(model_file=earlier)
    earlier_trees = 0 if earlier is None else earlier.num_trees()

    others = {
        "the version of LightGBM": lightgbm.__version__,
        "the validation sets": [each is train_set and "training" or "own" for each in valid_sets],
        "the number of custom metrics": len(functions),
        "early stopping": [_stopping_rule(each) for each in callbacks if hasattr(each, "stopping_rounds")],
        "init_model": "none" if earlier is None else f"trees {finishing.digest_trees(earlier.model_to_string())}",
    }
    options.agree(comm, params, others)
    options.refuse_unproven(params)
    library.warn_of_ignored_aliases(given, params)
    params = options.as_trained(params)
    params["num_threads"] = _threads(comm, params)

    categories = earlier and earlier.pandas_categorical or []
    part, valids, rows = datasets.prepare(comm, params, train_set, valid_sets, categories)
    options.refuse_long_category_lists(params, datasets.category_bins(part.dataset))
    layout = options.layout_for(params, "weight" in part.shard.fields)
    params = Params(without_forced_bins(params), layout, {"tree_learner": "data", "num_machines": comm.ranks})
    rounds = Rounds(comm, part, params, earlier is not None)
    callbacks = [*rounds.callbacks, *callbacks]
    if valids:
        callbacks.append(Evaluation(comm, params, part, valids, functions))
        arguments["valid_sets"] = [each.dataset for each in valids]
    passed = dict(params)
    # Before 4.6, LightGBM warns if it finds this among the parameters.
    arguments["num_boost_round"] = int(passed.pop("num_iterations"))
    if callable(params.get("objective")):
        passed["objective"] = objective.at_home(params, part, rounds)
    parts = list({id(each): each for each in (part, *valids)}.values())
    with (
        _releasing_rows(parts, earlier is not None),
        _with_settled_categories(parts),
        _adding_scores(parts if keeps_init_score and earlier is not None else ()),
        attached(comm, finishing.USUAL_CAUSES),
    ):
        rounds.follow()
        booster = lightgbm.train(passed, part.dataset, callbacks=callbacks, keep_training_booster=True, **arguments)
    finishing.finish(comm, booster, rows, earlier_trees, is_kept)
    return booster, private.has_feature_names(part.dataset)


def _listed(value: Any) -> list[Any]:
    items = [value] if callable(value) or isinstance(value, lightgbm.Dataset) else value or []
    return [item for item in items if item is not None]


def _stopping_rule(callback: Any) -> Mapping[str, Any]:
    return {name: getattr(callback, name, None) for name in ("stopping_rounds", "first_metric_only", "min_delta")}


def _threads(comm: Communicator, params: Params) -> int:
    """This rank's `num_threads`: the user's choice, or its share of the cores that the host's ranks may use."""
    if (chosen := int(params.number("num_threads", 0))) > 0:
        return chosen
    if os.environ.get("OMP_NUM_THREADS", "").strip():
        # To LightGBM, this means OpenMP's setting.
        return 0
    return comm.core_share


@contextmanager
def _releasing_rows(parts: Sequence[Part], is_continuing: bool) -> Iterator[None]:
    """Lets go of the aligned rows, unless LightGBM needs them to predict with the model that it continues."""
    kept = [part.dataset.data for part in parts]
    for part in parts:
        if is_continuing and part.is_raw:
            part.dataset.data = part.shard.features
        part.shard.features = None
    try:
        yield
    finally:
        for part, data in zip(parts, kept, strict=True):
            part.dataset.data = data


@contextmanager
def _with_settled_categories(parts: Sequence[Part]) -> Iterator[None]:
    """Hides the list of categorical features from LightGBM.

    The bins know which features are categorical. Before 4.6, LightGBM would take a list of them for a change.
    """
    kept = [part.dataset.categorical_feature for part in parts]
    for part in parts:
        part.dataset.categorical_feature = "auto"
    try:
        yield
    finally:
        for part, categorical in zip(parts, kept, strict=True):
            part.dataset.categorical_feature = categorical


@contextmanager
def _adding_scores(parts: Sequence[Part]) -> Iterator[None]:
    """LightGBM gives a Dataset the scores of the model that it continues through `set_init_score`."""
    scored = [part for part in parts if "init_score" in part.shard.fields]
    for part in scored:
        vars(part.dataset)["set_init_score"] = partial(_add_scores, part)
    try:
        yield
    finally:
        for part in scored:
            del vars(part.dataset)["set_init_score"]


def _add_scores(part: Part, scores: Any) -> lightgbm.Dataset:
    """`scores` has the classes end to end."""
    return lightgbm.Dataset.set_init_score(part.dataset, scores + part.shard.fields["init_score"].ravel("F"))
