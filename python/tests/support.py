"""Runs ranks as threads or as processes, each with a deadline."""

import contextlib
import os
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from nccl_stub import Communicator

DEADLINE = 60
TESTS = Path(__file__).parent
ROOT = TESTS.parent.parent
COMMAND = [sys.executable, "-m", "nccl_stub"]


def outcomes(ranks, function, **config):
    """Each rank's result or exception, with a thread for each rank."""

    def run(comm):
        with comm:
            return function(comm)

    with ThreadPoolExecutor(ranks) as pool:
        futures = [pool.submit(run, comm) for comm in Communicator.local(ranks, **{"timeout": DEADLINE} | config)]
    return [future.exception() or future.result() for future in futures]


def on_threads(ranks, function, **config):
    """Each rank's result. A rank's own exception is raised ahead of its peers' reports."""
    results = outcomes(ranks, function, **config)
    failures = [result for result in results if isinstance(result, BaseException)]
    if failures:
        raise min(failures, key=lambda error: getattr(error, "kind", None) == "aborted")
    return results


def program(function, *args):
    """The command that calls a test module's `function` with `args` in a new interpreter."""
    module = function.__module__
    code = f"import sys; sys.path.append({str(TESTS)!r}); import {module}; {module}.{function.__name__}(*{args!r})"
    return [sys.executable, "-c", code]


@contextlib.contextmanager
def started(command, **environment):
    """A child with piped text output. It and its own children are killed if they outlast the block."""
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "stdin": subprocess.DEVNULL, "text": True}
    with subprocess.Popen(command, env=os.environ | environment, start_new_session=True, **pipes) as child:
        try:
            yield child
        finally:
            if child.poll() is None:
                os.killpg(child.pid, signal.SIGKILL)


def finish(child):
    """The output of a child, which must succeed."""
    output, errors = child.communicate(timeout=DEADLINE)
    assert child.returncode == 0, output + errors
    return output


def output_of(command, **environment):
    with started(command, **environment) as child:
        return finish(child)


def launched(ranks, function, *args, **environment):
    """The output of `ranks` processes that `nccl-stub run` starts."""
    return output_of([*COMMAND, "run", "-n", str(ranks), "--", *program(function, *args)], **environment)


class OnlyDlpack:
    """Hides an array's buffer protocol."""

    def __init__(self, array):
        self.__dlpack__, self.__dlpack_device__ = array.__dlpack__, array.__dlpack_device__
