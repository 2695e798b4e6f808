"""A way from rank 0 to the driver for Spark, which has none while a task runs: a communicator of the two."""

import contextlib
import queue
import threading
from collections.abc import Callable

from .._communicator import Communicator
from .._errors import Error
from .._id import UniqueId
from .._types import Config

_DRIVER = 0
_SENDER = 1
# The line waits for as long as the job reads its rows or trains a round, and ends when the job does.
_CONFIG: Config = {"timeout": 30 * 24 * 3600, "backend": "cpu", "transport": "tcp"}


class LineOutbox:
    def __init__(self, unique_id: UniqueId) -> None:
        self.unique_id = unique_id
        self.comm: Communicator | None = None
        self.is_closed = False

    def open(self) -> Callable[[bytes], None]:
        return self._send

    def _send(self, message: bytes) -> None:
        if self.comm is None:
            config = _CONFIG | {"interrupt": lambda: self.is_closed}
            self.comm = Communicator.join(self.unique_id, _SENDER, 2, **config)
        self.comm.send_bytes(message, _DRIVER)

    def close(self) -> None:
        self.is_closed = True
        if self.comm is not None:
            self.comm.close()


class LineInbox:
    def __init__(self) -> None:
        self.outbox = LineOutbox(UniqueId(**_CONFIG))
        self.messages = queue.SimpleQueue[bytes]()
        self.is_closed = threading.Event()
        self.thread = threading.Thread(target=self._receive, name="nccl-stub line", daemon=True)
        self.thread.start()

    def _receive(self) -> None:
        config = _CONFIG | {"interrupt": self.is_closed.is_set}
        # The line always ends in an error: the sender leaves or is lost, or the driver closes it.
        with contextlib.suppress(Error), Communicator.join(self.outbox.unique_id, _DRIVER, 2, **config) as comm:
            while True:
                self.messages.put(comm.recv_bytes(_SENDER))

    def take(self) -> list[bytes]:
        return [self.messages.get() for _ in range(self.messages.qsize())]

    def close(self) -> None:
        self.is_closed.set()
        self.thread.join()
