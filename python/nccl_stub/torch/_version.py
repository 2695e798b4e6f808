"""The installed PyTorch's version. Importing this refuses one that is too old."""

import torch

# Comparing `torch.__version__` itself would put a nightly build, such as 2.15.0.dev1, before its own release.
VERSION = tuple(int(part) for part in torch.__version__.split(".")[:2])

if VERSION < (2, 8):
    raise ImportError(f"nccl_stub.torch needs PyTorch 2.8 or later, and this is {torch.__version__}: upgrade torch")
