import gc
from pathlib import Path

import pytest
from support import DEVICE, RANK, RANKS, WORLD, Twins

from lockstep.torch._dropped import close_dropped, close_once_dropped


class Owner:
    pass


def test_it_is_closed_only_once_the_last_rank_has_dropped_it():
    closed, owner = [], Owner()
    close_once_dropped(owner, WORLD, lambda: closed.append(True))
    for dropping in range(RANKS):
        close_dropped(WORLD)
        assert not closed
        if dropping == RANK:
            del owner
    close_dropped(WORLD)
    close_dropped(WORLD)
    assert closed == [True]


@pytest.mark.skipif(DEVICE != "cuda" or RANKS == 1, reason="needs NCCL")
def test_remade_optimizers_leave_no_communicators_behind():
    threads = []
    for _ in range(4):
        gc.collect()
        Twins().train(range(1))
        threads.append(len(list(Path("/proc/self/task").iterdir())))
    assert threads[-1] <= threads[1]
