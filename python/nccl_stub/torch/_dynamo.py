"""Keeps `torch.compile` out of the backend, which must look to it like native code."""

from types import FunctionType
from typing import TypeVar

from torch._C._dynamo import eval_frame

T = TypeVar("T")

_SKIP = eval_frame._FrameExecStrategy(eval_frame._FrameAction.SKIP, eval_frame._FrameAction.SKIP)


def uncompiled(cls: type[T]) -> type[T]:
    """Has the effect of `torch.compiler.disable` on each method of `cls`.

    That function itself takes seconds to import Dynamo, and its wrapper slows every call.
    """
    for method in vars(cls).values():
        if isinstance(method, FunctionType):
            # The first stops Dynamo where it traces a caller, and the second where C++ calls the method.
            vars(method)["_torchdynamo_disable"] = True
            eval_frame.set_code_exec_strategy(method.__code__, _SKIP)
    return cls
