"""The operations on arrays, written once for a communicator and for a group."""

from __future__ import annotations

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Iterable

    from ._types import Array, Op


class Collectives:
    """Operations on C-contiguous arrays, which are used in place as flat runs of elements.

    Every rank makes the same collectives in the same order.
    """

    _submit: Callable[..., None]

    def all_reduce(self, send: Array, recv: Array, op: Op = "sum") -> None:
        """Reduces every rank's `send`, element by element, into every rank's `recv` of the same length."""
        self._submit("all_reduce", send, recv, op)

    def all_reduce_in_place(self, buffer: Array, op: Op = "sum") -> None:
        """`all_reduce`, with the result in place of the input."""
        self._submit("all_reduce_in_place", buffer, op)

    def reduce(self, send: Array, recv: Array | None, op: Op = "sum", root: int = 0) -> None:
        """Reduces every rank's `send` into `recv` at `root`. Elsewhere `recv` may be None."""
        self._submit("reduce", send, recv, op, root)

    def reduce_in_place(self, buffer: Array, op: Op = "sum", root: int = 0) -> None:
        """`reduce`, with the result in place of the root's input."""
        self._submit("reduce_in_place", buffer, op, root)

    def scan(self, send: Array, recv: Array, op: Op = "sum") -> None:
        """Reduces the `send` of this rank and of all lower ones, element by element, into `recv`."""
        self._submit("scan", send, recv, op)

    def scan_in_place(self, buffer: Array, op: Op = "sum") -> None:
        """`scan`, with the result in place of the input."""
        self._submit("scan_in_place", buffer, op)

    def exclusive_scan(self, send: Array, recv: Array, op: Op = "sum") -> None:
        """`scan` of the lower ranks alone. Rank 0 gets the operator's identity: zeros for a sum."""
        self._submit("exclusive_scan", send, recv, op)

    def exclusive_scan_in_place(self, buffer: Array, op: Op = "sum") -> None:
        """`exclusive_scan`, with the result in place of the input."""
        self._submit("exclusive_scan_in_place", buffer, op)

    def broadcast(self, send: Array | None, recv: Array, root: int = 0) -> None:
        """Copies `send` at `root` to every rank's `recv`. Elsewhere `send` may be None."""
        self._submit("broadcast", send, recv, root)

    def broadcast_in_place(self, buffer: Array, root: int = 0) -> None:
        """Copies `buffer` at `root` to every other rank's."""
        self._submit("broadcast_in_place", buffer, root)

    def all_gather(self, send: Array, recv: Array) -> None:
        """Puts every rank's `send` end to end, in rank order, in every rank's `recv`."""
        self._submit("all_gather", send, recv)

    def all_gather_in_place(self, buffer: Array) -> None:
        """`all_gather`, where `buffer` has a block for each rank and holds this rank's already."""
        self._submit("all_gather_in_place", buffer)

    def reduce_scatter(self, send: Array, recv: Array, op: Op = "sum") -> None:
        """Reduces every rank's `send`, which has a block for each rank, and gives each rank its block in `recv`."""
        self._submit("reduce_scatter", send, recv, op)

    def reduce_scatter_in_place(self, buffer: Array, op: Op = "sum") -> None:
        """`reduce_scatter`, with the result in place of this rank's own block."""
        self._submit("reduce_scatter_in_place", buffer, op)

    def all_to_all(self, send: Array, recv: Array) -> None:
        """Sends each rank its block of `send`, and receives each rank's into that rank's block of `recv`."""
        self._submit("all_to_all", send, recv)

    def all_to_all_in_place(self, buffer: Array) -> None:
        """`all_to_all`, with each block received in place of the one sent."""
        self._submit("all_to_all_in_place", buffer)

    def gather(self, send: Array, recv: Array | None, root: int = 0) -> None:
        """Puts every rank's `send` end to end in `recv` at `root`. Elsewhere `recv` may be None."""
        self._submit("gather", send, recv, root)

    def gather_in_place(self, buffer: Array, root: int = 0) -> None:
        """`gather`, where every rank's `buffer` has a block for each rank and holds its own already."""
        self._submit("gather_in_place", buffer, root)

    def scatter(self, send: Array | None, recv: Array, root: int = 0) -> None:
        """Gives each rank its block of `send` at `root`. Elsewhere `send` may be None."""
        self._submit("scatter", send, recv, root)

    def scatter_in_place(self, buffer: Array, root: int = 0) -> None:
        """`scatter`, where every rank's `buffer` has a block for each rank and receives its own."""
        self._submit("scatter_in_place", buffer, root)

    def all_gather_v(self, send: Array, recv: Array, counts: Iterable[int]) -> None:
        """`all_gather` of uneven blocks: rank `r` sends `counts[r]` elements."""
        self._submit("all_gather_v", send, recv, counts)

    def all_gather_v_in_place(self, buffer: Array, counts: Iterable[int]) -> None:
        """`all_gather_v`, where `buffer` holds this rank's block already."""
        self._submit("all_gather_v_in_place", buffer, counts)

    def reduce_scatter_v(self, send: Array, recv: Array, counts: Iterable[int], op: Op = "sum") -> None:
        """`reduce_scatter` of uneven blocks: rank `r` receives `counts[r]` elements."""
        self._submit("reduce_scatter_v", send, recv, counts, op)

    def reduce_scatter_v_in_place(self, buffer: Array, counts: Iterable[int], op: Op = "sum") -> None:
        """`reduce_scatter_v`, with the result in place of this rank's own block."""
        self._submit("reduce_scatter_v_in_place", buffer, counts, op)

    def all_to_all_v(
        self,
        send: Array,
        send_counts: Iterable[int],
        send_displacements: Iterable[int],
        recv: Array,
        recv_counts: Iterable[int],
        recv_displacements: Iterable[int],
    ) -> None:
        """`all_to_all` of uneven blocks. Each side lists each rank's count and displacement, in elements."""
        self._submit("all_to_all_v", send, send_counts, send_displacements, recv, recv_counts, recv_displacements)

    def send(self, buffer: Array, peer: int) -> None:
        """Sends `buffer` to `peer`, which must `recv` the same count and type.

        This may wait until the peer receives, so ranks that send to each other do it in a group.
        """
        self._submit("send", buffer, peer)

    def recv(self, buffer: Array, peer: int) -> None:
        """Receives into `buffer` what `peer` sends."""
        self._submit("recv", buffer, peer)
