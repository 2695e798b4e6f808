"""Runs unmodified LightGBM over a communicator, with no machine list or ports."""

import ctypes
import hashlib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import lightgbm

from . import _native
from ._communicator import Communicator
from ._errors import Error, InvalidArgumentError, describe

__all__ = ["network", "train"]

_LEARNER_NAMES = ("tree_learner", "tree", "tree_type", "tree_learner_type")
_MACHINE_LIST_NAMES = ("machines", "workers", "nodes")
# `std::__throw_runtime_error(const char*)`, in libstdc++ and in libc++.
_THROW_SYMBOLS = ("_ZSt21__throw_runtime_errorPKc", "_ZNSt3__121__throw_runtime_errorEPKc")
_USUAL_CAUSES = (
    "Every rank must give LightGBM the same parameters and columns, construct its Dataset over the communicator, "
    "and stop early only on a validation set that is the same on all."
)


def train(
    comm: Communicator, params: Mapping[str, Any], train_set: lightgbm.Dataset, *args: Any, **kwargs: Any
) -> lightgbm.Booster:
    """`lightgbm.train`, where each rank has its own rows in `train_set`. Every rank gets the same model.

    `tree_learner` is "data" unless `params` says "voting". Leave `train_set` unconstructed, so that the ranks
    agree on its bins. If the ranks' trees differ in the end, this raises on all.
    """
    for name in _MACHINE_LIST_NAMES:
        if params.get(name) is not None:
            raise InvalidArgumentError(f"the parameter {name!r} would open LightGBM's own sockets: leave it out")
    learner = next((params[name] for name in _LEARNER_NAMES if params.get(name) is not None), "data")
    own = {name: value for name, value in params.items() if name not in (*_LEARNER_NAMES, "num_machine")}
    with network(comm, learner) as distributed:
        booster = lightgbm.train(own | distributed, train_set, *args, **kwargs)
        _check_agreement(comm, booster)
    return booster


@contextmanager
def network(comm: Communicator, tree_learner: str = "data") -> Iterator[dict[str, Any]]:
    """Makes `comm` the network of whatever LightGBM does on this thread, and gives the parameters that use it.

    Construct the Dataset and train inside the block. A lost peer ends it with an `nccl_stub.Error`.
    Any other exception aborts the communicator, so that the peers do not wait.
    """
    learner = str(tree_learner).strip().lower().removesuffix("_parallel")
    if learner == "feature":
        raise InvalidArgumentError(
            'LightGBM allows tree_learner="feature" only in its command-line program, on any network: '
            'use "data", or "voting" for a wide table'
        )
    if learner not in ("data", "voting"):
        raise InvalidArgumentError(f'tree_learner={tree_learner!r} is not distributed: expected "data" or "voting"')
    library = vars(lightgbm.basic)["_LIB"]
    callbacks = _native.attach_lightgbm(comm._native, _find_throw(library))
    try:
        try:
            if library.LGBM_NetworkInitWithFunctions(comm.ranks, comm.rank, *map(ctypes.c_void_p, callbacks)) != 0:
                raise lightgbm.basic.LightGBMError(library.LGBM_GetLastError().decode())
            yield {"tree_learner": learner, "num_machines": comm.ranks}
        finally:
            library.LGBM_NetworkFree()
            # If a callback failed, this raises the cause in place of LightGBM's account of it.
            _native.detach_lightgbm()
    except BaseException as error:
        comm.abort(describe(error))
        if isinstance(error, Error) and error.kind in ("mismatch", "rank_left"):
            error.add_note(_USUAL_CAUSES)
        raise


def _find_throw(library: ctypes.CDLL) -> int:
    for symbol in _THROW_SYMBOLS:
        if hasattr(library, symbol):
            return ctypes.cast(getattr(library, symbol), ctypes.c_void_p).value or 0
    raise Error("this LightGBM links neither libstdc++ nor libc++, so a lost peer could not stop it", "unavailable")


def _check_agreement(comm: Communicator, booster: lightgbm.Booster) -> None:
    # What stands around the trees, such as the number of threads, may differ.
    trees = booster.model_to_string().partition("\nTree=")[2].partition("\nend of trees")[0]
    # In voting mode each rank notes its own rows' mean at the root, which no prediction uses.
    lines = (line for line in trees.splitlines() if not line.startswith("internal_value="))
    digests = comm.all_gather_bytes(hashlib.sha256("\n".join(lines).encode()).digest())
    for rank, digest in enumerate(digests):
        if digest != digests[0]:
            raise Error(f"ranks disagree: rank {rank} grew other trees than rank 0", "mismatch", rank)
