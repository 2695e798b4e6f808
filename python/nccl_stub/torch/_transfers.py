"""Sends and receives, which in PyTorch have tags, may name no source, and wait for nothing but their own match.

The engine pairs a peer's sends with receives by their order alone. So a sender first makes an offer, and sends the data
once the receiver has accepted that. Data goes straight to its tensor, and none is kept on the way.

The engine's receives cannot be withdrawn. So a rank reads from a peer only when that peer owes it a frame.
"""

from __future__ import annotations

import enum
import struct
import threading
import time
from concurrent.futures import Future
from dataclasses import dataclass, field
from functools import partial
from typing import TYPE_CHECKING, NamedTuple

import torch
import torch.distributed as dist

from .. import Communicator, Error
from ._announcements import Announcements
from ._rendezvous import translate
from ._tensors import as_bytes, read, write, write_target
from ._work import Transfer
from ._worker import Job, Worker

if TYPE_CHECKING:
    from collections.abc import Sequence

# In seconds: how long an offer waits unannounced, and the pauses between looks at the announcements.
_ANNOUNCE_AFTER = 1e-3
_SHORTEST_PAUSE = 0.2e-3
_LONGEST_PAUSE = 5e-3


class _Kind(enum.IntEnum):
    OFFER = 0
    ACCEPT = 1
    DATA = 2
    """The tensor's bytes follow this frame."""


class _Frame(NamedTuple):
    kind: int
    serial: int
    """The number, from 1, of the sender's offer to this receiver that the frame is about."""
    tag: int = 0
    elements: int = 0
    dtype: bytes = b""


_FRAME = struct.Struct("<qqqq32p")


@dataclass(eq=False)
class _Call:
    """A send to `peer`, or a receive from it. A `peer` of None stands for any rank."""

    tensor: torch.Tensor
    peer: int | None
    tag: int
    called: float = field(default_factory=time.monotonic)
    outcome: Future[int] = field(default_factory=Future)


class _Offer(NamedTuple):
    peer: _Peer
    frame: _Frame


class _End(NamedTuple):
    """A communicator, and the other rank's number in it."""

    comm: Communicator
    rank: int


@dataclass(eq=False)
class _Peer:
    rank: int
    outward: _End
    inward: _End
    writer: Worker = field(default_factory=Worker)
    reader: Worker = field(default_factory=Worker)
    offers_made: int = 0
    """How many offers this rank has made to the peer. The next two fields count the peer's offers."""
    offers_announced: int = 0
    offers_read: int = 0
    offered: dict[int, _Call] = field(default_factory=dict)
    """The sends that the peer has yet to accept, by serial number."""
    accepted: dict[int, tuple[_Call, _Frame]] = field(default_factory=dict)
    """The receives whose data is on its way, with their offers."""


class Transfers:
    """One rank's sends and receives. Callers only queue jobs and take no lock, so a signal handler may be one."""

    def __init__(
        self, comm: Communicator, announcements: Announcements, global_ranks: Sequence[int], timeout: float
    ) -> None:
        self._comm = comm
        self._announcements = announcements
        self._global_ranks = global_ranks
        self._timeout = timeout
        self._matcher = Worker()
        self._announcer = Worker()
        self._watcher = Worker()
        self._matching = threading.Lock()
        """Guards the attributes below, and what each peer holds."""
        self._peers: dict[int, _Peer] = {}
        self._unmatched_receives: list[_Call] = []
        self._unmatched_offers: list[_Offer] = []
        self._unended: set[_Call] = set()
        self._failure: Exception | None = None

    def send(self, tensor: torch.Tensor, rank: int, tag: int) -> Transfer:
        send = _Call(tensor, rank, tag)
        self._submit(self._matcher, partial(self._offer, send, rank))
        return Transfer([tensor], send.outcome)

    def receive(self, tensor: torch.Tensor, rank: int | None, tag: int) -> Transfer:
        receive = _Call(tensor, rank, tag)
        self._submit(self._matcher, partial(self._post, receive))
        return Transfer([tensor], receive.outcome)

    def close(self) -> None:
        """Ends the threads. A send or a receive that still waits fails the group, since nothing else withdraws it."""
        self._matcher.stop()
        if self._unended:
            self._fail(Error(f"rank {self._comm.rank} destroyed its process group with a send or a receive waiting"))
        self._announcer.stop()
        self._watcher.stop()
        for peer in self._peers.values():
            peer.reader.stop()
            peer.writer.stop()
            if peer.rank == self._comm.rank:
                peer.outward.comm.close()
                peer.inward.comm.close()

    # Matching.

    def _offer(self, send: _Call, rank: int) -> None:
        with self._matching:
            if not self._begin(send):
                return
            peer = self._peer(rank)
            peer.offers_made += 1
            offer = _Frame(_Kind.OFFER, peer.offers_made, send.tag, send.tensor.numel(), _dtype_name(send.tensor))
            peer.offered[offer.serial] = send
            self._submit(self._announcer, partial(self._announce, peer, offer.serial, send))
            self._submit(peer.writer, partial(self._write_frame, peer, offer))
            self._submit(peer.reader, partial(self._read_frames, peer))

    def _announce(self, peer: _Peer, serial: int, send: _Call) -> None:
        """Announces an offer that is not soon accepted. Most offers are accepted in time, which spares the store."""
        time.sleep(max(0, send.called + _ANNOUNCE_AFTER - time.monotonic()))
        if serial in peer.offered:
            self._announcements.announce(peer.rank, serial)

    def _post(self, receive: _Call) -> None:
        with self._matching:
            if not self._begin(receive):
                return
            offer = next((offer for offer in self._unmatched_offers if _matches(receive, offer)), None)
            if offer is not None:
                self._unmatched_offers.remove(offer)
                self._accept(offer, receive)
                self._submit(offer.peer.reader, partial(self._read_frames, offer.peer))
                return
            self._unmatched_receives.append(receive)
            if receive.peer is None:
                self._submit(self._watcher, partial(self._watch, receive))
            else:
                peer = self._peer(receive.peer)
                self._submit(peer.reader, partial(self._read_frames, peer))

    def _consider(self, offer: _Offer) -> None:
        with self._matching:
            receive = next((receive for receive in self._unmatched_receives if _matches(receive, offer)), None)
            if receive is None:
                self._unmatched_offers.append(offer)
            else:
                self._unmatched_receives.remove(receive)
                self._accept(offer, receive)

    def _accept(self, offer: _Offer, receive: _Call) -> None:
        peer, frame = offer
        capacity = receive.tensor.numel()
        dtype = _dtype_name(receive.tensor)
        if frame.dtype != dtype or frame.elements > capacity:
            sent = f"rank {peer.rank} sent {frame.elements} x {frame.dtype.decode()}"
            raise Error(f"{sent} but rank {self._comm.rank} expected {capacity} x {dtype.decode()}", "mismatch")
        peer.accepted[frame.serial] = (receive, frame)
        self._submit(peer.writer, partial(self._write_frame, peer, _Frame(_Kind.ACCEPT, frame.serial)))

    def _watch(self, receive: _Call) -> None:
        """Has every offer read as it comes, until one matches `receive`, which is from any source."""
        others = [rank for rank in range(self._comm.ranks) if rank != self._comm.rank]
        pause = _SHORTEST_PAUSE
        while receive in self._unmatched_receives:
            if time.monotonic() > receive.called + self._timeout:
                raise Error(f"no rank has sent a message with tag {receive.tag} in {self._timeout:g} s", "timeout")
            if failure := self._comm.failure():
                raise failure
            for rank in others:
                self._learn_of(rank, self._announcements.offers_from(rank))
            time.sleep(pause)
            pause = min(2 * pause, _LONGEST_PAUSE)

    def _learn_of(self, rank: int, offers: int) -> None:
        with self._matching:
            if offers and offers > (peer := self._peer(rank)).offers_announced:
                peer.offers_announced = offers
                self._submit(peer.reader, partial(self._read_frames, peer))

    # The wire. Each peer has one thread that writes, and one that reads and never waits for the writer.

    def _write_frame(self, peer: _Peer, frame: _Frame) -> None:
        peer.outward.comm.send(_FRAME.pack(*frame), peer.outward.rank)

    def _write_data(self, peer: _Peer, serial: int, send: _Call) -> None:
        data = as_bytes(read(send.tensor))
        self._write_frame(peer, _Frame(_Kind.DATA, serial))
        peer.outward.comm.send(data, peer.outward.rank)
        self._end(send, self._comm.rank)

    def _read_frames(self, peer: _Peer) -> None:
        while self._is_owed_a_frame(peer):
            self._read_frame(peer)

    def _is_owed_a_frame(self, peer: _Peer) -> bool:
        with self._matching:
            is_awaited = any(receive.peer == peer.rank for receive in self._unmatched_receives)
            return is_awaited or peer.offers_read < peer.offers_announced or bool(peer.offered or peer.accepted)

    def _read_frame(self, peer: _Peer) -> None:
        packed = bytearray(_FRAME.size)
        peer.inward.comm.recv(packed, peer.inward.rank)
        frame = _Frame(*_FRAME.unpack(packed))
        match frame.kind:
            case _Kind.OFFER:
                peer.offers_read += 1
                self._consider(_Offer(peer, frame))
            case _Kind.ACCEPT:
                with self._matching:
                    send = peer.offered.pop(frame.serial)
                self._submit(peer.writer, partial(self._write_data, peer, frame.serial, send))
            case _Kind.DATA:
                with self._matching:
                    receive, offer = peer.accepted.pop(frame.serial)
                self._read_data(peer, receive.tensor, offer.elements)
                self._end(receive, peer.rank)

    def _read_data(self, peer: _Peer, tensor: torch.Tensor, elements: int) -> None:
        """Replaces the first `elements` of `tensor`."""
        numbers = write_target(tensor) if elements == tensor.numel() else read(tensor)
        peer.inward.comm.recv(as_bytes(numbers)[: elements * tensor.itemsize], peer.inward.rank)
        write(tensor, numbers)

    def _peer(self, rank: int) -> _Peer:
        if rank not in self._peers:
            if rank == self._comm.rank:
                # The engine takes a send to oneself only together with its receive.
                sender, receiver = Communicator.local(2, timeout=self._timeout, interrupt=self._has_failed)
                self._peers[rank] = _Peer(rank, outward=_End(sender, 1), inward=_End(receiver, 0))
            else:
                self._peers[rank] = _Peer(rank, outward=_End(self._comm, rank), inward=_End(self._comm, rank))
        return self._peers[rank]

    # Beginnings and ends. A failure of any job is the whole group's.

    def _submit(self, worker: Worker, job: Job) -> None:
        def run() -> None:
            try:
                job()
            except Exception as error:  # noqa: BLE001
                self._fail(error)

        worker.submit(run)

    def _begin(self, call: _Call) -> bool:
        """Counts `call` as waiting, or ends it if the group has failed."""
        if self._failure is None:
            self._unended.add(call)
            return True
        call.outcome.set_exception(self._failure)
        return False

    def _end(self, call: _Call, source: int) -> None:
        with self._matching:
            if call not in self._unended:
                return
            self._unended.remove(call)
        call.outcome.set_result(source)

    def _has_failed(self) -> bool:
        return self._comm.failure() is not None

    def _fail(self, error: Exception) -> None:
        with self._matching:
            if self._failure is not None:
                return
            cause = self._comm.failure() or error
            explained = translate(cause, self._global_ranks) if isinstance(cause, Error) else cause
            failure = dist.DistBackendError(f"a send or a receive failed: {explained}")
            failure.__cause__ = cause
            self._failure = failure
            self._unmatched_receives.clear()
            unended = list(self._unended)
            self._unended.clear()
        self._comm.abort(str(explained))
        for call in unended:
            call.outcome.set_exception(failure)


def _matches(receive: _Call, offer: _Offer) -> bool:
    return receive.tag == offer.frame.tag and receive.peer in (None, offer.peer.rank)


def _dtype_name(tensor: torch.Tensor) -> bytes:
    return str(tensor.dtype).removeprefix("torch.").encode()
