"""Asks a tensor for its DLPack capsule, and chooses the CUDA stream that orders its use."""

import sys
from typing import Any, NamedTuple

_CUDA_DEVICE_TYPES = (2, 13)
# DLPack's names for two choices of stream.
_NO_ORDERING = -1
_LEGACY_STREAM = 1
_PER_THREAD_STREAM = 2


class Exported(NamedTuple):
    """What the native module reads, and keeps while it uses the memory."""

    capsule: object
    # Whether this is a PyTorch or CuPy array: those are mutable, and their current stream is known.
    is_familiar: bool
    stream: int
    stream_owner: object


def export(tensor: Any) -> Exported:
    """Exports `tensor` without a copy."""
    is_torch = _is_instance(tensor, "torch", "Tensor")
    if is_torch:
        torch = sys.modules["torch"]
        if tensor.is_neg():
            raise BufferError("its negation is still pending: call resolve_neg()")
        if type(tensor) is torch.Tensor and tensor.is_cpu and not (tensor.requires_grad or tensor.is_conj()):
            # PyTorch's side of the protocol is Python, and takes longer than a small collective.
            return Exported(torch.to_dlpack(tensor), True, 0, None)
    is_cupy = _is_instance(tensor, "cupy", "ndarray")
    device_type, ordinal = tensor.__dlpack_device__()
    on_device = device_type in _CUDA_DEVICE_TYPES
    stream = 0
    owner = None
    if on_device and is_torch:
        owner = torch.cuda.current_stream(ordinal)
        stream = owner.cuda_stream
    elif on_device and is_cupy:
        owner = sys.modules["cupy"].cuda.get_current_stream(ordinal)
        # On the background thread that number means another stream. The legacy stream is ordered with all threads'
        # streams.
        stream = 0 if owner.ptr == _PER_THREAD_STREAM else owner.ptr
    # Any other library is asked to make the array ready on the legacy stream.
    ordering = {"stream": _LEGACY_STREAM if owner is None else _NO_ORDERING} if on_device else {}
    if on_device and is_torch:
        # PyTorch exports only from the current device.
        with torch.cuda.device(ordinal):
            capsule = _capsule(tensor, ordering)
    else:
        capsule = _capsule(tensor, ordering)
    return Exported(capsule, is_torch or is_cupy, stream, owner)


def _capsule(tensor: Any, ordering: dict[str, int]) -> object:
    try:
        return tensor.__dlpack__(**ordering, max_version=(1, 1), copy=False)
    except TypeError:
        # The protocol's way to find a library that predates DLPack 1.0.
        return tensor.__dlpack__(**ordering)


def _is_instance(tensor: object, library: str, name: str) -> bool:
    return isinstance(tensor, getattr(sys.modules.get(library), name, ()))
