"""The two classes through which PyTorch can call a backend that is written in Python."""

import os
from collections.abc import Callable
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch._C import _distributed_c10d as c10d

from ._dynamo import uncompiled
from ._membership import Membership
from ._operations import Operations
from ._version import VERSION
from ._work import Work

NAME = "nccl_stub"
_CPU = torch.device("cpu")
# These variables ask for PyTorch's flight recorder and its check for NaNs, which are hooks in the dispatcher.
_HOOK_VARIABLES = ["TORCH_FR_BUFFER_SIZE", "TORCH_NCCL_TRACE_BUFFER_SIZE", "TORCH_DIST_NAN_CHECK"]


def create(options: Any, backend_options: object) -> "ProcessGroup | Backend":
    """Joins the group that PyTorch's `options` describe."""
    # The default group has no list of global ranks.
    global_ranks = options.global_ranks_in_group or range(options.group_size)
    membership = Membership(options.store, options.group_rank, global_ranks, options.timeout.total_seconds())
    return Backend(membership) if _needs_dispatcher(options) else ProcessGroup(membership)


def _needs_dispatcher(options: Any) -> bool:
    """Whether calls must pass through PyTorch's dispatcher, which takes as long as a small collective does."""
    if VERSION < (2, 14):
        return False
    # A group that is shared is named after its accelerator's backend.
    is_shared: bool = options.process_group.name() != "custom"
    is_debugged = c10d.get_debug_level() == c10d.DebugLevel.DETAIL or any(
        os.environ.get(variable, "0") not in ("", "0") for variable in _HOOK_VARIABLES
    )
    # Earlier versions hide most methods of a Backend's Work, which is too high a price for the hooks.
    return is_shared or (is_debugged and VERSION >= (2, 16))


def _with_short_form(name: str, short: Callable[..., Any] | None = None) -> Callable[..., Any]:
    """The method `name`, also in forms such as `group.allreduce(tensor)`, which `short` or else PyTorch expands."""
    full = getattr(Operations, name)
    expand = short or getattr(c10d.ProcessGroup, name)

    def method(self: "ProcessGroup", *arguments: Any, **keywords: Any) -> Any:
        has_options = "opts" in keywords or (arguments and hasattr(arguments[-1], "asyncOp"))
        is_full = has_options or (not keywords and all(isinstance(argument, list) for argument in arguments))
        return (full if is_full else expand)(self, *arguments, **keywords)

    return method


# Before 2.14, PyTorch does not call back when it expands the short forms of these three operations. The group's timeout
# holds for them.


def _reduce(group: Operations, tensor: Tensor, root: int, op: Any = dist.ReduceOp.SUM, timeout: object = None) -> Work:
    options = _rooted_at(root)
    options.reduceOp = op
    return group.reduce([tensor], options)


def _gather(
    group: Operations, output_tensors: list[Tensor], input_tensor: Tensor, root: int, timeout: object = None
) -> Work:
    return group.gather([output_tensors], [input_tensor], _rooted_at(root))


def _scatter(
    group: Operations, output_tensor: Tensor, input_tensors: list[Tensor], root: int, timeout: object = None
) -> Work:
    return group.scatter([output_tensor], [input_tensors], _rooted_at(root))


def _rooted_at(root: int) -> Any:
    options = c10d.ReduceOptions()
    options.rootRank = root
    return options


@uncompiled
class ProcessGroup(Operations, c10d.ProcessGroup):
    """A whole group. PyTorch's functions call it without the dispatcher, and hand its `Work` to the user as it is."""

    def __init__(self, membership: Membership) -> None:
        c10d.ProcessGroup.__init__(self, membership.comm.rank, membership.comm.ranks)
        Operations.__init__(self, membership)
        self._name = self._description = ""
        if VERSION >= (2, 15):
            # PyTorch's C++ looks up a new group's backend, for its name and its timeout.
            self._set_default_backend(self.BackendType.CUSTOM)
            self._register_backend(_CPU, self.BackendType.CUSTOM, Backend(membership))

    allreduce = _with_short_form("allreduce")
    reduce = _with_short_form("reduce", _reduce)
    broadcast = _with_short_form("broadcast")
    allgather = _with_short_form("allgather")
    reduce_scatter = _with_short_form("reduce_scatter")
    gather = _with_short_form("gather", _gather)
    scatter = _with_short_form("scatter", _scatter)
    barrier = _with_short_form("barrier")

    def getBackendName(self) -> str:
        return NAME

    def split_group(
        self, ranks: list[int], timeout: timedelta, group_name: str, group_desc: str | None, **_: object
    ) -> "ProcessGroup | None":
        store = c10d.PrefixStore(f"{group_name}/", self._membership.store)
        membership = self._membership.split(store, ranks, timeout.total_seconds())
        if membership is None:
            return None
        group = ProcessGroup(membership)
        group.setGroupName(group_name)
        group.setGroupDesc(group_desc or f"{self._description}:split")
        return group

    # The base class answers the rest from its backends, and this group serves as its own.

    def getGroupName(self) -> str:
        return self._name

    def setGroupName(self, name: str) -> None:
        self._name = name

    def getGroupDesc(self) -> str:
        return self._description

    def setGroupDesc(self, description: str) -> None:
        self._description = description

    def get_group_store(self) -> c10d.Store:
        return self._membership.store

    @property
    def _device_types(self) -> list[torch.device]:
        return [_CPU]

    def _get_backend(self, device: torch.device) -> "ProcessGroup":
        if device.type != "cpu":
            raise RuntimeError(f"this {NAME} group has no backend for {device.type} tensors")
        return self


@uncompiled
class Backend(Operations, c10d.Backend):
    """The CPU's part of one of PyTorch's own groups, which calls it through the dispatcher as it does Gloo."""

    def __init__(self, membership: Membership) -> None:
        c10d.Backend.__init__(self, membership.comm.rank, membership.comm.ranks)
        Operations.__init__(self, membership)

    def getBackendName(self) -> str:
        return NAME

    @property
    def options(self) -> c10d.Backend.Options:
        options = c10d.Backend.Options(NAME, timedelta(seconds=self._membership.timeout))
        options.global_ranks_in_group = list(self._membership.global_ranks)
        return options

    def split(self, store: c10d.Store, ranks: list[int], options: c10d.Backend.Options) -> "Backend | None":
        membership = self._membership.split(c10d.PrefixStore("cpu/", store), ranks, options._timeout.total_seconds())
        if membership is not None:
            return Backend(membership)
        # Earlier versions crash when a Backend gives them None.
        if VERSION < (2, 16):
            raise NotImplementedError("leaving a rank out of a shared group's split needs PyTorch 2.16: use new_group")
        return None
