"""A channel from rank 0 to the driver for Spark, which has none while a task runs: a communicator of the two."""

import contextlib
import math
import queue
import threading
import time
from collections.abc import Callable

from .._communicator import Communicator
from .._errors import Error
from .._id import UniqueId
from .._types import Config

_DRIVER = 0
_SENDER = 1
_CLOSE_SECONDS = 5.0
_GOODBYE = b""
# The channel waits for as long as the job reads its rows or trains a round, and ends when the job does.
_CONFIG: Config = {"timeout": 30 * 24 * 3600, "backend": "cpu", "transport": "tcp"}


class LineOutbox:
    def __init__(self, unique_id: UniqueId) -> None:
        self.unique_id = unique_id
        self.comm: Communicator | None = None
        self.deadline = math.inf

    def open(self) -> Callable[[bytes], None]:
        return self._send

    def _send(self, message: bytes) -> None:
        if self.comm is None:
            config = _CONFIG | {"interrupt": lambda: time.monotonic() > self.deadline}
            self.comm = Communicator.join(self.unique_id, _SENDER, 2, **config)
        self.comm.send_bytes(message, _DRIVER)

    def close(self) -> None:
        self.deadline = time.monotonic() + _CLOSE_SECONDS
        if self.comm is not None:
            with contextlib.suppress(Error), self.comm:
                self.comm.send_bytes(_GOODBYE, _DRIVER)


class LineInbox:
    def __init__(self) -> None:
        self.outbox = LineOutbox(UniqueId(**_CONFIG))
        self.messages = queue.SimpleQueue[bytes]()
        self.has_sender = threading.Event()
        self.is_closed = threading.Event()
        self.thread = threading.Thread(target=self._receive, name="nccl-stub line", daemon=True)
        self.thread.start()

    def _receive(self) -> None:
        config = _CONFIG | {"interrupt": self.is_closed.is_set}
        # A sender that is lost is the job's to report.
        with contextlib.suppress(Error), Communicator.join(self.outbox.unique_id, _DRIVER, 2, **config) as comm:
            self.has_sender.set()
            while (message := comm.recv_bytes(_SENDER)) != _GOODBYE:
                self.messages.put(message)

    def take(self) -> list[bytes]:
        return [self.messages.get() for _ in range(self.messages.qsize())]

    def close(self) -> None:
        if not self.has_sender.is_set():
            # An id keeps its thread and its port until both ranks have come.
            config = _CONFIG | {"timeout": _CLOSE_SECONDS}
            with contextlib.suppress(Error), Communicator.join(self.outbox.unique_id, _SENDER, 2, **config) as comm:
                comm.send_bytes(_GOODBYE, _DRIVER)
        self.thread.join(_CLOSE_SECONDS)
        self.is_closed.set()
        self.thread.join()
