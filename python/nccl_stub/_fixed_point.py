"""Floats as integers, whose sums are the same in any order."""

from __future__ import annotations

from ._errors import InvalidArgumentError

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any


class FixedPoint:
    """A scale at which floats can be summed as int64 without overflow, from `Communicator.fixed_point`.

    Float sums change with the number of ranks, because the terms are grouped differently. Integer sums do not.
    """

    __module__ = "nccl_stub"

    def __init__(self, _largest: float, _fraction_bits: int) -> None:
        self._largest = _largest
        self._fraction_bits = _fraction_bits

    @property
    def largest(self) -> float:
        """The largest magnitude that any rank declared."""
        return self._largest

    @property
    def fraction_bits(self) -> int:
        """The scale, as a power of two: 1.0 is encoded as `2**fraction_bits`."""
        return self._fraction_bits

    def with_fraction_bits(self, fraction_bits: int) -> FixedPoint:
        """A coarser scale, for results that must not change when rows are added. One that could overflow is refused."""
        if fraction_bits not in range(-1022, self._fraction_bits + 1):
            raise InvalidArgumentError(
                f"{fraction_bits} fraction bits could overflow: expected -1022 to {self._fraction_bits}"
            )
        return FixedPoint(self._largest, int(fraction_bits))

    def encode(self, value: Any) -> Any:
        """A number as an integer, or an array as a NumPy array of int64, rounded toward zero.

        A NaN, or a value beyond `largest`, is refused.
        """
        value = _as_float(value)
        most = abs(value) if isinstance(value, float) else abs(value).max(initial=0.0)
        if not most <= self._largest:
            raise InvalidArgumentError(f"{most} could overflow a fixed point for values up to {self._largest}")
        scaled = value * 2.0**self._fraction_bits
        return int(scaled) if isinstance(value, float) else scaled.astype("int64")

    def decode(self, sum: Any) -> Any:
        """The float that an integer stands for, or the floats that an array does."""
        return _as_float(sum) * 2.0**-self._fraction_bits

    def __repr__(self) -> str:
        return f"FixedPoint(largest={self._largest}, fraction_bits={self._fraction_bits})"


def _as_float(value: Any) -> Any:
    if isinstance(value, int | float):
        return float(value)
    import numpy

    return numpy.asarray(value, dtype="float64")[()]
