"""What is left over from a DDP script must not give wrong weights in silence."""

import contextlib
import warnings

import pytest
import torch
from support import RANK, RANKS, WORLD, Twins, batch_at, own, perceptron, sharded, squared_output
from torch import nn

import lockstep

needs_peers = pytest.mark.skipif(RANKS == 1, reason="needs two ranks")


@contextlib.contextmanager
def warnings_of_lockstep():
    messages = []
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        yield messages
    messages += [text for each in caught if (text := str(each.message)).startswith("lockstep")]


def clip(model):
    nn.utils.clip_grad_norm_(model.parameters(), 0.1)


def clamp_data(model):
    model[0].weight.grad.data.clamp_(-1e-3, 1e-3)


@pytest.mark.parametrize("edit", [clip, clamp_data])
@pytest.mark.parametrize("way", ["overlap", "no_sync", "edits_gradients"])
def test_an_edit_of_gradients_gets_one_warning_unless_it_is_meant(edit, way):
    options = {"overlap": way != "overlap", "edits_gradients": way == "edits_gradients"}
    twins = Twins(**options)
    with warnings_of_lockstep() as messages:
        for step in range(3):
            with twins.optimizer.no_sync() if way == "no_sync" else contextlib.nullcontext():
                twins.backward(batch_at(step))
            edit(twins.model)
            twins.optimizer.step()
    assert len(messages) == (way != "edits_gradients")
    assert all("optimizer.clip_grad_norm_()" in message for message in messages)


@pytest.mark.parametrize("zero", [1, 2])
def test_an_edit_that_is_meant_is_applied(zero):
    twins = Twins(edits_gradients=True, zero=zero)
    for step in range(3):
        twins.optimizer.zero_grad()
        (squared_output(twins.model, own(batch_at(step))) / 4).backward()
        for parameter in twins.model.parameters():
            parameter.grad *= 4
        twins.optimizer.step()
        twins.step_alone(batch_at(step))
    twins.assert_same()


def test_a_right_script_gets_no_warning():
    with warnings_of_lockstep() as messages:
        Twins().train(range(4))
    assert not messages


def test_gradients_written_after_zero_grad():
    twins = Twins()
    twins.backward(batch_at(0))
    twins.optimizer.zero_grad(set_to_none=False)
    twins.model[0].weight.grad.data.fill_(1)
    with pytest.raises(lockstep.UsageError, match=r"optimizer.no_sync\(\)"):
        twins.optimizer.step()


def test_zero_grad_between_backward_and_every_step():
    twins = Twins(max_skips=3)
    with warnings_of_lockstep() as messages:
        for step in range(4):
            twins.backward(batch_at(step))
            twins.optimizer.zero_grad()
            twins.optimizer.step()
    assert len(messages) == 1 and "call it before backward" in messages[0]


@needs_peers
@pytest.mark.parametrize("is_averaged", [False, True])
def test_a_matrix_that_is_left_to_another_optimizer(is_averaged):
    torch.manual_seed(0)
    model = perceptron()
    matrix = model[0].weight
    rest = sharded([(name, p) for name, p in model.named_parameters() if p is not matrix])
    other = torch.optim.SGD([matrix], lr=0.1)
    with warnings_of_lockstep() as messages:
        for step in range(4):
            model.zero_grad()
            squared_output(model, own(batch_at(step))).backward()
            if is_averaged:
                matrix.grad = WORLD.mean(matrix.grad)
            rest.step()
            other.step()
    assert len(messages) == (not is_averaged)
    assert all("0.weight" in message and "world.mean(p.grad)" in message for message in messages)


@needs_peers
def test_sync_batch_norm_without_a_process_group():
    twins = Twins(lambda: nn.Sequential(nn.Linear(8, 4), nn.SyncBatchNorm(4)))
    with warnings_of_lockstep() as messages:
        twins.backward(batch_at(0))
        twins.optimizer.step()
    assert len(messages) == 1 and "init_torch_distributed()" in messages[0]


@needs_peers
def test_the_same_data_on_all_ranks():
    torch.manual_seed(RANK)
    optimizer = sharded((model := perceptron()).parameters())
    with warnings_of_lockstep() as messages:
        squared_output(model, batch_at(0)).backward()
        optimizer.step()
    assert len(messages) == 1 and "DistributedSampler" in messages[0]
