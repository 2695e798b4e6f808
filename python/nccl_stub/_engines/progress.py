"""Shows on the driver how training goes."""

import sys
import time
from collections.abc import Sequence
from typing import Any

from .._logging import logger
from .callbacks import environment
from .journal import Round

_SECONDS_BETWEEN_LINES = 2.0


class Progress:
    """Calls the user's `log_evaluation` callbacks. With none, it prints a line now and then, unless `is_quiet`."""

    def __init__(self, loggers: Sequence[Any], *, is_quiet: bool) -> None:
        self.loggers = loggers
        self.is_quiet = is_quiet
        self.last_iteration = -1
        self.due = 0.0

    def show(self, finished: Round) -> None:
        self.last_iteration = finished.iteration
        for callback in self.loggers:
            callback(environment(None, {}, finished.iteration, range(finished.end_iteration), finished.results))
        if not self.loggers and time.monotonic() >= self.due:
            self.due = time.monotonic() + _SECONDS_BETWEEN_LINES
            metrics = "".join(f", {each[0]}'s {each[1]} {each[2]:g}" for each in finished.results)
            self._print(f"round {finished.iteration + 1} of {finished.end_iteration}{metrics}")

    def show_loss(self, error: BaseException, saved_rounds: int) -> None:
        message = f"{error}. Training goes on, with {saved_rounds} rounds saved"
        logger.warning("%s", message)
        self._print(message)

    def show_end(self, rounds: Sequence[Round], best_iteration: int) -> None:
        for finished in rounds:
            if finished.iteration > self.last_iteration:
                self.show(finished)
        if not self.loggers:
            best = f", of which the best is {best_iteration}" if best_iteration else ""
            self._print(f"trained {len(rounds)} rounds{best}")

    def _print(self, text: str) -> None:
        if not self.is_quiet:
            print(f"nccl-stub: {text}", file=sys.stderr, flush=True)
