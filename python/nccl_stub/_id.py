"""The 128 bytes by which ranks find each other."""

from __future__ import annotations

from . import _native

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Unpack

    from ._types import Config


class UniqueId:
    """Where one job's ranks meet, and the secret that lets them in.

    One process makes it and hands it to every rank: pickled, as `bytes(id)` or as `str(id)`. That process need
    not be a rank, but must live until all have joined. An id serves one join. Whoever has it can join the job,
    so `repr` does not show it. If its maker or any rank has a token, every rank needs that token too.
    """

    __module__ = "nccl_stub"
    __slots__ = ("_bytes",)

    def __init__(self, **config: Unpack[Config]) -> None:
        """Makes an id, and starts a thread that ends when the ranks have all joined, or at the timeout."""
        self._bytes = _native.new_id(_native.Config(config))

    @classmethod
    def from_bytes(cls, data: bytes) -> UniqueId:
        """The id that `bytes(id)` gave."""
        self = cls.__new__(cls)
        self._bytes = _native.check_id(bytes(memoryview(data)))
        return self

    @classmethod
    def parse(cls, text: str) -> UniqueId:
        """The id that `str(id)` gave."""
        return cls.from_bytes(_native.parse_id(text))

    def __bytes__(self) -> bytes:
        return self._bytes

    def __str__(self) -> str:
        return self._bytes.hex()

    def __repr__(self) -> str:
        return "UniqueId(..)"

    def __eq__(self, other: object) -> bool:
        return isinstance(other, UniqueId) and self._bytes == other._bytes

    def __hash__(self) -> int:
        return hash(self._bytes)

    def __reduce__(self) -> tuple[object, ...]:
        return self.from_bytes, (self._bytes,)
