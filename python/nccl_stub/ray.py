"""Fits and applies LightGBM on a Ray dataset, or runs any function as one rank in each of several actors."""

from collections.abc import Callable, Iterable, Sequence
from typing import TYPE_CHECKING, Any, TypeVar, Unpack

import pyarrow
import ray
import ray.data
from ray.util.queue import Queue
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from ._engines import ray_ranks
from ._engines.ray_ranks import Blocks, Slots
from ._errors import Error, InvalidArgumentError
from ._job import MAX_RESTARTS, check_count, check_settings, check_wait
from ._partitions import Spread
from ._types import Config

# Only `fit` and `predict` need LightGBM, so they import what uses it.
if TYPE_CHECKING:
    from ._engines.prediction import Predictor
    from ._engines.tables import Columns
    from ._engines.training import Outcome, Training

__all__ = ["fit", "map_shards", "predict"]

T = TypeVar("T")

# Long enough for an autoscaler to start a cloud's machines.
_WAIT_SECONDS = 600.0


def fit(
    estimator: T,
    dataset: ray.data.Dataset,
    label: str,
    *,
    ranks: int,
    cpus: int = 1,
    features: Iterable[str] | None = None,
    sample_weight: str | None = None,
    init_score: str | Sequence[str] | None = None,
    qid: str | None = None,
    eval_set: ray.data.Dataset | Sequence[ray.data.Dataset] | None = None,
    max_restarts: int = MAX_RESTARTS,
    wait: float = _WAIT_SECONDS,
    **fit_arguments: Any,
) -> T:
    """Fits an `LGBMClassifier`, `LGBMRegressor` or `LGBMRanker` in place, in `ranks` actors, and returns it.

    `label`, `features`, `sample_weight`, `init_score` and `qid`, which is a ranker's query ids, name columns of
    `dataset` and of the validation datasets in `eval_set`. By default every other column is a feature. Other keywords
    are arguments of the estimator's `fit`, or the communicator's settings.

    After a lost actor, training resumes from the model so far, up to `max_restarts` times. Ray has `wait` seconds to
    free or add the CPUs.
    """
    from ._engines.fitting import Fitting
    from ._engines.tables import Columns, distinct_tables, require_columns

    slots = Slots(check_count("ranks", ranks), check_count("cpus", cpus), check_wait(wait))
    datasets, validation = distinct_tables(dataset, eval_set)
    for each in datasets:
        _require_dataset(each)
    fitting = Fitting(estimator, fit_arguments, max_restarts, has_queries=qid is not None)
    slots.scale_up()
    roles = {"label": label, "sample_weight": sample_weight, "init_score": init_score, "qid": qid}
    columns = Columns(_columns_of(dataset), features, **roles)
    tables = []
    for each in datasets:
        available = _columns_of(each)
        require_columns(columns.used, available, "a validation table")
        tables.append(Blocks(each if len(available) == len(columns.used) else each.select_columns(columns.used)))
    fitting.run(_Cluster(tables, columns, slots), validation)
    return estimator


def predict(
    model: Any,
    dataset: ray.data.Dataset,
    method: str = "predict",
    *,
    features: Iterable[str] | None = None,
    output: str | None = None,
    **arguments: Any,
) -> ray.data.Dataset:
    """`dataset`, lazily, with new columns for `model.method(rows, **arguments)`. The model may be a `Booster`.

    The features are found by name, unless `features` lists them. One value for each row is the column `output`, and
    several are `output_0` and so on, by class or feature. By default that is "prediction", "probability" or "shap".
    """
    from ._engines.prediction import Predictor

    _require_dataset(dataset)
    predictor = Predictor(model, method, arguments)
    # Ray knows no columns for a dataset with no rows.
    if not (available := dataset.columns()):
        return dataset
    chosen = predictor.choose_features(available, features)
    names = predictor.new_columns(output, available)
    shared = ray.put(predictor)

    def add_predictions(batch: pyarrow.Table) -> pyarrow.Table:
        return _with_predictions(ray.get(shared), batch, chosen, names)

    return dataset.map_batches(add_predictions, batch_size=None, batch_format="pyarrow")


def map_shards(
    function: Callable[..., T],
    dataset: ray.data.Dataset,
    *,
    ranks: int,
    cpus: int = 1,
    wait: float = _WAIT_SECONDS,
    **config: Unpack[Config],
) -> list[T]:
    """Calls `function(comm, shard)` in `ranks` actors of `cpus` CPUs each, and returns the results in rank order.

    A shard is one NumPy-backed pandas frame, joined from whole blocks of `dataset`, and from those on the actor's own
    node where it can be. It has no rows if the actor got none. The other keywords are the communicator's settings.

    A failure raises the exception that began it, and not a peer's report of it. Too few free CPUs for `wait` seconds,
    or a lost actor, raises `Error`. Either way, and on Ctrl-C, the actors are ended. No rank is run twice.
    """
    slots = Slots(check_count("ranks", ranks), check_count("cpus", cpus), check_wait(wait))
    check_settings(config)
    _require_dataset(dataset)
    slots.scale_up()
    return ray_ranks.run(Spread(function), [Blocks(dataset)], slots, config, evenly=False)


def _require_dataset(dataset: Any) -> None:
    if not isinstance(dataset, ray.data.Dataset):
        raise TypeError(f"expected a ray.data.Dataset, not {type(dataset).__name__}")


def _columns_of(dataset: ray.data.Dataset) -> list[str]:
    if not (columns := dataset.columns()):
        raise InvalidArgumentError("a dataset has no rows")
    return list(columns)


def _with_predictions(
    predictor: "Predictor", batch: pyarrow.Table, features: list[str], names: list[str]
) -> pyarrow.Table:
    outcome = predictor(batch.select(features).to_pandas(ignore_metadata=True))
    for name, column in zip(names, outcome.reshape(len(outcome), len(names)).T, strict=True):
        batch = batch.append_column(name, pyarrow.array(column))
    return batch


class _Cluster:
    """The slots and the tables of one `fit`."""

    spool = None

    def __init__(self, tables: list[Blocks], columns: "Columns", slots: Slots) -> None:
        self.tables = tables
        self.columns = columns
        self.wanted = slots
        self.slots = slots

    @staticmethod
    def dumps(value: Any) -> bytes:
        return bytes(ray.cloudpickle.dumps(value))

    def open_inbox(self) -> "_Inbox":
        return _Inbox()

    def run(self, training: "Training", config: Config) -> "list[Outcome | None]":
        from ._engines.tables import OnTables

        return ray_ranks.run(OnTables(training, self.columns), self.tables, self.slots, config, evenly=True)

    def recover(self, loss: Error) -> None:
        self.slots = self.wanted.after_loss()
        self.slots.scale_up()
        for table in self.tables:
            table.restore()


class _Inbox:
    """A queue in an actor on the driver's node, so that it outlives a worker's."""

    def __init__(self) -> None:
        beside_driver = NodeAffinitySchedulingStrategy(ray.get_runtime_context().get_node_id(), soft=True)
        self.queue = Queue(actor_options={"num_cpus": 0, "scheduling_strategy": beside_driver})
        self.outbox = _Outbox(self.queue)

    def take(self) -> list[bytes]:
        return list(self.queue.get_nowait_batch(self.queue.size()))

    def close(self) -> None:
        self.queue.shutdown(force=True)


class _Outbox:
    def __init__(self, queue: Queue) -> None:
        self.queue = queue

    def open(self) -> Callable[[bytes], None]:
        return lambda message: self.queue.put(message)

    def close(self) -> None:
        """The driver ends the queue's actor."""
