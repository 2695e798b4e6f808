"""For Ray and Spark, whose tables hold features, labels and all: which columns are which."""

from collections.abc import Iterable, Sequence
from typing import Any

from .._boosting.peers import listing
from .._communicator import Communicator
from .._errors import InvalidArgumentError
from .rows import Rows
from .training import Outcome, Training


class Columns:
    """The names of a table's `features`, and those of the columns that have other `roles`, such as `y` and `qid`."""

    def __init__(self, available: Sequence[str], features: Iterable[str] | None, **roles: Any) -> None:
        # A classifier's `init_score` has a column for each class.
        self.roles = {role: as_names(role, names) for role, names in roles.items() if names is not None}
        others = [name for names in self.roles.values() for name in names]
        if features is None:
            self.features = [name for name in available if name not in others]
        else:
            self.features = as_names("features", features)
        if not self.features:
            raise InvalidArgumentError("there are no feature columns")
        if len(set(self.features)) < len(self.features) or set(self.features) & set(self.roles["label"]):
            raise InvalidArgumentError("features names a column twice, or names the label")
        self.used = list(dict.fromkeys([*self.features, *others]))
        require_columns(self.used, available, "the table")

    def split(self, frame: Any) -> Rows:
        others = {"y" if role == "label" else role: frame[names] for role, names in self.roles.items()}
        return {"X": frame[self.features], **others}


class OnTables:
    """Makes a `Training` take a frame for each set."""

    def __init__(self, training: Training, columns: Columns) -> None:
        self.training = training
        self.columns = columns

    def __call__(self, comm: Communicator, shards: list[Any]) -> Outcome | None:
        sets = [self.columns.split(frame) for frame in shards]
        shards.clear()
        return self.training(comm, sets)


def as_names(argument: str, value: Any) -> list[str]:
    names = list(value) if isinstance(value, Iterable) and not isinstance(value, str) else [value]
    if not all(isinstance(name, str) for name in names):
        raise TypeError(f"{argument} is of type {type(value).__name__}: expected the names of columns")
    return names


def require_columns(names: Iterable[str], available: Sequence[str], table: str) -> None:
    for name in names:
        if name not in available:
            raise InvalidArgumentError(f"{table} has no column {name!r}: it has {listing(list(map(repr, available)))}")


def distinct_tables(training: Any, eval_set: Any) -> tuple[list[Any], list[int]]:
    """The tables to read, of which `training` is the first, and each validation set's place among them."""
    if eval_set is None:
        eval_set = []
    tables = [training]
    validation = []
    for table in eval_set if isinstance(eval_set, list | tuple) else [eval_set]:
        if table is training:
            validation.append(0)
        else:
            validation.append(len(tables))
            tables.append(table)
    return tables, validation
