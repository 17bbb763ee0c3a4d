import copy
import pickle

import numpy as np
import pytest
import torch
from support import RANK, RANKS, WORLD

import lockstep

TOTAL = RANKS * (RANKS + 1) // 2


def test_sums_and_means_keep_the_kind_of_value():
    assert (WORLD.sum(RANK + 1), WORLD.mean(RANK + 1)) == (TOTAL, TOTAL / RANKS)
    assert isinstance(WORLD.sum(RANK), int)
    assert WORLD.sum(0.5 if RANK else 0) == 0.5 * (RANKS - 1)

    tensor = torch.full((2, 3), RANK + 1.0, requires_grad=True).bfloat16().t()
    torch.testing.assert_close(WORLD.sum(tensor), torch.full((3, 2), TOTAL).bfloat16())
    assert (tensor == RANK + 1).all()
    torch.testing.assert_close(WORLD.sum(torch.tensor(True)), torch.tensor(RANKS))
    torch.testing.assert_close(WORLD.mean(torch.tensor([RANK + 1])), torch.tensor([TOTAL / RANKS]))
    np.testing.assert_array_equal(WORLD.sum(np.array([RANK + 1, 1])), [TOTAL, RANKS], strict=True)
    assert WORLD.sum(torch.empty(0)).shape == (0,)


def test_what_cannot_be_summed():
    with pytest.raises(lockstep.TensorError, match=r"not this str; all_gather\(\)"):
        WORLD.sum("1")


@pytest.mark.skipif(RANKS == 1, reason="needs two ranks")
def test_sums_of_unlike_sizes():
    with pytest.raises(lockstep.MismatchError):
        WORLD.sum(torch.ones(1 + RANK))


def test_all_gather():
    assert WORLD.all_gather({"x" * RANK}) == [{"x" * rank} for rank in range(RANKS)]


def test_a_barrier_waits_for_the_last_rank(folder):
    for turn in range(RANKS):
        if turn == RANK:
            (folder / str(RANK)).touch()
        WORLD.barrier()
        assert (folder / str(turn)).exists()
    WORLD.barrier()


def test_a_copy_for_a_worker_knows_only_its_place():
    assert copy.deepcopy(WORLD) is WORLD
    sent = pickle.loads(pickle.dumps(WORLD))
    assert (sent.rank, sent.size) == (RANK, RANKS)
    with pytest.raises(lockstep.UsageError, match="worker's copy"):
        sent.barrier()
