"""Sends and receives, which in PyTorch have tags and wait for nothing but their own match.

A communicator runs one call at a time. So two ranks that talk get one for each direction.
"""

from __future__ import annotations

import struct
import threading
from concurrent.futures import Future
from typing import TYPE_CHECKING, NamedTuple, TypeVar

import torch
import torch.distributed as dist

from .. import Communicator, Error
from . import _tensors
from ._rendezvous import translate
from ._work import Work, Worker

if TYPE_CHECKING:
    from collections.abc import Callable

    from ._membership import Membership

# A channel's two ranks.
_SENDER, _RECEIVER = 0, 1
# What precedes each message: its tag, its length in bytes, and its contents in words.
_HEADER = struct.Struct("<qq48s")


def _contents(tensor: torch.Tensor) -> str:
    return f"{tensor.numel()} x {str(tensor.dtype).removeprefix('torch.')}"


class Peer:
    """The two channels between this rank and another. They are connected when both have a send or a receive."""

    def __init__(self, group: Membership, rank: int) -> None:
        self.group, self.rank = group, rank
        self.sender, self.receiver = Sender(self), Receiver(self)
        self._connecting = threading.Lock()
        self._comms: list[Communicator] = []

    def connect(self, end: int) -> Communicator:
        """The communicator in which this rank is `end`."""
        with self._connecting:
            comm = self.group.comm
            if not self._comms and self.rank == comm.rank:
                self._comms = Communicator.local(2, timeout=self.group.timeout, interrupt=self.group.must_interrupt)
            elif not self._comms:
                # Only the two take part, so the group's collectives go on meanwhile.
                upward = comm.subgroup(sorted([comm.rank, self.rank]))
                self._comms = sorted([upward, upward.subgroup([1, 0])], key=lambda each: each.rank)
            return self._comms[end]

    def close(self) -> None:
        self.sender.worker.stop()
        self.receiver.worker.stop()
        for comm in self._comms:
            comm.close()


class _Channel:
    """One end of a one-way connection."""

    def __init__(self, peer: Peer, end: int) -> None:
        self._peer, self._group, self._end = peer, peer.group, end
        ranks = self._group.comm.rank, peer.rank
        self._global_ranks = [self._group.global_ranks[rank] for rank in (ranks if end == _SENDER else ranks[::-1])]
        self._failure: Exception | None = None
        self.worker = Worker()

    def _use(self, transfer: Callable[[Communicator], None]) -> None:
        """Connects if need be, and runs `transfer`. A failure here is the whole group's."""
        if self._failure is None:
            comm = None
            try:
                return transfer(comm := self._peer.connect(self._end))
            except Exception as error:  # noqa: BLE001
                self._failure = self._explain(error)
            if not self._group.is_closed:
                self._group.comm.abort(str(self._failure))
            if comm is not None:
                comm.abort(str(self._failure))
        raise self._failure

    def _explain(self, error: Exception) -> Exception:
        sender, receiver = self._global_ranks
        if self._group.is_closed:
            cause: object = "the process group was destroyed"
        elif failure := self._group.comm.failure():
            cause = translate(failure, self._group.global_ranks)
        else:
            cause = translate(error, self._global_ranks) if isinstance(error, Error) else error
        explained: Exception = dist.DistBackendError(f"a send from rank {sender} to rank {receiver} failed: {cause}")
        explained.__cause__ = error
        return explained


class Sender(_Channel):
    """Sends messages in the order of their calls."""

    def __init__(self, peer: Peer) -> None:
        super().__init__(peer, _SENDER)

    def send(self, tensor: torch.Tensor, tag: int) -> Work:
        def transfer(comm: Communicator) -> None:
            data = _tensors.as_bytes(_tensors.read(tensor))
            comm.send(_HEADER.pack(tag, data.numel(), _contents(tensor).encode()), _RECEIVER)
            comm.send(data, _RECEIVER)

        return Work([tensor], self.worker.submit(lambda: self._use(transfer)))


class _Receive(NamedTuple):
    tag: int
    tensor: torch.Tensor
    outcome: Future[None]


class _Message(NamedTuple):
    tag: int
    contents: str
    data: torch.Tensor


Tagged = TypeVar("Tagged", _Receive, _Message)


def _take(entries: list[Tagged], tag: int) -> Tagged | None:
    """Removes the oldest entry that has `tag`."""
    return next((entries.pop(index) for index, entry in enumerate(entries) if entry.tag == tag), None)


class Receiver(_Channel):
    """Reads messages for as long as a receive is waiting, and keeps those whose tag none has asked for yet."""

    def __init__(self, peer: Peer) -> None:
        super().__init__(peer, _RECEIVER)
        self._matching = threading.Lock()
        self._waiting: list[_Receive] = []
        self._kept: list[_Message] = []

    def receive(self, tensor: torch.Tensor, tag: int) -> Work:
        receive = _Receive(tag, tensor, Future())
        with self._matching:
            if (message := _take(self._kept, tag)) is None:
                self._waiting.append(receive)
        if message is None:
            self.worker.submit(self._serve)
        else:
            self._deliver(receive, message.contents, lambda data: data.copy_(message.data))
        return Work([tensor], receive.outcome, self._peer.rank)

    def _serve(self) -> None:
        try:
            while self._waiting:
                self._use(self._read_message)
        except Exception as error:  # noqa: BLE001
            while self._waiting:
                self._waiting.pop().outcome.set_exception(error)

    def _read_message(self, comm: Communicator) -> None:
        header = bytearray(_HEADER.size)
        comm.recv(header, _SENDER)
        tag, length, padded = _HEADER.unpack(header)
        contents = padded.rstrip(b"\0").decode()
        with self._matching:
            receive = _take(self._waiting, tag)
        if receive is not None:
            return self._deliver(receive, contents, lambda data: comm.recv(data, _SENDER))
        message = _Message(tag, contents, torch.empty(length, dtype=torch.uint8, device="cpu"))
        comm.recv(message.data, _SENDER)
        with self._matching:
            # Its receive may have been called meanwhile.
            if (receive := _take(self._waiting, tag)) is None:
                return self._kept.append(message)
        self._deliver(receive, contents, lambda data: data.copy_(message.data))

    def _deliver(self, receive: _Receive, contents: str, fill: Callable[[torch.Tensor], object]) -> None:
        """Ends `receive` with a message of `contents`, whose bytes `fill` writes."""

        def transfer(comm: Communicator) -> None:
            if contents != (expected := _contents(receive.tensor)):
                raise Error(f"rank {_SENDER} sent {contents} but rank {_RECEIVER} expected {expected}", "mismatch")
            flat = _tensors.room_for(receive.tensor)
            with torch.inference_mode():
                fill(_tensors.as_bytes(flat))
            _tensors.write(receive.tensor, flat)

        try:
            self._use(transfer)
        except Exception as error:  # noqa: BLE001
            receive.outcome.set_exception(error)
        else:
            receive.outcome.set_result(None)
