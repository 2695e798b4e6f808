"""Runs PyTorch's own tests of a backend, from the installed package. Any that Gloo passes must pass here too.

Arguments choose tests by part of their name, and WORLD_SIZE the ranks.
It runs in an interpreter of its own, which forks the ranks.
"""

import collections
import multiprocessing
import os
import sys
import unittest

# The suite reads these when it is imported, and so leaves out only what it leaves out for Gloo.
os.environ.update(BACKEND="gloo", INIT_METHOD="file://")
os.environ.setdefault("WORLD_SIZE", "3")
os.environ.update(GLOO_SOCKET_IFNAME="lo", NCCL_SOCKET_IFNAME="lo", OMP_NUM_THREADS="1", CUDA_VISIBLE_DEVICES="")

import nccl_stub.torch  # noqa: F401

# Optimizers import this, which each rank is then spared.
import torch._dynamo
from torch.testing._internal.distributed import distributed_test as suite

GLOOS_OWN = {
    "test_barrier_timeout_full_group": 'does not match "barrier failed: rank 1 is running but has not called',
    "test_barrier_timeout_global": 'does not match "barrier failed: rank 1 is running but has not called',
    "test_monitored_barrier_gloo": "rank 1 missed a barrier's 2 s limit",
    "test_monitored_barrier_gloo_rank_0_timeout": "missed a barrier's 0 s limit",
    "test_monitored_barrier_gloo_subgroup": "rank 1 missed a barrier's 0.1 s limit",
    "test_barrier_timeout_group": "is running but has not called",
    "test_monitored_barrier_failure_order": "missed a barrier's 2 s limit",
    "test_monitored_barrier_wait_all_ranks": "rank 6, rank 7 missed a barrier's 0.1 s limit",
}
"""Tests of Gloo's name or wording. Each must fail in just that way, which its value shows."""


class LikeGloo(str):
    """A backend's name, for which a test takes the branches that it has for Gloo."""

    __hash__ = str.__hash__

    def __eq__(self, other):
        return other in ("gloo", str(self))

    def __ne__(self, other):
        return not self == other


class Suite(suite.TestDistBackend, suite.DistributedTest._DistTestBase):
    def setUp(self):
        super().setUp()
        # That has chosen a new file for this test.
        suite.INIT_METHOD = os.environ["INIT_METHOD"]
        self._start_processes(multiprocessing.get_context("fork").Process)


def run(name, backend):
    """The outcome of one test, and the reason for it."""
    suite.BACKEND = LikeGloo(backend)
    os.environ["BACKEND"] = backend
    result = unittest.TestResult()
    Suite(name).run(result)
    for outcome, entries in ("failed", result.errors + result.failures), ("skipped", result.skipped):
        if entries:
            return outcome, entries[0][1]
    return "passed", ""


def judge(name):
    outcome, reason = run(name, "nccl_stub")
    if outcome == "passed":
        return "FAILED: it is listed as Gloo's own, but passes" if name in GLOOS_OWN else "passed"
    if run(name, "gloo")[0] != "passed":
        return f"{outcome}, and Gloo does not pass it"
    if name in GLOOS_OWN and GLOOS_OWN[name] in reason:
        return "about Gloo's name or wording"
    print(reason)
    return "FAILED where Gloo passes"


def main(parts):
    verdicts = collections.Counter()
    for name in unittest.defaultTestLoader.getTestCaseNames(Suite):
        if not parts or any(part in name for part in parts):
            verdict = judge(name)
            verdicts[verdict] += 1
            print(f"{name}: {verdict}", flush=True)
    print(f"PyTorch {torch.__version__}: {dict(verdicts)}")
    return int(not verdicts["passed"] or any(verdict.startswith("FAILED") for verdict in verdicts))


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
