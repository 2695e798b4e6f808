"""What a person sees on standard error, and how a program routes or silences it."""

import ctypes
import logging
import sys
import threading

import nccl_stub
import pytest
from support import DEADLINE, program, started

MISSPELT = "NCCL_STUB_TIMOUT is not a setting"


def streams(function, *args, **environment):
    with started(program(function, *args), NCCL_STUB_TIMOUT="5", **environment) as child:
        output, errors = child.communicate(timeout=DEADLINE)
    assert child.returncode == 0, errors
    return output, errors


def fail_three_times(setup):
    if setup == "handler":
        logging.basicConfig(stream=sys.stdout, format="%(name)s %(levelname)s %(message)s")
    elif setup == "level":
        logging.getLogger("nccl_stub").setLevel(logging.ERROR)
    for _ in range(3):
        nccl_stub.Communicator.local(1)[0].abort("no more data")


def test_warnings_are_printed_once():
    misspelt, failed = streams(fail_three_times, None)[1].splitlines()
    assert misspelt.startswith(f"nccl-stub: {MISSPELT}")
    assert failed.startswith("nccl-stub: the communicator failed") and "no more data" in failed


def test_a_handler_takes_them():
    output, errors = streams(fail_three_times, "handler")
    assert f"nccl_stub WARNING {MISSPELT}" in output and not errors
    assert output.count("the communicator failed") == 3


@pytest.mark.parametrize(("setup", "switch"), [("level", ""), (None, "0")])
def test_they_can_be_silenced(setup, switch):
    assert streams(fail_three_times, setup, NCCL_STUB_WARNINGS=switch) == ("", "")


def join_until_warned():
    is_warned = threading.Event()
    logging.getLogger("nccl_stub").addFilter(lambda record: is_warned.set())
    join = threading.Thread(target=nccl_stub.Communicator.join_named, args=("slow", 0, 2), daemon=True)
    join.start()
    assert is_warned.wait(DEADLINE / 2) and join.is_alive()


def test_a_warning_does_not_wait_for_the_call_to_return():
    streams(join_until_warned)


def make_ids_in_c():
    library = ctypes.CDLL(nccl_stub.dropin_path())
    for _ in range(2):
        assert library.ncclGetUniqueId(ctypes.create_string_buffer(128)) == 0


def test_the_drop_in_prints_them_too():
    (line,) = streams(make_ids_in_c)[1].splitlines()
    assert line.startswith(f"nccl-stub: {MISSPELT}")
    assert streams(make_ids_in_c, NCCL_STUB_WARNINGS="off") == ("", "")
