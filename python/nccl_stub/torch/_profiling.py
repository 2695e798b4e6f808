"""Shows operations in PyTorch's profiler, under the names that Gloo gives its own."""

from collections.abc import Callable

import torch
from torch import Tensor

from ._work import Started, Work

is_profiling: Callable[[], bool] = torch.autograd._profiler_enabled


def profiled(title: str, inputs: list[Tensor], start: Callable[[], Work]) -> Work:
    """Calls `start`, within an event that lasts until its work ends."""
    event = torch.autograd._record_function_with_args_enter(f"nccl_stub:{title}", *inputs)
    ended = torch.futures.Future()
    # The profiler belongs to this thread, and only this operator carries it to the thread that ends the work.
    with torch._C.DisableTorchFunctionSubclass():
        torch.ops.profiler._call_end_callbacks_on_jit_fut(event, ended)
    try:
        work = start()
    except BaseException:
        ended.set_result(None)
        raise
    if isinstance(work, Started):
        # A caller whose wait has returned may stop the profiler, which frees the event.
        work.before_end(lambda: ended.set_result(None))
    else:
        ended.set_result(None)
    return work
