"""Makes a communicator LightGBM's network."""

import ctypes
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from .. import _native
from .._communicator import Communicator
from .._errors import Error, describe
from . import private
from .library import call

# `std::__throw_runtime_error(const char*)`, in libstdc++ and in libc++.
_THROW_SYMBOLS = ("_ZSt21__throw_runtime_errorPKc", "_ZNSt3__121__throw_runtime_errorEPKc")


@dataclass
class Traffic:
    """What crossed the network. It is known when the block has ended."""

    has_histograms: bool = False


@contextmanager
def attached(comm: Communicator, usual_causes: str, *notes: str) -> Iterator[Traffic]:
    """Has LightGBM use `comm` on this thread during the block.

    An exception aborts the communicator, and the error for a mismatch also gives its `usual_causes`.
    """
    traffic = Traffic()
    callbacks = _native.attach_lightgbm(comm._native, _find_throw())
    try:
        try:
            call("NetworkInitWithFunctions", comm.ranks, comm.rank, *map(ctypes.c_void_p, callbacks))
            yield traffic
        finally:
            call("NetworkFree")
            # If a callback failed, this raises the cause in place of LightGBM's account of it.
            traffic.has_histograms = _native.detach_lightgbm()
    except BaseException as error:
        comm.abort(describe(error))
        if isinstance(error, Error) and error.kind in ("mismatch", "rank_left"):
            error.args = (f"{error}. {usual_causes}",)
            for note in notes:
                error.add_note(note)
        raise


def _find_throw() -> int:
    library = private.library()
    for symbol in _THROW_SYMBOLS:
        if hasattr(library, symbol):
            return ctypes.cast(getattr(library, symbol), ctypes.c_void_p).value or 0
    raise Error("this LightGBM links neither libstdc++ nor libc++, so a lost peer could not stop it", "unavailable")
