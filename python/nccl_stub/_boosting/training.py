"""The steps of `train`, each of which every rank takes together."""

import inspect
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import lightgbm

from .. import _native
from .._communicator import Communicator
from .._errors import Error
from . import datasets, fields
from . import params as parameters
from .datasets import Part
from .evaluation import Evaluation
from .network import attached
from .params import Params
from .peers import digest, gather

_USUAL_CAUSES = "Callbacks must stop every rank in the same round, and give all the same parameters."


def train(comm: Communicator, *args: Any, **kwargs: Any) -> tuple[lightgbm.Booster, bool]:
    """Takes what `lightgbm.train` does. Also says whether the features have names."""
    arguments = inspect.signature(lightgbm.train).bind(*args, **kwargs).arguments
    train_set = arguments.pop("train_set")
    if not isinstance(train_set, lightgbm.Dataset):
        raise TypeError(f"train_set is of type {type(train_set).__name__}: expected a lightgbm.Dataset")
    # Before 4.6, LightGBM takes these here too.
    train_set.set_feature_name(arguments.pop("feature_name", "auto"))
    if (categorical := arguments.pop("categorical_feature", "auto")) != "auto":
        train_set.set_categorical_feature(categorical)
    rounds = {"num_iterations": arguments.pop("num_boost_round", 100)}
    quiet = {name: value for name, value in Params(train_set.params).items() if name == "verbosity"}
    params = Params(rounds, quiet, train_set.get_params(), arguments.pop("params"))
    valid_sets, functions, callbacks = (
        _listed(arguments.pop(name, None)) for name in ("valid_sets", "feval", "callbacks")
    )
    earlier, keeps_training = arguments.get("init_model"), arguments.pop("keep_training_booster", False)
    if earlier is not None and not isinstance(earlier, lightgbm.Booster):
        earlier = lightgbm.Booster(model_file=earlier)

    others = {
        "the validation sets": [each is train_set and "training" or "own" for each in valid_sets],
        "the number of custom metrics": len(functions),
        "early stopping": [_stopping_rule(each) for each in callbacks if hasattr(each, "stopping_rounds")],
        "init_model": "none" if earlier is None else f"trees {_digest_trees(earlier.model_to_string())}",
    }
    parameters.agree(comm, params, others)
    parameters.refuse_undistributed(params, comm.ranks)
    params.update(num_threads=parameters.share_threads(comm, params), tree_learner=params.learner)
    # LightGBM lifts this limit itself for the data learner. With it, the voting learner grows worse trees.
    params.pop("histogram_pool_size", None)

    categories = earlier and earlier.pandas_categorical or []
    part, valids = datasets.prepare(comm, params, train_set, valid_sets, categories)
    score = fields.starting_score(comm, part.shard, params) if earlier is None or not earlier.num_trees() else None
    if valids:
        callbacks = [Evaluation(comm, params, part, valids, functions), *callbacks]
        arguments["valid_sets"] = [each.dataset for each in valids]
    distributed = parameters.without_forced_bins(params) | {"num_machines": comm.ranks}
    with _lending_rows([part, *valids], earlier is not None), attached(comm, _USUAL_CAUSES):
        if score is not None:
            _native.set_lightgbm_starting_score(score)
        booster = lightgbm.train(
            distributed, part.dataset, callbacks=callbacks, keep_training_booster=True, **arguments
        )
    model = _agree_on_model(comm, booster.model_to_string())
    # This is LightGBM's own last step. Taking it here spares writing the model out twice.
    if not keeps_training:
        booster.model_from_string(model).free_dataset()
    return booster, getattr(part.dataset, "_has_non_default_feature_names", True)


def _listed(value: Any) -> list[Any]:
    items = [value] if callable(value) or isinstance(value, lightgbm.Dataset) else value or []
    return [item for item in items if item is not None]


def _stopping_rule(callback: Any) -> Mapping[str, Any]:
    return {name: getattr(callback, name, None) for name in ("stopping_rounds", "first_metric_only", "min_delta")}


@contextmanager
def _lending_rows(parts: Sequence[Part], is_continuing: bool) -> Iterator[None]:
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


def _digest_trees(model: str) -> str:
    trees = model.partition("\nTree=")[2].partition("\nend of trees")[0]
    # No prediction uses these. A rank notes its own rows at the root in voting mode, and in a tree of one leaf.
    return digest(
        "\n".join(line for line in trees.splitlines() if not line.startswith(("internal_value=", "leaf_count=")))
    )


def _agree_on_model(comm: Communicator, model: str) -> str:
    trees, models = zip(*comm.all_gather_object((_digest_trees(model), digest(model))), strict=True)
    for rank, each in enumerate(trees):
        if each != trees[0]:
            error = Error(
                f"ranks disagree: rank {rank} grew other trees than rank 0. {_USUAL_CAUSES}", "mismatch", rank
            )
            comm.abort(str(error))
            raise error
    # What stands around the trees, such as the number of threads, is made the same too.
    return gather(comm, model if comm.rank == 0 else "")[0] if len(set(models)) > 1 else model
