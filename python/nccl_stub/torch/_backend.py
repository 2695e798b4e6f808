"""The two classes through which PyTorch can call a backend that is written in Python."""

from collections.abc import Callable
from typing import Any

import torch
from torch._C import _distributed_c10d as c10d

from ._membership import Membership
from ._operations import Operations

NAME = "nccl_stub"
_CPU = torch.device("cpu")


def create(options: Any, backend_options: object) -> "ProcessGroup | Backend":
    """Joins the group that PyTorch's `options` describe."""
    # The default group has no list.
    global_ranks = options.global_ranks_in_group or range(options.group_size)
    membership = Membership(options.store, options.group_rank, global_ranks, options.timeout.total_seconds())
    # PyTorch 2.14 began both to take a Backend from Python and to pass the group that it is building.
    # That group is named after its accelerator's backend, if it has one.
    shared = getattr(options, "process_group", None)
    return ProcessGroup(membership) if shared is None or shared.name() == "custom" else Backend(membership)


def _with_short_form(name: str) -> Callable[..., Any]:
    """The method `name`, also in forms such as `group.allreduce(tensor)`. PyTorch expands those, and calls back."""
    ours, base = getattr(Operations, name), getattr(c10d.ProcessGroup, name)

    def method(self: "ProcessGroup", *arguments: Any, **keywords: Any) -> Any:
        has_options = "opts" in keywords or (arguments and hasattr(arguments[-1], "asyncOp"))
        is_full = has_options or (not keywords and all(isinstance(argument, list) for argument in arguments))
        return (ours if is_full else base)(self, *arguments, **keywords)

    return method


class ProcessGroup(Operations, c10d.ProcessGroup):
    """A whole group. PyTorch's functions call it without the dispatcher, and hand its `Work` to the user as it is."""

    def __init__(self, membership: Membership) -> None:
        c10d.ProcessGroup.__init__(self, membership.comm.rank, membership.comm.ranks)
        Operations.__init__(self, membership)
        self._name = self._description = ""

    allreduce = _with_short_form("allreduce")
    reduce = _with_short_form("reduce")
    broadcast = _with_short_form("broadcast")
    allgather = _with_short_form("allgather")
    reduce_scatter = _with_short_form("reduce_scatter")
    gather = _with_short_form("gather")
    scatter = _with_short_form("scatter")
    barrier = _with_short_form("barrier")

    def getBackendName(self) -> str:
        return NAME

    # The base class answers the rest from its backends, and this group has none but itself.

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


class Backend(Operations, c10d.Backend):
    """The CPU's part of a group such as "cpu:nccl_stub,cuda:nccl"."""

    def __init__(self, membership: Membership) -> None:
        c10d.Backend.__init__(self, membership.comm.rank, membership.comm.ranks)
        Operations.__init__(self, membership)

    def getBackendName(self) -> str:
        return NAME
