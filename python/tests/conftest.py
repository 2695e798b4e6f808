"""Keeps every test, and every process that it starts, on loopback, on one compute thread and out of the real home."""

import os
import tempfile

import pytest

# These modules hold checks that several test files share. A failed assertion in them then shows its values.
pytest.register_assert_rewrite("engine_fits", "engines")

os.environ.update(NCCL_SOCKET_IFNAME="lo", NCCL_RAS_ENABLE="0", OMP_NUM_THREADS="1", OPENBLAS_NUM_THREADS="1")
# A job may make a key file in its home. Cargo, which builds the fakes, keeps its own.
os.environ.setdefault("CARGO_HOME", os.path.expanduser("~/.cargo"))
os.environ.setdefault("RUSTUP_HOME", os.path.expanduser("~/.rustup"))
_home = tempfile.TemporaryDirectory()
os.environ["HOME"] = _home.name
