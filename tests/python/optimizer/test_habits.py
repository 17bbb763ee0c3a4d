"""What scripts do with torch.optim.AdamW, and may go on doing."""

import pytest
import torch
from support import (
    RANK,
    RANKS,
    Twins,
    assert_near,
    batch_at,
    own,
    perceptron,
    same_on_all_ranks,
    sharded,
    squared_output,
)
from torch import nn
from torch.utils.checkpoint import checkpoint

import lockstep
from lockstep.torch import Checkpoints

STAGES = pytest.mark.parametrize("zero", [0, 1, 2])


@STAGES
@pytest.mark.parametrize("overlap", [True, False])
def test_accumulate(zero, overlap):
    twins = Twins(max_norm=0.5, accumulate=2, zero=zero, overlap=overlap)
    for step, passes in enumerate([2, 2, 1, 2]):  # An epoch may end with a short step.
        twins.optimizer.zero_grad()
        for part in own(batch_at(step)).chunk(passes):
            (squared_output(twins.model, part) / passes).backward()
        twins.optimizer.step()
        norm = twins.step_alone(batch_at(step))
        assert_near(torch.tensor(twins.optimizer.report.grad_norm), norm, "the norm")
    twins.assert_same()


@STAGES
def test_reentrant_checkpointing_is_one_backward_pass(zero):
    def loss(model, batch):
        hidden = checkpoint(model[:2], batch.clone().requires_grad_(), use_reentrant=True)
        return (checkpoint(model[2], hidden, use_reentrant=True) - 1).square().mean()

    twins = Twins(loss=loss, accumulate=2, zero=zero)
    for step in range(3):
        twins.optimizer.zero_grad()
        for half in own(batch_at(step)).chunk(2):
            (loss(twins.model, half) / 2).backward()
        twins.optimizer.step()
        twins.step_alone(batch_at(step))
    twins.assert_same()


@STAGES
def test_a_limit_for_each_step(zero):
    twins = Twins(max_norm=0.5, zero=zero)
    for step, limit in enumerate([0.1, None, torch.inf, 0.9]):
        twins.backward(batch_at(step))
        norm = twins.optimizer.clip_grad_norm_(limit) if limit else None
        if limit:
            with pytest.raises(lockstep.UsageError, match=r"after optimizer.step\(\)"):
                float(norm)
        twins.optimizer.step()
        twins.max_norm = limit or 0.5
        expected = twins.step_alone(batch_at(step))
        if limit:
            assert_near(torch.tensor(norm.item()), expected, "the norm")
            assert f"{norm:.2f}" == f"{norm.item():.2f}" and 0 < norm < torch.inf
    twins.assert_same()


def test_reports_and_norms_can_be_read_much_later():
    twins, kept, expected = Twins(), [], []
    for step in range(40):
        twins.backward(batch_at(step))
        norm = twins.optimizer.clip_grad_norm_(torch.inf)
        twins.optimizer.step()
        kept.append((twins.optimizer.report, norm))
        expected.append(float(twins.step_alone(batch_at(step))))
    twins.optimizer.close()
    assert [report.grad_norm for report, _ in kept] == pytest.approx(expected, rel=1e-3)
    assert all(report.grad_norm == float(norm) for report, norm in kept)


@STAGES
def test_a_group_that_comes_later(zero):
    twins = Twins(parameters=lambda model: model[2].named_parameters("2"), zero=zero)
    twins.model[0].load_state_dict(twins.alone[0].state_dict())
    for model in (twins.model, twins.alone):
        model[0].requires_grad_(False)
    twins.train()
    for optimizer, model in ((twins.optimizer, twins.model), (twins.adamw, twins.alone)):
        named = model[0].requires_grad_().named_parameters("0")
        optimizer.add_param_group({"params": list(named), "lr": 0.02})
    twins.train(range(3, 6))
    twins.assert_same()


def test_a_refused_group_changes_nothing():
    twins = Twins()
    twins.train([0])
    with pytest.raises(lockstep.TensorError, match="float64"):
        twins.optimizer.add_param_group({"params": [("x", nn.Parameter(torch.ones(1).double()))]})
    twins.train([1])
    twins.assert_same()


def half_frozen():
    model = perceptron()
    model[0].requires_grad_(False)
    return model


@STAGES
@pytest.mark.parametrize("save_frozen", [True, False])
def test_unfreezing_and_freezing(zero, save_frozen):
    twins = Twins(half_frozen, zero=zero, save_frozen=save_frozen, max_norm=0.5)
    for step in range(6):
        for model in (twins.model, twins.alone):
            model[0].requires_grad_(step >= 2)
            model[2].requires_grad_(step != 4)
        twins.step(batch_at(step))
    twins.assert_same()


@pytest.mark.parametrize("way", ["load", "resume", "load_state_dict"])
def test_loading_what_was_unfrozen_into_a_model_where_it_is_not_yet(folder, way):
    twins = Twins(half_frozen)
    checkpoints = Checkpoints(twins.optimizer, folder / "run", background=True)
    twins.train([0])
    checkpoints.save(1)
    for model in (twins.model, twins.alone):
        model.requires_grad_()
    twins.train([1])
    checkpoints.save(2)
    checkpoints.wait()
    del checkpoints

    twins.model = half_frozen()
    twins.optimizer = sharded(twins.model.named_parameters())
    if way == "load":
        twins.optimizer.load(folder / "run" / "step-00000002")
    elif way == "resume":
        assert Checkpoints(twins.optimizer, folder / "run").resume().step == 2
    else:
        twins.model.load_state_dict(twins.alone.state_dict())
        twins.optimizer.load_state_dict(twins.adamw.state_dict())
    twins.model.requires_grad_()
    twins.train([2])
    twins.assert_same()


def test_a_frozen_parameter_of_any_type_comes_from_rank_0():
    def quantized():
        model = perceptron()
        model.codes = nn.Parameter(torch.randint(256, (5,), dtype=torch.uint8), False)
        model.nothing = nn.Parameter(torch.empty(0, dtype=torch.uint8), False)
        return model

    twins = Twins(quantized)
    twins.train()
    assert twins.model.codes.equal(twins.alone.codes)


def test_frozen_parameters_can_be_left_out_of_checkpoints(folder):
    def size_with(save_frozen):
        model = nn.Sequential(nn.Linear(300, 300).requires_grad_(False), nn.Linear(300, 1))
        optimizer = sharded(model.named_parameters(), save_frozen=save_frozen)
        assert same_on_all_ranks(model[0].weight)
        optimizer.save(path := folder / str(save_frozen))
        optimizer.load(path)
        return sum(file.stat().st_size for file in path.rglob("*"))

    torch.manual_seed(RANK)
    assert size_with(False) < 30_000 < 360_000 < size_with(True)


def test_unsharded_state_is_read_by_any_rank_alone():
    twins = Twins(sharded=False)
    twins.train()
    if RANK == RANKS - 1:
        ours, theirs = twins.optimizer.state_dict()["state"], twins.adamw.state_dict()["state"]
        assert_near(ours[2]["exp_avg_sq"], theirs[2]["exp_avg_sq"], "v")
