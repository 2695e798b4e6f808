"""What a communicator's calls have cost."""

from __future__ import annotations


class CallStats:
    """The calls of one operation with one label."""

    __module__ = "nccl_stub"

    operation: str
    """The operation's name. Calls on values count as "all_reduce", and those on objects as their `_bytes` twins."""
    label: str
    """The label, or ""."""
    calls: int
    bytes: int
    """The total length of each call's longer array. For unknown lengths, it is what this rank gave and got."""
    waiting: float
    """The seconds in which no data moved, because a peer was not ready."""
    moving: float
    """The rest of the calls' seconds. The time of many small calls is estimated from a sample."""

    def __init__(self, _fields: tuple[str, str, int, int, float, float]) -> None:
        self.operation, self.label, self.calls, self.bytes, self.waiting, self.moving = _fields

    def __repr__(self) -> str:
        return f"CallStats({', '.join(f'{name}={value!r}' for name, value in vars(self).items())})"


class Stats:
    """One rank's account of its calls so far, from `Communicator.stats`. It prints as a table, and can be pickled."""

    __module__ = "nccl_stub"

    rank: int
    """The rank whose account this is."""
    rows: list[CallStats]
    """A row for each operation and label that has been used."""
    waited_for: list[float]
    """For each rank, the seconds that this one has waited for it, directly or behind another.

    This rank's own entry is the longest that any peer has waited for it. Peers report that with later calls."""

    def __init__(
        self, rank: int, rows: list[CallStats], waited_for: list[float], _slowest: tuple[int, float] | None, _table: str
    ) -> None:
        self.rank = rank
        self.rows = rows
        self.waited_for = waited_for
        self._slowest = _slowest
        self._table = _table

    def slowest(self) -> tuple[int, float] | None:
        """The rank that is waited for the longest, which may be this one, and for how many seconds."""
        return self._slowest

    def __repr__(self) -> str:
        return self._table
