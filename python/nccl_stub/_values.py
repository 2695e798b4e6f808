"""Turns Python's numbers and byte strings into what the native calls take."""

from __future__ import annotations

from . import _native
from ._errors import InvalidArgumentError

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterable
    from typing import Any

    from ._types import Op


def all_reduce_value(comm: _native.Communicator, value: Any, op: Op) -> Any:
    """Reduces one Python number from each rank, in a single collective."""
    number = _as_number(value)

    def reduce(code: Any, *numbers: Any) -> list[Any]:
        buffer = memoryview(bytearray(8 * len(numbers))).cast(code)
        for index, each in enumerate(numbers):
            buffer[index] = each
        comm.run("all_reduce_in_place", buffer, op)
        return buffer.tolist()

    name = op.strip().lower() if isinstance(op, str) else op
    if name == "avg":
        return reduce("d", number)[0]
    if not isinstance(number, float) and not -(2**63) <= number < 2**63:
        raise InvalidArgumentError(f"all_reduce_value: {number} is out of range: expected a signed 64-bit integer")
    if name == "prod" and not isinstance(number, float):
        return type(number)(_exact_product(comm, number))
    if name != "sum":
        return type(number)(reduce("d" if isinstance(number, float) else "q", number)[0])
    # An integer goes in halves, whose sums are exact as floats. So it cannot wrap, and a rank whose empty shard
    # sums to 0 pairs with the ranks that have floats.
    parts = (number, 1, 0, 0) if isinstance(number, float) else (-0.0, 0, *divmod(number, 2**32))
    real, floats, high, low = reduce("d", *parts)
    whole = int(high) * 2**32 + int(low)
    return whole if not floats else real + whole if whole else real


def _exact_product(comm: _native.Communicator, factor: int) -> int:
    from math import prod

    factors = memoryview(bytearray(8 * comm.ranks)).cast("q")
    factors[comm.rank] = factor
    comm.run("all_gather_in_place", factors)
    return prod(factors)


def _as_number(value: Any) -> bool | int | float:
    # NumPy's scalars, and arrays and tensors with no dimensions.
    number = value.item() if getattr(value, "shape", None) == () else value
    for kind in (bool, int, float):
        if isinstance(number, kind):
            return kind(number)
    raise TypeError(f"all_reduce_value: the value is of type {type(value).__name__}: expected one number")


def as_bytes(data: Any) -> bytes:
    # bytes() alone would turn a number into that many zeros.
    return data if isinstance(data, bytes) else bytes(memoryview(data))


def as_blocks(blocks: Iterable[Any], ranks: int) -> list[bytes]:
    """The byte strings of an iterable that should have one for each rank, and that may never end."""
    taken = [as_bytes(block) for _, block in zip(range(ranks + 1), blocks, strict=False)]
    if len(taken) > ranks:
        raise InvalidArgumentError(f"there are more than {ranks} blocks: expected {ranks}, one for each rank")
    return taken
