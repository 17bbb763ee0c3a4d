"""Stage 2, the ordered reduction, Muon and bf16 moments."""

import copy
import weakref

import pytest
import torch
from support import (
    RANK,
    RANKS,
    SETTINGS,
    WORLD,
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

import lockstep
from lockstep.torch import ShardedMuon


def deep():
    return nn.Sequential(nn.Linear(8, 64), *(nn.Linear(64, 64) for _ in range(16)))


def test_stage_2_frees_gradients_while_backward_runs():
    twins, gradients, alive = Twins(deep, zero=2, check_every=0), [], []

    def count(parameter):
        alive.append(sum(gradient() is not None for gradient in gradients))

    for parameter in twins.model.parameters():
        parameter.register_hook(lambda g: gradients.append(weakref.ref(g.untyped_storage())))
        parameter.register_post_accumulate_grad_hook(count)
    twins.train([0])
    assert 0 < max(alive) <= len(alive) * 3 // 4
    assert not any(gradient() for gradient in gradients)
    assert all(parameter.grad is None for parameter in twins.model.parameters())
    twins.assert_same()


def test_stage_2_refuses_the_use_of_a_freed_gradient():
    twins = Twins(zero=2)
    twins.backward(batch_at(0))
    with pytest.raises(lockstep.UsageError, match=r"optimizer.clip_grad_norm_\(\)"):
        nn.utils.clip_grad_norm_(twins.model.parameters(), 1)
    with pytest.raises(lockstep.UsageError, match="`accumulate`"):
        squared_output(twins.model, batch_at(0)).backward()
    twins.train()
    twins.assert_same()


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"zero": 3}, "`zero` 3"),
        ({"reduction": "ordered"}, "`micro_batches`"),
        ({"micro_batches": 2}, "`micro_batches`"),
        ({"accumulate": 0}, "`accumulate`"),
        ({"moment_dtype": torch.float16}, "`moment_dtype`"),
    ],
    ids=str,
)
def test_a_mode_that_does_not_exist(options, cause):
    with pytest.raises(lockstep.OptionError, match=cause):
        sharded(perceptron().parameters(), **options)


def train_in_order(micro_batches, **options):
    torch.manual_seed(0)
    model = perceptron()
    options |= {"reduction": "ordered", "micro_batches": micro_batches, "max_norm": 0.5}
    optimizer = sharded(model.named_parameters(), **options)
    for step in range(4):
        for part in batch_at(step).chunk(micro_batches)[RANK::RANKS]:
            squared_output(model, part).backward()
        optimizer.step()
    return model


@pytest.mark.parametrize("micro_batches", [2, 4])
def test_the_ordered_reduction_takes_the_mean_of_micro_batches(micro_batches):
    twins = Twins(max_norm=0.5)
    for step in range(4):
        twins.step_alone(batch_at(step))
    models = [train_in_order(micro_batches, zero=zero) for zero in (0, 1, 2)]
    for name, theirs in twins.alone.named_parameters():
        start, ours = twins.start.get_parameter(name), models[0].get_parameter(name)
        assert_near(ours - start, theirs - start, name, 1e-3)
        assert all(model.get_parameter(name).equal(ours) for model in models)


def test_the_ordered_reduction_misses_no_micro_batch():
    twins = Twins(reduction="ordered", micro_batches=2 * RANKS)
    twins.backward(batch_at(0))
    with pytest.raises(lockstep.UsageError, match="1 of its 2 `micro_batches`"):
        twins.optimizer.step()
    twins.optimizer.close()


def muon_groups(model):
    named = dict(model.named_parameters())
    matrices = [(name, each) for name, each in named.items() if each.dim() == 2]
    vectors = [(name, each) for name, each in named.items() if each.dim() == 1]
    return [{"params": matrices}, {"params": vectors, "use_muon": False}]


@pytest.mark.parametrize(("zero", "scaling"), [(1, None), (2, "match_rms_adamw")])
def test_muon_follows_pytorchs(zero, scaling):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(8, 10), nn.Tanh(), nn.Linear(10, 6))
    alone, start = copy.deepcopy(model), copy.deepcopy(model)
    options = {"world": WORLD, "max_norm": 0.5, "zero": zero, "check_every": 2}
    optimizer = ShardedMuon(muon_groups(model), adjust_lr_fn=scaling, **SETTINGS, **options)
    matrices, vectors = (group["params"] for group in muon_groups(alone))
    peers = [
        torch.optim.Muon(matrices, SETTINGS["lr"], adjust_lr_fn=scaling),
        torch.optim.AdamW(vectors, **SETTINGS),
    ]
    for step in range(4):
        optimizer.zero_grad()
        squared_output(model, own(batch_at(step))).backward()
        optimizer.step()
        alone.zero_grad()
        squared_output(alone, batch_at(step)).backward()
        norm = nn.utils.clip_grad_norm_(alone.parameters(), 0.5)
        assert_near(torch.tensor(optimizer.report.grad_norm), norm, "the norm", 1e-2)
        for peer in peers:
            peer.step()
    for name, first in start.named_parameters():
        ours, theirs = model.get_parameter(name), alone.get_parameter(name)
        assert same_on_all_ranks(ours)
        # PyTorch orthogonalizes in bf16.
        assert_near(ours - first, theirs - first, name, 0.1 if first.dim() == 2 else 1e-2)
    optimizer.consolidate_state_dict()
    if RANK == 0:
        ours, theirs = (each.state_dict()["state"][0] for each in (optimizer, peers[0]))
        assert_near(ours["momentum_buffer"], theirs["momentum_buffer"], "the momentum", 1e-2)


def test_muon_refuses_a_vector():
    with pytest.raises(lockstep.TensorError, match=r"0\.bias.*use_muon=False"):
        ShardedMuon(perceptron().named_parameters(), world=WORLD)


def test_bf16_moments():
    twins = Twins(moment_dtype=torch.bfloat16)
    for step in range(3):
        twins.backward(batch_at(step))
        twins.optimizer.step()
        twins.step_alone(batch_at(step))
    twins.optimizer.consolidate_state_dict()
    if RANK == 0:
        ours, theirs = (
            o.state_dict()["state"][0]["exp_avg"] for o in (twins.optimizer, twins.adamw)
        )
        assert ours.equal(ours.bfloat16().float())
        assert_near(ours, theirs, "m", 2e-2)
