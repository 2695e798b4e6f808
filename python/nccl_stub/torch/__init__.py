"""A torch.distributed backend for CPU tensors. Importing this registers it.

import nccl_stub.torch
torch.distributed.init_process_group("nccl_stub")
"""

import torch.distributed

from . import _version  # noqa: F401 - It refuses an old PyTorch, before the rest can fail on it.
from ._backend import NAME, create

__all__ = ["register"]


def register() -> None:
    """Makes "nccl_stub" known to PyTorch, which calls this through the wheel's entry point. It may be repeated."""
    torch.distributed.Backend.register_backend(NAME, create, extended_api=True, devices=["cpu"])


register()
