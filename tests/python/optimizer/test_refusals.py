import copy

import pytest
import torch
from support import DEVICE, RANK, RANKS, Twins, batch_at, perceptron, sharded, squared_output
from torch import nn

import lockstep


@pytest.mark.parametrize(
    "option",
    [
        {"lr": -1},
        {"eps": float("nan")},
        {"max_norm": -1},
        {"max_norm": 0},
        {"capturable": True},
        {"differentiable": True},
        {"loss_scaling": 1024},
        {"max_skips": -1},
    ],
    ids=str,
)
def test_a_bad_option_is_named(option):
    with pytest.raises(ValueError, match=next(iter(option))):
        sharded(perceptron().parameters(), **option)


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda: perceptron().double().parameters(), "convert it to float32"),
        (lambda: perceptron().to("meta").parameters(), "is on meta"),
        (lambda: [nn.Parameter(torch.ones(2).to_sparse())], "is sparse"),
        (lambda: map(nn.Parameter, [torch.ones(2)] * 2), "overlap"),
        (lambda: map(nn.Parameter, [tied := torch.ones(2, 3), tied.t()]), "overlaps another"),
    ],
)
def test_a_bad_parameter_is_named(make, cause):
    with pytest.raises(lockstep.InputError, match=cause):
        sharded(make())


def test_views_that_only_interleave_are_trained():
    whole = torch.ones(3, 2)
    columns = [nn.Parameter(column) for column in whole.unbind(1)]
    optimizer = sharded(columns, lr=0.5, eps=1e-12, weight_decay=0)
    (columns[0] - columns[1]).sum().backward()
    optimizer.step()
    torch.testing.assert_close(whole, torch.tensor([[0.5, 1.5]] * 3))


def test_sparse_gradients():
    model = nn.Embedding(4, 2, sparse=True)
    optimizer = sharded(model.named_parameters())
    with pytest.raises(lockstep.TensorError, match=r"gradient of weight is sparse.*sparse=False"):
        model(torch.tensor([1])).sum().backward()
    optimizer.close()


@pytest.mark.parametrize("overlap", [True, False])
def test_a_model_that_has_moved(overlap):
    twins = Twins(overlap=overlap)
    twins.model.half().float()
    with pytest.raises(lockstep.UsageError, match="make the optimizer afterwards"):
        twins.train()


def test_accumulation_without_no_sync():
    twins = Twins()
    twins.backward(batch_at(0))
    with pytest.raises(lockstep.UsageError, match=r"optimizer.no_sync\(\)"):
        squared_output(twins.model, batch_at(0)).backward()
    twins.train()
    twins.assert_same()


@pytest.mark.parametrize(
    "edit",
    [
        lambda model: nn.utils.clip_grad_norm_(model.parameters(), 0.1),
        lambda model: setattr(model[0].bias, "grad", None),
    ],
)
def test_a_gradient_that_changes_after_it_has_left(edit):
    twins = Twins()
    twins.backward(batch_at(0))
    edit(twins.model)
    with pytest.raises(lockstep.UsageError, match="Clip with max_norm"):
        twins.optimizer.step()
    twins.train()
    twins.assert_same()


def test_a_grad_scaler():
    twins, scaler = Twins(), torch.amp.GradScaler(DEVICE)
    scaler.scale(squared_output(twins.model, batch_at(0))).backward()
    with pytest.raises(lockstep.UsageError, match="loss_scaling=True"):
        scaler.step(twins.optimizer)
    twins.optimizer.close()


def test_a_loss_that_was_not_scaled():
    twins = Twins(loss_scaling=True)
    twins.train([0])
    twins.optimizer.zero_grad(set_to_none=False)
    twins.optimizer.step(count=0)
    twins.backward(batch_at(0))
    twins.optimizer.zero_grad()
    squared_output(twins.model, batch_at(0)).backward()
    with pytest.raises(lockstep.UsageError, match=r"optimizer.scale\(loss\)"):
        twins.optimizer.step()
    twins.optimizer.close()


def test_a_parameter_that_is_unfrozen_within_a_step():
    model = perceptron()
    model[0].requires_grad_(False)
    optimizer = sharded(model.named_parameters(), zero=2, accumulate=2)
    squared_output(model, batch_at(0)).backward()
    with pytest.raises(lockstep.UsageError, match="was frozen when"):
        squared_output(model.requires_grad_(), batch_at(0)).backward()
    optimizer.close()


def test_endless_skips():
    twins = Twins(max_skips=3)
    for _ in range(3):
        twins.backward(batch_at(0) * torch.nan)
        twins.optimizer.step()
    twins.backward(batch_at(0) * torch.nan)
    with pytest.raises(lockstep.Error, match="3 steps in a row"):
        twins.optimizer.step()


def test_calls_out_of_turn(folder):
    twins = Twins()
    with pytest.raises(lockstep.UsageError, match="no step yet"):
        _ = twins.optimizer.report
    with pytest.raises(lockstep.UsageError, match="cannot be pickled"):
        copy.deepcopy(twins.optimizer)
    twins.backward(batch_at(0))
    with pytest.raises(lockstep.UsageError, match=r"step\(\) or zero_grad\(\)"):
        twins.optimizer.save(folder / "saved")
    twins.optimizer.zero_grad()
    with pytest.raises(lockstep.UsageError, match=r"step\(skip=True\)"):
        twins.optimizer.step(stop=True)
    twins.optimizer.close()
    twins.optimizer.close()
    with pytest.raises(lockstep.UsageError, match="closed"):
        twins.optimizer.step()


@pytest.mark.skipif(RANKS == 1, reason="needs two ranks")
def test_ranks_that_differ():
    with pytest.raises(lockstep.MismatchError, match="weight"):
        sharded(nn.Linear(2 + RANK, 2).named_parameters())
    twins = Twins()
    twins.optimizer.param_groups[0]["lr"] *= 1 + RANK
    twins.optimizer.step()
    with pytest.raises(lockstep.UsageError, match="scheduler alike"):
        twins.optimizer.step()
