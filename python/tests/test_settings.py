"""The keywords on which all ranks must agree."""

from concurrent.futures import ThreadPoolExecutor

import pytest
from nccl_stub import Communicator, Error, UniqueId
from support import DEADLINE


def totals(*settings):
    unique_id = UniqueId()

    def rank_main(rank):
        with Communicator.join(unique_id, rank, 2, transport="tcp", timeout=DEADLINE, **settings[rank]) as comm:
            return comm.all_reduce_value(rank + 1.5)

    with ThreadPoolExecutor(2) as pool:
        return [pool.submit(rank_main, rank) for rank in range(2)]


@pytest.mark.parametrize(("setting", "variable"), [({"encrypt": True}, "ENCRYPT"), ({"order": "hosts"}, "ORDER")])
def test_ranks_that_agree_work_and_ranks_that_differ_fail_at_the_join(setting, variable):
    assert [total.result() for total in totals(setting, setting)] == [4, 4]
    for total in totals(setting, {}):
        with pytest.raises(Error, match=f"join failed.*NCCL_STUB_{variable}"):
            total.result()
