"""What a trainer needs to know of all ranks' rows and settings together."""

from __future__ import annotations

from . import _native
from ._errors import InvalidArgumentError

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any


class WholeTable:
    """The communicator's statistics. Columns are lists, or anything on the host that NumPy can read as numbers."""

    _native: _native.Communicator

    def agree(self, name: str, value: object) -> None:
        """Returns if every rank gives the same `name` and an equal `value`.

        Otherwise the communicator fails with a mismatch that shows the name, the values and their ranks. The order of
        a dict or a set does not matter, NaN equals NaN, and lists, tuples and arrays are compared by their items.
        Other objects are compared by the state that pickle would save. Only a hash is sent unless the ranks differ.
        """
        from ._canonical import text_of

        _native.agree(self._native, name, text_of(value))

    def quantiles(self, values: Any, fractions: Any, weights: Any = None) -> Any:
        """For each of `fractions`, the least of all ranks' `values` with that share of the weight at or below it.

        This is NumPy's `inverted_cdf`, as a list of floats, or as one float for one fraction. NaN is left out, and
        with no rows left the result is NaN. It does not depend on the sharding, and no rank gathers the rows.
        A bad weight or fraction on any rank is refused on all.
        """
        found = _native.quantiles(self._native, _column("values", values), _listed(fractions), _weights(weights))
        return found[0] if _is_number(fractions) else found

    def column_quantiles(self, table: Any, fractions: Any, weights: Any = None) -> list[Any]:
        """The `quantiles` of each column of a 2-D array, a data frame or a list of rows, in the rounds of one."""
        found = _native.column_quantiles(self._native, _columns(table), _listed(fractions), _weights(weights))
        return [each[0] for each in found] if _is_number(fractions) else found

    def group_quantiles(self, values: Any, groups: Any, count: int, fractions: Any, weights: Any = None) -> list[Any]:
        """The `quantiles` of each of `count` groups, in the rounds of one. `groups` has each row's, from 0.

        `fractions` may also be a list for each group. Of `n` rows with no weights, the fraction `(k + 0.5) / n` gives
        the one that has `k` before it in sorted order.
        """
        if count < 0:
            raise InvalidArgumentError(f"group_quantiles: the count is {count}: expected 0 or more")
        if _is_number(fractions) or all(map(_is_number, fractions)):
            lists = [_listed(fractions)] * count
        else:
            lists = [_listed(each) for each in fractions]
        if len(lists) != count:
            raise InvalidArgumentError(f"group_quantiles: there are {len(lists)} lists of fractions for {count} groups")
        columns = _column("values", values), _column("groups", groups)
        found = _native.group_quantiles(self._native, *columns, lists, _weights(weights))
        return [each[0] for each in found] if _is_number(fractions) else found

    def roc_auc(self, scores: Any, labels: Any, weights: Any = None) -> float:
        """The exact area under the ROC curve of all ranks' rows, with ties counted as half.

        A label is True or 1 for a positive row, and False, 0 or -1 for a negative one. Other labels and NaN scores are
        refused on all ranks. With only one class the result is NaN. It does not depend on the sharding, and no rank
        gathers the rows.
        """
        return _native.roc_auc(self._native, _column("scores", scores), _column("labels", labels), _weights(weights))

    def all_gather_arrays(self, array: Any) -> list[Any]:
        """Returns every rank's NumPy `array`, in rank order. Only their first dimensions may differ."""
        own = self._agree_on_rows("all_gather_arrays", array)
        return [_like(own, data) for data in self._native.all_gather_bytes(own.tobytes())]

    def gather_arrays(self, array: Any, root: int = 0) -> list[Any] | None:
        """Like `all_gather_arrays`, with the result at `root` and None elsewhere."""
        own = self._agree_on_rows("gather_arrays", array)
        gathered = self._native.gather_bytes(own.tobytes(), root)
        return None if gathered is None else [_like(own, data) for data in gathered]

    def _agree_on_rows(self, method: str, array: Any) -> Any:
        import numpy

        own = numpy.asarray(array)
        if own.dtype.hasobject or isinstance(array, numpy.ma.MaskedArray):
            raise TypeError(f"{method}: the array holds objects or a mask: use the method for objects")
        if own.ndim == 0 or 0 in (own.itemsize, *own.shape[1:]):
            raise InvalidArgumentError(f"{method}: the array has the shape {own.shape}: expected rows of some size")
        _native.agree(self._native, f"the rows of {method}", f"{own.dtype} of shape {own.shape[1:]}")
        return own


def _like(array: Any, data: bytes) -> Any:
    import numpy

    return numpy.frombuffer(bytearray(data), array.dtype).reshape(-1, *array.shape[1:])


def _is_number(value: Any) -> bool:
    return not hasattr(value, "__iter__") or getattr(value, "shape", None) == ()


def _listed(fractions: Any) -> list[float]:
    return [fractions] if _is_number(fractions) else list(fractions)


def _weights(weights: Any) -> bytes | None:
    return None if weights is None else _column("weights", weights)


def _column(role: str, column: Any) -> bytes:
    """The bytes of `column` as float64."""
    import array

    if isinstance(column, list | tuple | range | array.array):
        return array.array("d", (float("nan") if value is None else value for value in column)).tobytes()
    return bytes(_numbers(role, column, 1).astype("float64", copy=False).tobytes())


def _columns(table: Any) -> list[bytes]:
    if isinstance(table, list | tuple):
        if len(set(map(len, table))) > 1:
            raise InvalidArgumentError("the rows of the table have different lengths")
        return [_column("table", column) for column in zip(*table, strict=True)]
    if getattr(table, "shape", None) == (0,):
        return []
    if hasattr(table, "iloc") and table.ndim == 2:
        # A frame of mixed types would first become one array of objects.
        return [_column("table", column) for _, column in table.items()]
    return [_column("table", column) for column in _numbers("table", table, 2).T]


def _numbers(role: str, given: Any, dimensions: int) -> Any:
    """`given` as a NumPy array, with NaN for what is masked or missing."""
    import numpy

    if isinstance(given, numpy.ma.MaskedArray):
        given = numpy.ma.filled(given.astype("float64"), numpy.nan)
    numbers = numpy.asarray(given)
    if numbers.dtype == object and hasattr(given, "iloc"):
        numbers = given.to_numpy(dtype="float64", na_value=numpy.nan)
    if numbers.dtype.kind in "cmMSU":
        raise TypeError(f"the {role} argument holds {numbers.dtype}: expected real numbers")
    if numbers.ndim != dimensions:
        advice = ": for a table, use column_quantiles" if role == "values" and numbers.ndim == 2 else ""
        raise InvalidArgumentError(f"the {role} argument has {numbers.ndim} dimensions, not {dimensions}{advice}")
    return numbers
