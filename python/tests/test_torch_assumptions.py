"""What can be checked of the support for PyTorch without installing it."""

import contextlib
import importlib.metadata
import re
import sys
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import pytest
from nccl_stub import _dlpack
from support import on_threads


def test_a_tensor_is_exported_under_its_own_device(monkeypatch):
    current = [0]

    @contextlib.contextmanager
    def device(ordinal):
        current.append(ordinal)
        yield
        current.pop()

    class Tensor:
        is_cpu = False

        def is_neg(self):
            return False

        def __dlpack_device__(self):
            return 2, 1

        def __dlpack__(self, **options):
            if current[-1] != 1:
                raise BufferError("this is not the current device")
            return "capsule"

    cuda = SimpleNamespace(device=device, current_stream=lambda ordinal: SimpleNamespace(cuda_stream=70 + ordinal))
    monkeypatch.setitem(sys.modules, "torch", SimpleNamespace(Tensor=Tensor, cuda=cuda))
    exported = _dlpack.export(Tensor())
    assert (exported.capsule, exported.stream, current) == ("capsule", 71, [0])


def test_waiting_receives_hold_up_no_send_and_no_collective():
    """The backend reads from each peer and writes to it on threads of their own."""

    def talk(comm):
        peers = [peer for peer in range(3) if peer != comm.rank]
        received = np.zeros((2, 1))
        with ThreadPoolExecutor(2) as pool:
            receives = [pool.submit(comm.recv, row, peer) for row, peer in zip(received, peers, strict=True)]
            total = comm.all_reduce_value(1)
            for peer in peers:
                comm.send(np.full(1, float(comm.rank)), peer)
            for receive in receives:
                receive.result()
        return received.ravel().tolist(), total

    assert on_threads(3, talk) == [([1, 2], 3), ([0, 2], 3), ([0, 1], 3)]


@pytest.mark.parametrize("version", ["1.13.1", "2.7.1+cu126"])
def test_an_old_pytorch_is_refused_by_its_version(monkeypatch, version):
    distributed = SimpleNamespace()
    monkeypatch.setitem(sys.modules, "torch", SimpleNamespace(__version__=version, distributed=distributed))
    monkeypatch.setitem(sys.modules, "torch.distributed", distributed)
    with pytest.raises(ImportError, match=re.escape(f"needs PyTorch 2.8 or later, and this is {version}")):
        importlib.import_module("nccl_stub.torch")


def test_the_wheel_names_the_backend_to_pytorch():
    (entry,) = importlib.metadata.entry_points(group="torch.distributed.backends", name="nccl_stub")
    assert entry.value == "nccl_stub.torch:register"
