"""Carries a journal's entries from rank 0 to the driver, on threads at both ends, so that training never waits."""

import pickle
import queue
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Protocol

from .._logging import logger
from .journal import Entry

# How often the driver looks for entries.
_POLL_SECONDS = 0.2
# How long a rank that has ended is given to deliver its last entries.
_FLUSH_SECONDS = 5.0


class Outbox(Protocol):
    """The rank's end of an engine's channel to the driver. It is pickled."""

    def open(self) -> Callable[[bytes], None]:
        """Runs in the rank's task without waiting, and gives the function by which another thread sends a message."""

    def close(self) -> None: ...


class Inbox(Protocol):
    """The driver's end of an engine's channel from rank 0."""

    @property
    def outbox(self) -> Outbox: ...

    def take(self) -> list[bytes]:
        """The messages that have come, in order. It does not wait for more."""

    def close(self) -> None: ...


@contextmanager
def sending(outbox: Outbox) -> Iterator[Callable[[Entry], None]]:
    """Gives the function that sends an entry. Entries that pile up while a message is under way go in the next."""
    waiting = queue.SimpleQueue[Entry | None]()
    send = outbox.open()

    def deliver() -> None:
        is_open = True
        try:
            while is_open:
                entries = [waiting.get()]
                entries += [waiting.get() for _ in range(waiting.qsize())]
                is_open = entries[-1] is not None
                send(pickle.dumps([entry for entry in entries if entry is not None]))
        except Exception as error:  # noqa: BLE001
            # The driver's journal stays true as far as it goes, and the result does not come this way.
            logger.warning("progress no longer reaches the driver: %s", error)

    thread = threading.Thread(target=deliver, name="nccl-stub progress", daemon=True)
    thread.start()
    try:
        yield waiting.put
    finally:
        waiting.put(None)
        thread.join(_FLUSH_SECONDS)
        outbox.close()


@contextmanager
def receiving(inbox: Inbox, handle: Callable[[Entry], None]) -> Iterator[None]:
    """Calls `handle` with each entry that comes during the block, and then closes `inbox`."""
    has_ended = threading.Event()

    def listen() -> None:
        is_last = False
        try:
            while not is_last:
                is_last = has_ended.wait(_POLL_SECONDS)
                for message in inbox.take():
                    for entry in pickle.loads(message):
                        handle(entry)
        except Exception as error:  # noqa: BLE001
            logger.warning("progress no longer reaches the driver: %s", error)

    thread = threading.Thread(target=listen, name="nccl-stub progress", daemon=True)
    thread.start()
    try:
        yield
    finally:
        has_ended.set()
        thread.join()
        inbox.close()
