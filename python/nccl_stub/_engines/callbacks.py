"""The LightGBM callbacks that write a journal, and those that make a resumed job look like one that never stopped."""

import math
import time
from collections.abc import Callable, Sequence
from typing import Any

import lightgbm.callback

from .._logging import logger
from .journal import Checkpoint, Entry, Round, trees_of

# Training runs at least this many times as long as it took to make the last checkpoint, before it makes another.
_TRAINING_PER_CHECKPOINT = 10


def environment(model: Any, params: Any, iteration: int, rounds: range, results: Any) -> Any:
    """What LightGBM gives a callback."""
    return lightgbm.callback.CallbackEnv(
        model=model,
        params=params,
        iteration=iteration,
        begin_iteration=rounds.start,
        end_iteration=rounds.stop,
        evaluation_result_list=results,
    )


class WriteRounds:
    def __init__(self, write: Callable[[Entry], None]) -> None:
        self.write = write
        # The order of `lightgbm.record_evaluation`, which still sees the round in which early stopping ends the
        # training.
        self.order = 20

    def __call__(self, env: Any) -> None:
        self.write(Round(env.iteration, env.end_iteration, list(env.evaluation_result_list)))


class WriteCheckpoints:
    """A callback that runs between two rounds, when every other callback has ended one and none has begun the next."""

    def __init__(
        self,
        write: Callable[[Entry], None],
        callbacks: Sequence[Any],
        dumps: Callable[[Any], bytes],
        saved_iterations: int | None,
    ) -> None:
        """`saved_iterations` is how many of the model's iterations the journal has, or None if it has no model."""
        self.before_iteration = True
        self.order = -math.inf
        self.write = write
        self.callbacks = callbacks
        self.dumps = dumps
        self.saved_iterations = saved_iterations
        self.first_params: dict[str, Any] | None = None
        self.due = 0.0

    def __call__(self, env: Any) -> None:
        if self.first_params is None:
            self.first_params = dict(env.model.params)
        elif time.monotonic() >= self.due:
            start = time.thread_time()
            self._save(env, self.first_params)
            self.due = time.monotonic() + (time.thread_time() - start) * _TRAINING_PER_CHECKPOINT

    def _save(self, env: Any, first_params: dict[str, Any]) -> None:
        try:
            callbacks = self.dumps(self.callbacks)
        except Exception as error:  # noqa: BLE001
            # An earlier checkpoint, or the start, still gives the right model.
            logger.debug("no checkpoint before round %d, as a callback cannot be pickled: %s", env.iteration + 1, error)
            return
        model = env.model.model_to_string(num_iteration=-1, start_iteration=self.saved_iterations or 0)
        if self.saved_iterations is not None:
            model = trees_of(model)
        self.saved_iterations = env.model.current_iteration()
        changed = {name: value for name, value in env.model.params.items() if value is not first_params.get(name)}
        self.write(Checkpoint(env.iteration, env.begin_iteration, env.end_iteration, model, callbacks, changed))


def resumed(callbacks: Sequence[Any], checkpoint: Checkpoint) -> list[Any]:
    """`callbacks`, for training that continues the model of `checkpoint`, and is to end where that job would have."""
    return [_Renumbered(each, checkpoint) for each in [*callbacks, _RestoreParams(checkpoint), _StopAtTheEnd()]]


class _Renumbered:
    """Shows a callback the rounds of the whole job, and not those of this attempt."""

    def __init__(self, callback: Any, checkpoint: Checkpoint) -> None:
        self.callback = callback
        self.checkpoint = checkpoint
        self.before_iteration = getattr(callback, "before_iteration", False)
        # In the first attempt, LightGBM gave an order to each callback that had none of its own.
        self.order = callback.order

    def __call__(self, env: Any) -> None:
        iteration = self.checkpoint.iteration + env.iteration - env.begin_iteration
        rounds = range(self.checkpoint.begin_iteration, self.checkpoint.end_iteration)
        self.callback(environment(env.model, env.params, iteration, rounds, env.evaluation_result_list))


class _RestoreParams:
    before_iteration = True
    # After `WriteCheckpoints` has noted the first parameters, and before the user's callbacks.
    order = -(2**63)

    def __init__(self, checkpoint: Checkpoint) -> None:
        self.checkpoint = checkpoint

    def __call__(self, env: Any) -> None:
        if env.iteration == self.checkpoint.iteration and self.checkpoint.changed_params:
            env.model.reset_parameter(self.checkpoint.changed_params)
            env.params.update(self.checkpoint.changed_params)


class _StopAtTheEnd:
    order = math.inf

    def __call__(self, env: Any) -> None:
        if env.iteration == env.end_iteration - 1:
            # LightGBM adds one, and a best iteration of 0 is that of a model that was not stopped early.
            raise lightgbm.callback.EarlyStopException(-1, env.evaluation_result_list)
