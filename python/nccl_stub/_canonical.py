"""Writes values as text, so that equal values have the same text in every process, and unequal values do not.

`repr` leaves out the middle of an array and shows addresses. Pickle's bytes depend on the order of a set, and on
which strings are one object.
"""

import enum
import os
import re
import types
from collections.abc import Mapping
from collections.abc import Set as AbstractSet
from typing import Any

from ._errors import InvalidArgumentError

MAX_DEPTH = 100

_NAMED = (type, types.FunctionType, types.BuiltinFunctionType)


def text_of(value: Any, depth: int = 0) -> str:
    if depth > MAX_DEPTH:
        raise InvalidArgumentError(f"agree: the value holds itself, or is nested more than {MAX_DEPTH} deep")

    def inner(part: Any) -> str:
        return text_of(part, depth + 1)

    match value:
        case None | bool() | enum.Enum() | os.PathLike():
            return repr(value)
        case int():
            return repr(int(value))
        case float():
            return repr(int(value) if value.is_integer() and abs(value) < 1e20 else float(value))
        case str():
            return repr(str(value))
        case bytes() | bytearray():
            return repr(bytes(value))
        case re.Pattern():
            return f"re.compile({value.pattern!r}, {value.flags})"
        case Mapping():
            return "{" + ", ".join(sorted(f"{inner(key)}: {inner(item)}" for key, item in value.items())) + "}"
        case AbstractSet():
            return "{" + ", ".join(sorted(map(inner, value))) + "}" if value else "set()"
        case list() | tuple() | range():
            return "[" + ", ".join(map(inner, value)) + "]"
    if isinstance(value, _NAMED):
        return _name_of(value)
    if hasattr(value, "iloc"):
        # The labels of a pandas table are part of its value, and the layout of its blocks is not.
        return inner({"labels": value.axes, "values": value.to_numpy()})
    if hasattr(value, "tolist"):
        items = value.tolist()
        # NumPy's long double gives itself.
        return repr(value) if type(items) is type(value) else inner(items)
    return _saved_state(value, depth)


def _name_of(function: Any) -> str:
    name = f"{function.__module__}.{function.__qualname__}"
    if isinstance(function, types.FunctionType) and "<" in name:
        raise TypeError(f"agree cannot compare {name}, since a lambda or a local function has no name of its own")
    return name


def _saved_state(value: Any, depth: int) -> str:
    try:
        reduced = value.__reduce_ex__(4)
    except TypeError as error:
        raise TypeError(f"agree cannot compare a value of type {type(value).__name__}: {error}") from None
    if isinstance(reduced, str):
        return reduced
    maker, arguments, *rest = reduced
    state, items, entries = (*rest, None, None, None)[:3]
    # Most objects are made from their class alone, which their name shows already.
    arguments = arguments[1:] if getattr(maker, "__name__", "") == "__newobj__" else arguments
    saved = state, items and list(items), entries and dict(entries)
    parts = [*arguments, *(part for part in saved if part is not None)]
    return f"{type(value).__qualname__}({', '.join(text_of(part, depth + 1) for part in parts)})"
