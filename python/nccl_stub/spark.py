"""Fits and applies LightGBM on a Spark frame, or runs any function as one rank in each task of a barrier stage."""

import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from functools import reduce
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar, Unpack

import pandas
from pyspark import cloudpickle
from pyspark.sql import DataFrame, functions, types

from ._communicator import Communicator
from ._engines import spark_ranks
from ._engines.line import LineInbox
from ._engines.spark_ranks import NeedsShuffle, Slots, is_connect
from ._engines.spool import Spool
from ._errors import Error, InvalidArgumentError
from ._job import MAX_RESTARTS, check_count, check_settings
from ._partitions import Spread
from ._types import Config

# Only `fit` and `predict` need LightGBM, so they import what uses it.
if TYPE_CHECKING:
    from ._engines.tables import Columns
    from ._engines.training import Outcome, Training

__all__ = ["fit", "map_shards", "predict"]

T = TypeVar("T")

# Spark's type for each kind of NumPy type. Any other outcome is a class's name.
_OUTCOME_TYPES = {"b": "boolean", "i": "long", "u": "long", "f": "double"}


def fit(
    estimator: T,
    dataframe: DataFrame,
    label: str,
    *,
    ranks: int,
    features: Iterable[str] | None = None,
    sample_weight: str | None = None,
    init_score: str | Sequence[str] | None = None,
    qid: str | None = None,
    eval_set: DataFrame | Sequence[DataFrame] | None = None,
    max_restarts: int = MAX_RESTARTS,
    wait: float | None = None,
    **fit_arguments: Any,
) -> T:
    """Fits an `LGBMClassifier`, `LGBMRegressor` or `LGBMRanker` in place, in `ranks` barrier tasks, and returns it.

    `label`, `features`, `sample_weight`, `init_score` and `qid`, which is a ranker's query ids, name columns of
    `dataframe` and of the validation frames in `eval_set`. By default every other column is a feature. Other keywords
    are arguments of the estimator's `fit`, or the communicator's settings.

    After a lost worker, training resumes from the model so far, up to `max_restarts` times. `wait` is as for
    `map_shards`.
    """
    from ._engines.fitting import Fitting
    from ._engines.tables import Columns, distinct_tables, require_columns

    ranks = check_count("ranks", ranks)
    frames, validation = distinct_tables(dataframe, eval_set)
    for frame in frames:
        _require_frame(frame)
    fitting = Fitting(estimator, fit_arguments, max_restarts, has_queries=qid is not None)
    roles = {"label": label, "sample_weight": sample_weight, "init_score": init_score, "qid": qid}
    columns = Columns(dataframe.columns, features, **roles)
    for frame in frames:
        require_columns(columns.used, frame.columns, "a validation table")
    fitting.run(_Cluster(frames, columns, ranks, Slots(dataframe.sparkSession, wait)), validation)
    return estimator


def predict(
    model: Any,
    dataframe: DataFrame,
    method: str = "predict",
    *,
    features: Iterable[str] | None = None,
    output: str | None = None,
    **arguments: Any,
) -> DataFrame:
    """`dataframe`, lazily, with new columns for `model.method(rows, **arguments)`. The model may be a `Booster`.

    The features are found by name, unless `features` lists them. One value for each row is the column `output`, and
    several are `output_0` and so on, by class or feature. By default that is "prediction", "probability" or "shap".
    """
    from ._engines.prediction import Predictor

    _require_frame(dataframe)
    predictor = Predictor(model, method, arguments)
    chosen = predictor.choose_features(dataframe.columns, features)
    names = predictor.new_columns(output, dataframe.columns)
    fields = [_alias(index) for index in range(len(names))]
    field_type = _OUTCOME_TYPES.get(predictor.sample.dtype.kind, "string")

    def predict_batches(batches: Iterator[pandas.DataFrame]) -> Iterator[pandas.DataFrame]:
        for batch in batches:
            yield pandas.DataFrame(predictor(batch.set_axis(chosen, axis=1)), columns=fields)

    udf = functions.pandas_udf(predict_batches, ", ".join(f"{field} {field_type}" for field in fields))
    row = functions.struct(*(_feature(dataframe, name).alias(_alias(index)) for index, name in enumerate(chosen)))
    outcome = functions.col("_nccl_stub_outcome")
    added = [outcome[field].alias(name) for field, name in zip(fields, names, strict=True)]
    return dataframe.withColumn("_nccl_stub_outcome", udf(row)).select("*", *added).drop("_nccl_stub_outcome")


def map_shards(
    function: Callable[..., T], dataframe: DataFrame, *, ranks: int, wait: float | None = None, **config: Unpack[Config]
) -> list[T]:
    """Calls `function(comm, shard)` in `ranks` barrier tasks, and returns the results in rank order.

    A shard is one pandas frame, which has no rows if the task got none. If `dataframe` has `ranks` partitions, each
    is read where it is, except under Spark Connect. Otherwise Spark moves whole partitions to the ranks, in turn. The
    other keywords are the communicator's settings.

    A failure raises the exception that began it, and not a peer's report of it. A lost worker raises `Error`, and so
    do too few free slots for `wait` seconds, which by default is 5, or 60 under Connect. Either way the other tasks
    are ended. No rank is run twice.
    """
    ranks = check_count("ranks", ranks)
    check_settings(config)
    _require_frame(dataframe)
    Slots(dataframe.sparkSession, wait).require(ranks)
    # Connect does not tell how many partitions a frame has.
    if not is_connect(dataframe) and dataframe.rdd.getNumPartitions() == ranks:
        with suppress(NeedsShuffle):
            return spark_ranks.run(Spread(function), dataframe, ranks, config)
    return spark_ranks.run(Spread(function), _regroup(dataframe, ranks), ranks, config)


def _require_frame(dataframe: Any) -> None:
    if not isinstance(dataframe, DataFrame) and not (is_connect(dataframe) and hasattr(dataframe, "mapInPandas")):
        raise TypeError(f"expected a pyspark.sql.DataFrame, not {type(dataframe).__name__}")


def _regroup(dataframe: DataFrame, ranks: int) -> DataFrame:
    """Puts partition `p` whole into partition `p % ranks`. A plain repartition would tear apart a query's rows."""
    # Spark places a row by the hash of a key, so this finds a key for each place.
    place = functions.pmod(functions.hash("id"), functions.lit(ranks)).alias("place")
    candidates = dataframe.sparkSession.range(0, 64 * ranks, 1, 1).select(place, "id")
    keys = dict(map(tuple, candidates.collect()))
    table = functions.array(*(functions.lit(keys[rank]).cast("long") for rank in range(ranks)))
    keyed = dataframe.withColumn("_nccl_stub_key", table[functions.spark_partition_id() % ranks])
    return keyed.repartition(ranks, "_nccl_stub_key").drop("_nccl_stub_key")


def _column(name: str) -> Any:
    """The column of that very name, which may hold dots or backticks."""
    return functions.col("`" + name.replace("`", "``") + "`")


def _alias(index: int) -> str:
    """A column's name on its way to or from Python, since Spark takes a dot there for a field of a struct."""
    return f"c{index}"


def _is_text(dataframe: DataFrame, name: str) -> bool:
    return isinstance(dataframe.schema[name].dataType, types.StringType)


def _feature(dataframe: DataFrame, name: str) -> Any:
    data_type = dataframe.schema[name].dataType
    # Pandas would hold these as objects.
    if isinstance(data_type, types.BooleanType | types.DecimalType | types.NullType):
        return _column(name).cast("double")
    if not isinstance(data_type, types.NumericType | types.StringType):
        raise InvalidArgumentError(f"the column {name!r} is {data_type.simpleString()}: expected numbers or text")
    return _column(name)


def _stack(frames: Sequence[DataFrame], columns: "Columns") -> DataFrame:
    """All `frames` as one, since a barrier stage reads only one. Its column `table` says which a row is from."""
    selections = []
    for place, frame in enumerate(frames):
        selected = [functions.lit(place).alias("table")]
        for index, name in enumerate(columns.used):
            if _is_text(frame, name) != _is_text(frames[0], name):
                raise InvalidArgumentError(f"the column {name!r} is text in some tables, and not in others")
            selected.append((_feature(frame, name) if name in columns.features else _column(name)).alias(_alias(index)))
        selections.append(frame.select(*selected))
    return reduce(lambda first, second: first.union(second), selections)


class _Unstack:
    """Makes `function(comm, shards)` take one shard of what `_stack` made."""

    def __init__(self, function: Callable[..., Any], names: list[str], tables: int) -> None:
        self.function = function
        self.names = names
        self.tables = tables

    def __call__(self, comm: Communicator, shards: list[pandas.DataFrame]) -> Any:
        places = shards[0].pop("table")
        shards[0].columns = self.names
        shards[:] = [shards[0][places.to_numpy() == place] for place in range(self.tables)]
        return self.function(comm, shards)


def _executors_folder() -> Path:
    """The folder where PySpark itself spills. The executor removes it when it ends."""
    return Path(os.environ["SPARK_LOCAL_DIRS"].split(",")[0])


class _Cluster:
    """The slots and the tables of one `fit`."""

    def __init__(self, frames: Sequence[DataFrame], columns: "Columns", ranks: int, slots: Slots) -> None:
        self.stacked = _stack(frames, columns)
        self.tables = len(frames)
        self.columns = columns
        self.wanted_ranks = ranks
        self.ranks = ranks
        self.slots = slots
        # Under Connect, or behind a firewall, the tasks may be unable to reach this process.
        self.spool = Spool(_executors_folder)

    @staticmethod
    def dumps(value: Any) -> bytes:
        return bytes(cloudpickle.dumps(value))

    def open_inbox(self) -> LineInbox:
        return LineInbox()

    def run(self, training: "Training", config: Config) -> "list[Outcome | None]":
        from ._engines.tables import OnTables

        self.slots.require(self.ranks)
        function = _Unstack(OnTables(training, self.columns), self.columns.used, self.tables)
        return spark_ranks.run(function, self.stacked.repartition(self.ranks), self.ranks, config)

    def recover(self, loss: Error) -> None:
        self.ranks = self.slots.after_loss(self.wanted_ranks)
