"""PyTorch's, CuPy's and JAX's arrays, on a real GPU. The libraries are imported only in child processes."""

import os
from pathlib import Path

import nccl_stub
import pytest
from nccl_stub import Communicator, InvalidArgumentError
from support import DEADLINE, launched, output_of, program

pytestmark = pytest.mark.torch


def check_types(comm, device):
    import torch

    integers = [torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64]
    floats = [torch.float16, torch.bfloat16, torch.float32, torch.float64]
    # PyTorch 2.8 cannot export these through DLPack.
    if not torch.__version__.startswith("2.8."):
        floats += [torch.float8_e4m3fn, torch.float8_e5m2]
    for dtype in integers + floats:
        values = (torch.tensor([[1, 2], [3, 0]]) + comm.rank).to(dtype).to(device)
        comm.all_reduce_in_place(values)
        assert values.float().tolist() == [[3, 5], [7, 1]], dtype
    for dtype in torch.bool, torch.complex64:
        gathered = torch.ones(2, dtype=dtype, device=device)
        comm.all_gather(torch.tensor(comm.rank, device=device).to(dtype), gathered)
        assert gathered.tolist() == [0, 1]
    table = torch.ones(4, 4, device=device)
    comm.all_reduce_in_place(table[1:3])
    comm.all_reduce_in_place(table[:0])
    assert table[:, 0].tolist() == [1, 2, 2, 1]
    for tensor, cause in [
        (table.t(), "not C-contiguous"),
        (table[0, :1].expand(4), "not C-contiguous"),
        (table.to_sparse(), "cannot be used in place"),
        (table.clone().requires_grad_(), "detach"),
        (torch.ones(1, dtype=torch.complex64, device=device).conj().imag, "resolve_neg"),
    ]:
        with pytest.raises(InvalidArgumentError, match=cause):
            comm.all_reduce_in_place(tensor)


def host_tensors():
    with Communicator.from_env(timeout=DEADLINE) as comm:
        check_types(comm, "cpu")


def test_host_tensors():
    launched(2, host_tensors)


def check_streams(comm):
    """Each library's current stream orders the call after slow work, and before the work that follows."""
    import cupy
    import torch

    for start in False, True:
        with torch.cuda.stream(torch.cuda.Stream()):
            values = torch.zeros(1 << 20, device="cuda")
            torch.cuda._sleep(200_000_000)
            values += comm.rank + 1
            comm.start_all_reduce(values).wait() if start else comm.all_reduce_in_place(values)
            assert (values * 2).unique().tolist() == [6]
    for stream in cupy.cuda.Stream(non_blocking=True), cupy.cuda.Stream.ptds, cupy.cuda.Stream.null:
        with stream:
            values, inbox = cupy.zeros(1 << 24), cupy.zeros(1 << 24)
            for _ in range(200):
                values += comm.rank + 1
            with comm.group() as group:
                group.send(values, 1 - comm.rank)
                group.recv(inbox, 1 - comm.rank)
            comm.all_reduce_in_place(values, "max")
            assert cupy.unique(values + inbox).tolist() == [400 + 200 * (2 - comm.rank)]
            comm.synchronize()


def check_other_memory(comm):
    import jax.numpy
    import torch

    pinned = torch.ones(3).pin_memory()
    comm.all_reduce_in_place(pinned)
    assert pinned.tolist() == [2] * 3
    immutable, total = jax.numpy.arange(3.0) + comm.rank, torch.zeros(3, device="cuda")
    comm.all_reduce(immutable, total)
    assert total.tolist() == [1, 3, 5]
    with pytest.raises(InvalidArgumentError, match="read-only"):
        comm.all_reduce_in_place(immutable)


def device_tensors(backend, expected):
    if expected == "nccl":
        # NCCL lets ranks share a GPU only if it takes them for different hosts.
        os.environ["NCCL_HOSTID"] = f"host{nccl_stub.local_rank()}"
    with Communicator.from_env(device=0, backend=backend, timeout=DEADLINE) as comm:
        assert comm.backend == expected, comm.backend_reason
        check_types(comm, "cuda")
        check_streams(comm)
        check_other_memory(comm)


@pytest.mark.parametrize("backend, expected", [("auto", "nccl"), ("cpu", "cpu"), ("auto", "cpu")])
def test_device_tensors(backend, expected):
    jax = {"JAX_PLATFORMS": "cuda", "XLA_PYTHON_CLIENT_PREALLOCATE": "false"}
    launched(2, device_tensors, backend, expected, NCCL_IB_DISABLE="1", **jax)


def use_the_last_gpu():
    import torch

    last = torch.cuda.device_count() - 1
    with Communicator.from_env(device=last, backend="cpu", timeout=DEADLINE) as comm:
        comm.all_reduce_in_place(values := torch.ones(2, device=last))
        comm.synchronize()
        assert (values.tolist(), torch.cuda.current_device()) == ([2, 2], 0)


def test_a_tensors_gpu_need_not_be_the_current_one():
    """They differ only where there are two GPUs. test_torch_assumptions.py has the same check on a stand-in."""
    launched(2, use_the_last_gpu)


def share_nccl(is_torch_first):
    if is_torch_first:
        import torch
    with Communicator.from_env(device=0, backend="nccl", timeout=DEADLINE) as comm:
        import torch

        values = torch.ones(2, device="cuda")
        comm.all_reduce_in_place(values)
        torch.cuda.nccl.all_reduce([values])
        assert values.tolist() == [1, 1]
        assert ".".join(map(str, torch.cuda.nccl.version())) in comm.backend_reason
    print(*{line.split()[-1] for line in Path("/proc/self/maps").read_text().splitlines() if "libnccl.so" in line})


@pytest.mark.parametrize("is_torch_first", [True, False])
def test_one_nccl_serves_both_in_either_import_order(is_torch_first):
    (loaded,) = output_of(program(share_nccl, is_torch_first)).split()
    assert loaded.endswith("nvidia/nccl/lib/libnccl.so.2")
