"""One rank's part in one attempt at `fit`."""

import pickle
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

import lightgbm

from .. import lightgbm as distributed_lightgbm
from .._boosting import estimators
from .._boosting.params import Params
from .._communicator import Communicator
from . import callbacks as journal_callbacks
from . import delivery
from . import rows as shard_rows
from .journal import Entry, Journal, Round
from .rows import Rows
from .spool import Spool


@dataclass
class Plan:
    """What every attempt trains. Each rank unpickles its own copy, also where ranks are threads of one process."""

    estimator: Any
    fit_arguments: dict[str, Any]
    callbacks: list[Any]
    validation: Sequence[int]
    """Each validation set's place among a rank's sets, of which the first is the training set."""
    dumps: Callable[[Any], bytes]


@dataclass
class Outcome:
    estimator: Any
    rounds: list[Round]


class Training:
    """One rank's task in one attempt. It is a plain object, since Dask searches dataclasses for keys and futures."""

    def __init__(self, plan: bytes, journal: Journal, outbox: delivery.Outbox, spool: Spool | None) -> None:
        self.plan = plan
        self.journal = journal
        self.outbox = outbox
        self.spool = spool

    def __call__(self, comm: Communicator, sets: list[Rows], threads: int | None = None) -> Outcome | None:
        """Trains on from the journal, with `threads` unless the estimator names a number. Only rank 0 has an outcome."""
        plan: Plan = pickle.loads(self.plan)
        journal = self.journal if self.spool is None else self.spool.furthest(comm, self.journal)
        journal = journal.rewound()
        with ExitStack() as stack:
            copies = []
            if comm.rank == 0:
                copies.append(stack.enter_context(delivery.sending(self.outbox)))
            if self.spool is not None:
                copies.append(stack.enter_context(self.spool.writing()))
            for copy in copies:
                copy(journal.rewound())

            def write(entry: Entry) -> None:
                if isinstance(entry, Round):
                    journal.add(entry)
                for copy in copies:
                    copy(entry)

            shard_rows.prepare(comm, sets)
            _fit(comm, plan, sets, journal, write if copies else None, threads)
        return Outcome(plan.estimator, list(journal.rounds.values())) if comm.rank == 0 else None


def _fit(
    comm: Communicator,
    plan: Plan,
    sets: Sequence[Rows],
    journal: Journal,
    write: Callable[[Entry], None] | None,
    threads: int | None,
) -> None:
    arguments = plan.fit_arguments | _row_arguments(sets, plan.validation)
    given = plan.estimator.get_params()
    params = Params(given)
    users_callbacks = plan.callbacks
    saved_iterations = None
    if journal.checkpoint is not None:
        users_callbacks = pickle.loads(journal.checkpoint.callbacks)
        arguments["init_model"] = lightgbm.Booster(model_str=journal.model())
        saved_iterations = arguments["init_model"].current_iteration()

    callbacks = list(users_callbacks)
    if write is not None:
        callbacks.append(journal_callbacks.WriteRounds(write))
        # LightGBM cannot continue a random forest, and a continued DART would never drop its earlier trees.
        if params.text("boosting") not in ("rf", "random_forest", "dart"):
            callbacks.append(journal_callbacks.WriteCheckpoints(write, users_callbacks, plan.dumps, saved_iterations))
    if journal.checkpoint is not None:
        callbacks = journal_callbacks.resumed(callbacks, journal.checkpoint)

    # Early stopping is among the callbacks by now, where its state can be saved.
    overrides: dict[str, Any] = {name: None for name in given if "early_stopping_round" in Params({name: 1})}
    if threads is not None and "num_threads" not in params:
        overrides["n_jobs"] = threads
    plan.estimator.set_params(**overrides)
    arguments["callbacks"] = callbacks
    has_initial_scores = plan.fit_arguments.get("init_model") is None and any("init_score" in rows for rows in sets)
    if has_initial_scores and journal.checkpoint is not None:
        # LightGBM would drop them for the scores of the model that it continues.
        estimators.fit(comm, plan.estimator, arguments.pop("X"), arguments.pop("y"), arguments, keeps_init_score=True)
    else:
        distributed_lightgbm.fit(comm, plan.estimator, **arguments)
    plan.estimator.set_params(**{name: given[name] for name in overrides})


def _row_arguments(sets: Sequence[Rows], validation: Sequence[int]) -> dict[str, Any]:
    """The arguments of the estimator's `fit` that hold rows."""
    arguments = dict(sets[0])
    valid_sets = [sets[place] for place in validation]
    if valid_sets:
        arguments["eval_set"] = [(rows["X"], rows["y"]) for rows in valid_sets]
    for name in ("sample_weight", "init_score", "group"):
        if any(name in rows for rows in valid_sets):
            arguments[f"eval_{name}"] = [rows.get(name) for rows in valid_sets]
    return arguments
