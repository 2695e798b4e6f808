"""One collective API that uses NCCL where it works and a fast CPU engine everywhere else, and never hangs."""

import os

from . import _native
from ._batch import Batch
from ._communicator import Communicator
from ._errors import Error, InvalidArgumentError
from ._fixed_point import FixedPoint
from ._group import Group, Request
from ._id import UniqueId
from ._native import SharedBuffer
from ._stats import CallStats, Stats

__all__ = [
    "Batch",
    "CallStats",
    "Communicator",
    "Error",
    "FixedPoint",
    "Group",
    "InvalidArgumentError",
    "Request",
    "SharedBuffer",
    "Stats",
    "UniqueId",
    "dropin_path",
    "local_rank",
]
__version__: str = _native.VERSION


def local_rank() -> int | None:
    """This process's rank among those that its launcher started on this host, or None if no launcher says.

    It is the usual choice of `device`.
    """
    return _native.local_rank()


def dropin_path() -> str:
    """The path of the wheel's `libnccl.so.2`, which is NCCL with checks where that works, and the CPU engine elsewhere.

    Its folder also has the headers and the files for CMake and pkg-config. It is off the library path, so nothing
    loads it unless it is told to.
    """
    path = os.path.join(os.path.dirname(os.path.abspath(__file__)), "lib", "libnccl.so.2")
    if not os.path.exists(path):
        raise Error(f"there is no {path}: only Linux wheels carry the drop-in", "unavailable")
    return path
