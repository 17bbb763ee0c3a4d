import io
from pathlib import Path

import pytest
import torch
from support import RANK, RANKS, WORLD, Twins, batch_at, own, perceptron, sharded, squared_output
from torch import nn

import lockstep
from lockstep.torch import Checkpoints, LossScaling

FIXTURE = Path(__file__).parents[2] / "fixtures" / "checkpoint-v1" / "pytorch"


def state_dict_on_all_ranks(optimizer):
    optimizer.consolidate_state_dict()
    stream = io.BytesIO()
    torch.save(optimizer.state_dict() if RANK == 0 else None, stream)
    return torch.load(io.BytesIO(WORLD.broadcast(stream.getvalue())))


def test_a_run_moves_to_adamw_and_back():
    twins = Twins(adamw={"amsgrad": True})
    twins.train()
    twins.adamw = torch.optim.AdamW(twins.alone.named_parameters(), lr=9)
    twins.adamw.load_state_dict(state_dict_on_all_ranks(twins.optimizer))
    twins.train(range(3, 5))
    twins.assert_same()

    twins.optimizer = sharded(twins.model.named_parameters(), lr=9, amsgrad=True)
    twins.optimizer.load_state_dict(twins.adamw.state_dict())
    twins.train(range(5, 7))
    twins.assert_same()


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda saved: saved.pop("state"), "no optimizer's state dict"),
        (lambda saved: saved["param_groups"][0]["params"].pop(), r"groups of \[3\]"),
        (lambda saved: saved["param_groups"][0].pop("betas"), "not one of AdamW"),
        (lambda saved: saved["param_groups"][0].update(amsgrad=True), "amsgrad=True"),
        (lambda saved: saved["param_groups"][0]["param_names"].reverse(), "another order"),
        (lambda saved: saved["state"][2].update(exp_avg=torch.ones(1)), "exp_avg of .* 2.weight"),
        (lambda saved: saved["state"][2]["exp_avg_sq"].neg_(), "negative or not finite"),
        (lambda saved: saved["state"][2].pop("step"), "count of steps for 2.weight"),
        (lambda saved: saved["param_groups"][0].update(lr=-1), "lr"),
    ],
)
def test_a_bad_state_dict_changes_nothing(damage, cause):
    twins = Twins()
    twins.train([0])
    saved = state_dict_on_all_ranks(twins.optimizer)
    twins.train([1])
    damage(saved)
    with pytest.raises(lockstep.InputError, match=cause):
        twins.optimizer.load_state_dict(saved)
    twins.train([2])
    twins.assert_same()


class Run:
    def __init__(self, seed):
        torch.manual_seed(seed)
        self.model = nn.Sequential(nn.BatchNorm1d(8), perceptron()).bfloat16()
        scaling = LossScaling(4, growth_interval=2)
        self.optimizer = sharded(
            self.model.named_parameters(), loss_scaling=scaling, buffers_of=self.model
        )
        self.scheduler = torch.optim.lr_scheduler.ExponentialLR(self.optimizer, 0.5)

    def train(self, steps):
        for step in steps:
            self.optimizer.zero_grad()
            loss = squared_output(self.model, own(batch_at(step)).bfloat16())
            self.optimizer.scale(loss).backward()
            self.optimizer.step()
            self.scheduler.step()
        self.optimizer.broadcast_buffers()

    def assert_equal(self, other):
        for ours, theirs in [
            (self.model.state_dict(), other.model.state_dict()),
            *(
                (state_dict_on_all_ranks(self.optimizer)[key], saved[key])
                for saved in [state_dict_on_all_ranks(other.optimizer)]
                for key in ("state", "lockstep_masters")
            ),
        ]:
            torch.testing.assert_close(ours, theirs, rtol=0, atol=0)


def test_a_checkpoint_resumes_to_the_bit(folder):
    unbroken, resumed = Run(0), Run(1)
    checkpoints = Checkpoints(unbroken.optimizer, folder)
    assert checkpoints.resume() is None
    unbroken.train(range(3))
    checkpoints.save(3, unbroken.scheduler.state_dict())
    del checkpoints
    unbroken.train(range(3, 6))

    found = Checkpoints(resumed.optimizer, folder).resume()
    assert (found.step, found.changes) == (3, [])
    resumed.scheduler.load_state_dict(found.extra)
    resumed.train(range(3, 6))
    resumed.assert_equal(unbroken)
    assert resumed.optimizer.report.loss_scale == 16


def test_a_background_save_holds_the_state_as_it_was(folder):
    first, second = Run(0), Run(1)
    checkpoints = Checkpoints(first.optimizer, folder, 1, keep_every=2, background=True)
    for step in range(5):
        first.train([step])
        checkpoints.save(step + 1, first.scheduler.state_dict())
    first.train([5])
    checkpoints.wait()
    assert sorted(path.name[-1] for path in folder.glob("step-*")) == ["2", "4", "5"]
    del checkpoints

    second.scheduler.load_state_dict(Checkpoints(second.optimizer, folder).resume().extra)
    second.train([5])
    second.assert_equal(first)


def test_a_state_dict_keeps_the_masters():
    first, second = Run(0), Run(1)
    first.train(range(3))
    second.model.load_state_dict(first.model.state_dict())
    second.optimizer.load_state_dict(state_dict_on_all_ranks(first.optimizer))
    second.assert_equal(first)


def test_the_first_format_loads_on_any_ranks():
    """Four ranks saved it after one step at a rate of 0.25, with gradients of 2 and -4."""
    model = nn.BatchNorm1d(3)
    optimizer = sharded(model.named_parameters(), weight_decay=0, eps=1e-8, buffers_of=model)
    assert optimizer.load(FIXTURE).extra == {"epoch": 7}
    assert optimizer.param_groups[0]["lr"] == 0.25
    assert model.running_mean.tolist() == [1, 2, 3]
    assert model.weight.tolist() == pytest.approx([0.75] * 3)
    assert model.bias.tolist() == pytest.approx([0.25] * 3)
    state = state_dict_on_all_ranks(optimizer)["state"]
    assert state[0]["exp_avg"].tolist() == pytest.approx([0.2] * 3)
    assert state[1]["exp_avg_sq"].tolist() == pytest.approx([0.016] * 3)
    assert state[1]["step"] == 1


def test_tensors_are_matched_by_name(folder):
    model, other = perceptron(), perceptron()
    sharded(model.named_parameters()).save(folder / "saved")
    loaded = sharded(reversed(list(other.named_parameters())), max_norm=2).load(folder / "saved")
    assert all(map(torch.equal, model.parameters(), other.parameters()))
    assert len(loaded.changes) == 1
    assert "max_norm" in loaded.changes[0]

    with pytest.raises(lockstep.UsageError, match=r"model.named_parameters\(\)"):
        sharded(model.parameters()).save(folder / "unnamed")
    with pytest.raises(lockstep.StateError, match="another model: it has no bias"):
        sharded(model[0].named_parameters()).load(folder / "saved")
    with pytest.raises(lockstep.CheckpointError, match="missing"):
        sharded(model.named_parameters()).load(folder / "missing")


def test_an_extra_that_could_run_code_is_loaded_only_when_asked(folder):
    optimizer = sharded(perceptron().named_parameters())
    optimizer.save(folder / "saved", range(3))
    with pytest.raises(lockstep.StateError, match=r"weights_only=False.*have been loaded"):
        optimizer.load(folder / "saved")
    assert optimizer.load(folder / "saved", weights_only=False).extra == range(3)


@pytest.mark.skipif(RANKS == 1, reason="one rank holds all of the state")
def test_a_state_dict_is_never_partial_or_stale():
    twins = Twins()
    twins.optimizer.consolidate_state_dict()
    twins.train([0])
    with pytest.raises(lockstep.UsageError, match="consolidate_state_dict"):
        twins.optimizer.state_dict()
