"""Reads the name of a data type as NumPy, PyTorch or Python spells it."""

_WHOLE_NAMES = {"float": "f64", "int": "i64", "float8_e4m3fn": "f8e4m3", "float8_e5m2": "f8e5m2"}


def name_of(dtype: object) -> str:
    """This package's name for `dtype`. An unknown type is left for the native module to refuse."""
    name = str(getattr(dtype, "__name__", dtype)).strip().lower().removeprefix("torch.")
    return _WHOLE_NAMES.get(name) or name.replace("float", "f").replace("uint", "u").replace("int", "i")
