"""The all-reduce of sparse tensors, such as the gradients of `Embedding(sparse=True)`."""

import torch
from torch import Tensor

from .. import Communicator
from .._types import Op
from ._tensors import lengths, read, write


def all_reduce_sparse(comm: Communicator, tensor: Tensor, op: Op) -> None:
    """Gathers every rank's entries, and adds them in rank order. `op` is a sum or an average."""
    with torch.no_grad():
        own = tensor.detach().coalesce()
        # Ranks whose tensors differ in form are then a mismatch that shows both.
        form = f"{op} of sparse {own.dtype} {list(own.shape)} with {own.sparse_dim()} sparse dimensions"
        counts = torch.empty(comm.ranks, dtype=torch.int64, device="cpu")
        comm.labelled(form).all_gather(torch.tensor([len(own.values())], device="cpu"), counts)
        indices = _gather_rows(comm, own.indices().T, counts.tolist())
        values = _gather_rows(comm, own.values(), counts.tolist())
        parts = [
            torch.sparse_coo_tensor(index.T, value, own.shape, device="cpu", check_invariants=False, is_coalesced=True)
            for index, value in zip(indices, values, strict=True)
        ]
        total = sum(parts[1:], parts[0]).coalesce()
        if op == "avg":
            total /= comm.ranks
    with torch.inference_mode(tensor.is_inference()), torch.no_grad():
        tensor.copy_(total)


def _gather_rows(comm: Communicator, rows: Tensor, counts: list[int]) -> tuple[Tensor, ...]:
    """Every rank's `rows`, of which it has as many as `counts` says."""
    whole = rows.new_empty((sum(counts), *rows.shape[1:]))
    blocks: tuple[Tensor, ...] = whole.split(counts)
    comm.all_gather_v(read(rows), numbers := read(whole), lengths(blocks))
    write(whole, numbers)
    return blocks
