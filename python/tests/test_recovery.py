"""A job regains its size, or refuses to go on with too few ranks."""

import os
import signal

import pytest
from nccl_stub import Communicator, Error, InvalidArgumentError
from support import COMMAND, DEADLINE, output_of, program


def lose_and_replace_rank_one():
    comm = Communicator.from_env(timeout=DEADLINE)
    if not comm.is_replacement:
        comm.barrier()
        if comm.rank == 1:
            os.kill(os.getpid(), signal.SIGKILL)
        with pytest.raises(Error, match="rank 1 is lost"):
            comm.barrier()
        comm = comm.replace(DEADLINE)
    everyone = comm.all_gather_object((comm.rank, comm.is_replacement))
    if comm.rank == 0:
        print(everyone)


def test_a_restarted_rank_takes_its_old_number():
    command = [*COMMAND, "run", "-n", "3", "--max-restarts", "1", "--", *program(lose_and_replace_rank_one)]
    assert output_of(command).strip() == "[(0, False), (1, True), (2, False)]"


def test_too_few_survivors_and_bad_waits_are_refused():
    survivor, leaver = Communicator.local(2, min_survivors=2, timeout=DEADLINE)
    for wait in -1, float("nan"):
        with pytest.raises(InvalidArgumentError, match="expected 0 or more seconds"):
            survivor.replace(wait)
    leaver.close()
    with pytest.raises(Error, match="only 1 of 2 ranks are left"):
        survivor.shrink()
