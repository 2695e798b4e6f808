"""Carries a rank's result or exception as bytes, for engines that would wrap an exception in one of their own."""

import contextlib
import pickle
import traceback
from collections.abc import Callable
from typing import Any

from ._errors import describe


def pack(call: Callable[[], Any], dumps: Callable[[Any], bytes]) -> tuple[bytes, Exception | None]:
    """Runs `call`, and returns its outcome as bytes for `unpack`, and its exception if it raised one.

    `dumps` is the engine's own pickler, which knows the classes that the driver's script defines.
    """
    try:
        return dumps((call(), None)), None
    except Exception as error:  # noqa: BLE001
        sent = RuntimeError(describe(error))
        # Some exceptions cannot be pickled, and others cannot be read back.
        with contextlib.suppress(Exception):
            sent = pickle.loads(dumps(error))
        sent.add_note("On the worker:\n" + "".join(traceback.format_exception(error)).rstrip())
        return dumps((None, sent)), error


def unpack(outcome: bytes) -> tuple[Any, Exception | None]:
    """The result and the exception, of which one is None."""
    result, error = pickle.loads(outcome)
    return result, error
