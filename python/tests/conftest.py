"""Keeps every test, and every process that it starts, on loopback and to one compute thread."""

import os

os.environ.update(NCCL_SOCKET_IFNAME="lo", NCCL_RAS_ENABLE="0", OMP_NUM_THREADS="1", OPENBLAS_NUM_THREADS="1")
