"""Sends and receives that wait for nothing but their own match.

A communicator runs one call at a time. So two ranks that talk get one for each direction.
"""

import threading
from collections import defaultdict

from .. import Communicator, Error
from .._types import Array
from ._rendezvous import renumber
from ._worker import Worker

# A channel's two ranks.
_SENDER = 0
_RECEIVER = 1
_WATCH_SECONDS = 0.1


class Channels:
    """Two channels to each peer, which are connected when both ranks have a send or a receive."""

    def __init__(self, comm: Communicator) -> None:
        self._comm = comm
        self._connecting: defaultdict[int, threading.Lock] = defaultdict(threading.Lock)
        self._pairs: dict[int, list[Communicator]] = {}
        self._closed = threading.Event()
        self._watcher = Worker()

    def send(self, data: Array, peer: int) -> None:
        self._transfer("send", data, peer, _SENDER)

    def recv(self, data: Array, peer: int) -> None:
        self._transfer("recv", data, peer, _RECEIVER)

    def close(self) -> None:
        self._closed.set()
        self._watcher.stop()
        for pair in self._pairs.values():
            for comm in pair:
                comm.close()

    def _pass_on_failure(self) -> None:
        """Ends the channels' waits once the group has failed."""
        while not self._closed.wait(_WATCH_SECONDS):
            if failure := self._comm.failure():
                for pair in self._pairs.copy().values():
                    for comm in pair:
                        comm.abort(str(failure))

    def _transfer(self, method: str, data: Array, peer: int, end: int) -> None:
        with self._connecting[peer]:
            if peer not in self._pairs:
                # Only the two take part, so the group's collectives go on meanwhile.
                upward = self._comm.subgroup(sorted([self._comm.rank, peer]))
                self._pairs[peer] = sorted([upward, upward.subgroup([1, 0])], key=lambda each: each.rank)
                if not self._watcher.pending:
                    self._watcher.submit(self._pass_on_failure)
        try:
            getattr(self._pairs[peer][end], method)(data, 1 - end)
        except Error as error:
            ranks = [self._comm.rank, peer] if end == _SENDER else [peer, self._comm.rank]
            raise Error(renumber(str(error), ranks), error.kind) from error
