"""Presents PyTorch's tensors and operators as the engine takes them, copying only what it cannot use in place."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.distributed import ReduceOp

from .._types import Op

_OPERATORS: dict[str, Op] = {
    "SUM": "sum",
    "AVG": "avg",
    "PRODUCT": "prod",
    "MIN": "min",
    "MAX": "max",
    "BAND": "bit_and",
    "BOR": "bit_or",
    "BXOR": "bit_xor",
}
_BY_HASH = {hash(ReduceOp(getattr(ReduceOp, name))): op for name, op in _OPERATORS.items()}
# Bools are reduced as bytes, which must stay 0 or 1.
_ON_BOOLS: dict[Op, Op] = {"sum": "max", "prod": "min"}
_INTEGERS = [f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)]
_FLOATS = ["float16", "bfloat16", "float32", "float64"]
_NUMBERS = {getattr(torch, name) for name in _INTEGERS + _FLOATS}


def check(*tensors: Tensor, layout: torch.layout = torch.strided) -> None:
    """Refuses tensors that the backend cannot carry, or that differ in type."""
    for tensor in tensors:
        if not tensor.is_cpu:
            raise NotImplementedError(
                f"nccl_stub carries CPU tensors, and this one is on {tensor.device}: use another group for it, "
                'or "cpu:nccl_stub,cuda:nccl" with PyTorch 2.14 or later'
            )
        if tensor.layout is not layout or tensor.is_quantized or tensor.is_nested:
            kind = "quantized" if tensor.is_quantized else "nested" if tensor.is_nested else tensor.layout
            raise NotImplementedError(
                f"nccl_stub carries dense tensors, and all-reduces sparse_coo ones: this is {kind}"
            )
        if tensor.dtype is not tensors[0].dtype:
            raise ValueError(f"the tensors must have one type, but have {tensors[0].dtype} and {tensor.dtype}")


def is_plain(tensor: Tensor) -> bool:
    """Whether the engine takes `tensor` as it is, so that it needs neither `check`, `read` nor `write`."""
    return (
        type(tensor) is Tensor
        and tensor.dtype in _NUMBERS
        and tensor.is_cpu
        and tensor.layout is torch.strided
        and not (tensor.requires_grad or tensor.is_nested or tensor.is_neg())
        and tensor.is_contiguous()
    )


def operator(reduce_op: ReduceOp, dtype: torch.dtype) -> Op:
    """The operator that has the effect of `reduce_op` on what `read` makes of a tensor of `dtype`."""
    # A `ReduceOp`'s hash is its number, and is much quicker to get than `reduce_op.op`.
    op = _BY_HASH.get(hash(reduce_op))
    if op is None:
        raise NotImplementedError(f"nccl_stub has no {reduce_op.op.name}: expected one of {', '.join(_OPERATORS)}")
    if dtype in _NUMBERS or (dtype.is_complex and op in ("sum", "avg")):
        return op
    if dtype is torch.bool and op != "avg":
        return _ON_BOOLS.get(op, op)
    raise ValueError(f"nccl_stub cannot reduce {dtype} with {reduce_op.op.name}")


def read(tensor: Tensor) -> Tensor:
    """The elements of `tensor` as contiguous numbers: in its own memory if they lie so there, or else a copy."""
    if _is_usable(tensor):
        return _as_numbers(tensor)
    with torch.inference_mode():
        return _as_numbers(_empty_like(tensor).copy_(tensor))


def read_apart(tensor: Tensor, target: Tensor) -> Tensor:
    """Like `read`, but in memory apart from `target`'s. PyTorch lets an input be a view of the output."""
    source = read(tensor)
    start = source.data_ptr()
    target_start = target.data_ptr()
    return source.clone() if start < target_start + target.nbytes and target_start < start + source.nbytes else source


def write_target(tensor: Tensor) -> Tensor:
    """Like `read`, but with undefined values, for a tensor whose elements will all be replaced."""
    return _as_numbers(tensor if _is_usable(tensor) else _empty_like(tensor))


def write(tensor: Tensor, numbers: Tensor) -> None:
    """Makes `tensor` hold `numbers`, unless they are in its memory already."""
    if numbers is tensor or tensor.numel() == 0 or (_is_usable(tensor) and numbers.data_ptr() == tensor.data_ptr()):
        return
    # In this mode any tensor may be written, whether it is a parameter or was made for inference.
    with torch.inference_mode():
        tensor.copy_(numbers.view(-1).view(tensor.dtype).view(tensor.shape))


def lengths(tensors: Sequence[Tensor]) -> list[int]:
    """How many numbers `read` makes of each tensor."""
    dtype = tensors[0].dtype
    each = 1 if dtype in _NUMBERS else 2 if dtype.is_complex else dtype.itemsize
    return [tensor.numel() * each for tensor in tensors]


def read_all(tensors: Sequence[Tensor]) -> Tensor:
    """A copy of `tensors` end to end."""
    return torch.cat([read(tensor).view(-1) for tensor in tensors])


def write_all(tensors: Sequence[Tensor], numbers: Tensor) -> None:
    """Undoes `read_all`."""
    for tensor, part in zip(tensors, numbers.split(lengths(tensors)), strict=True):
        write(tensor, part)


def as_bytes(tensor: Tensor) -> Tensor:
    """The bytes of a contiguous tensor."""
    # An axis of one element may have any stride, which a view of another type refuses.
    return tensor.as_strided([tensor.numel()], [1]).view(torch.uint8)


def _is_usable(tensor: Tensor) -> bool:
    # A subclass with its own dispatch, such as the result of a functional collective, may have no memory.
    has_memory = type(tensor).__torch_dispatch__ is Tensor.__torch_dispatch__
    return has_memory and tensor.is_contiguous() and not tensor.is_conj() and not tensor.is_neg()


def _empty_like(tensor: Tensor) -> Tensor:
    return torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu")


def _as_numbers(tensor: Tensor) -> Tensor:
    if tensor.requires_grad:
        tensor = tensor.detach()
    if tensor.dtype in _NUMBERS:
        return tensor
    return torch.view_as_real(tensor) if tensor.is_complex() else as_bytes(tensor)
