"""The driver's part in `fit`: it starts attempts, keeps their journal, and starts another when a worker is lost."""

import inspect
import operator
import os
from collections.abc import Collection, Sequence
from typing import Any, Protocol, cast

import lightgbm

from .._boosting.params import Params
from .._errors import Error, InvalidArgumentError
from .._job import check_settings
from .._types import Config
from . import delivery
from .callbacks import environment
from .journal import Entry, Journal, Round
from .progress import Progress
from .spool import Spool
from .training import Outcome, Plan, Training

_LOG_EVALUATION = type(lightgbm.log_evaluation())
_RECORD_EVALUATION = type(lightgbm.record_evaluation({}))
# An adapter turns these arguments into rows, or else does not take them.
_ROW_ARGUMENTS = ("group", "eval_X", "eval_y", "eval_group", "eval_sample_weight", "eval_init_score")


class Cluster(Protocol):
    """An engine, and the tables of one call."""

    @property
    def spool(self) -> Spool | None: ...

    @staticmethod
    def dumps(value: Any) -> bytes:
        """The engine's own pickler, which knows the classes that the driver's script defines."""

    def open_inbox(self) -> delivery.Inbox: ...

    def run(self, training: Training, config: Config) -> Sequence[Outcome | None]:
        """Calls `training` on each rank, with that rank's rows of every set."""

    def recover(self, loss: Error) -> None:
        """Gives a lost worker time to return, and settles which workers the next attempt has."""


class Fitting:
    """One call of `fit`. Making it checks the arguments, before any rows are read."""

    def __init__(self, estimator: Any, keywords: dict[str, Any], max_restarts: int, *, has_queries: bool) -> None:
        """`keywords` has the communicator's settings, and those arguments of the estimator's `fit` that hold no rows."""
        if not isinstance(estimator, lightgbm.LGBMModel):
            raise TypeError(f"{type(estimator).__name__} is no LGBMClassifier, LGBMRegressor or LGBMRanker")
        if isinstance(estimator, lightgbm.LGBMRanker) and not has_queries:
            raise InvalidArgumentError("an LGBMRanker needs qid, which gives each row's query")
        if has_queries and isinstance(estimator, lightgbm.LGBMClassifier | lightgbm.LGBMRegressor):
            raise InvalidArgumentError(f"an {type(estimator).__name__} takes no queries: use an LGBMRanker")
        if operator.index(max_restarts) < 0:
            raise InvalidArgumentError(f"max_restarts={max_restarts} is not valid: expected 0 or more")
        self.estimator: Any = estimator
        self.max_restarts = max_restarts
        self.config = cast(Config, {name: value for name, value in keywords.items() if name in Config.__annotations__})
        check_settings(self.config)
        self.fit_arguments = {name: value for name, value in keywords.items() if name not in self.config}
        _check_names(estimator, self.fit_arguments)
        # The file is on the driver.
        if isinstance(self.fit_arguments.get("init_model"), str | os.PathLike):
            self.fit_arguments["init_model"] = lightgbm.Booster(model_file=self.fit_arguments["init_model"])

        params = Params(estimator.get_params())
        callbacks = list(self.fit_arguments.pop("callbacks", None) or ())
        self.recorders = [each for each in callbacks if type(each) is _RECORD_EVALUATION]
        loggers = [each for each in callbacks if type(each) is _LOG_EVALUATION]
        self.callbacks = [each for each in callbacks if type(each) not in (_RECORD_EVALUATION, _LOG_EVALUATION)]
        self.callbacks += _early_stopping(params)
        self.progress = Progress(loggers, is_quiet=params.number("verbosity", 1) < 0)
        self.journal = Journal()

    def run(self, cluster: Cluster, validation: Sequence[int]) -> None:
        """Fits the estimator in place. `validation` has each validation set's place among the cluster's sets."""
        plan = cluster.dumps(Plan(self.estimator, self.fit_arguments, self.callbacks, validation, cluster.dumps))
        try:
            outcome = self._train(cluster, plan)
        except Error as error:
            if self.journal.checkpoint is not None:
                vars(error)["booster"] = lightgbm.Booster(model_str=self.journal.model())
                error.add_note(f"The error's `booster` has the {self.journal.saved_rounds} rounds that were saved.")
            raise
        vars(self.estimator).update(vars(outcome.estimator))
        # The last attempt recorded only its own rounds.
        for recorder in [lightgbm.record_evaluation(self.estimator.evals_result_), *self.recorders]:
            _replay(outcome.rounds, recorder)
        self.progress.show_end(outcome.rounds, self.estimator.booster_.best_iteration)

    def _train(self, cluster: Cluster, plan: bytes) -> Outcome:
        restarts = 0
        while True:
            try:
                return self._attempt(cluster, plan)
            except Error as error:
                if error.kind != "rank_lost":
                    raise
                if restarts == self.max_restarts:
                    error.add_note(f"Training was not resumed again, since max_restarts is {self.max_restarts}.")
                    raise
                self.progress.show_loss(error, self.journal.saved_rounds)
                cluster.recover(error)
            restarts += 1

    def _attempt(self, cluster: Cluster, plan: bytes) -> Outcome:
        inbox = cluster.open_inbox()
        training = Training(plan, self.journal.rewound(), inbox.outbox, cluster.spool)
        with delivery.receiving(inbox, self._note):
            outcome = cluster.run(training, self.config)[0]
        assert outcome is not None
        return outcome

    def _note(self, entry: Entry) -> None:
        self.journal.add(entry)
        if isinstance(entry, Round):
            self.progress.show(entry)


def _check_names(estimator: Any, names: Collection[str]) -> None:
    base = next(each for each in type(estimator).__mro__ if each.__module__ == lightgbm.LGBMModel.__module__)
    known = inspect.signature(vars(base)["fit"]).parameters
    for name in names:
        if name not in known or name in _ROW_ARGUMENTS:
            raise TypeError(f"fit has no argument or setting {name!r} for an {base.__name__} on this engine")


def _early_stopping(params: Params) -> list[Any]:
    """The callback that LightGBM would make from the parameters, if any."""
    if (rounds := params.get("early_stopping_round", 0)) <= 0:
        return []
    min_delta = params.get("early_stopping_min_delta", 0.0)
    return [lightgbm.early_stopping(rounds, params.flag("first_metric_only"), verbose=False, min_delta=min_delta)]


def _replay(rounds: Sequence[Round], callback: Any) -> None:
    for finished in rounds:
        span = range(rounds[0].iteration, finished.end_iteration)
        callback(environment(None, {}, finished.iteration, span, finished.results))
