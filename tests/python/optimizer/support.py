"""Every rank runs every test, with PyTorch alone on the whole batch beside it as the oracle."""

import copy
import os

import torch
from torch import nn

import lockstep
from lockstep.torch import ShardedAdamW

DEVICE = os.environ.get("LOCKSTEP_TEST_DEVICE", "cpu")
WORLD = lockstep.World(device=DEVICE, threads=1, timeout=120, share_gpu=DEVICE == "cuda")
RANK, RANKS = WORLD.rank, WORLD.size
BATCH = 12
# A gradient that is zero but for rounding, such as that of a key's bias, needs this epsilon.
SETTINGS = {"lr": 0.01, "eps": 1e-4, "weight_decay": 0.1}

torch.set_num_threads(1)
torch.set_default_device(WORLD.device)
torch.backends.cudnn.allow_tf32 = False


def own(batch):
    return batch.chunk(RANKS)[RANK]


def batch_at(step, *shape):
    generator = torch.Generator("cpu").manual_seed(step)
    return torch.randn(BATCH, *shape or (8,), generator=generator, device="cpu").to(WORLD.device)


def perceptron():
    return nn.Sequential(nn.Linear(8, 300), nn.Tanh(), nn.Linear(300, 3))


def squared_output(model, batch):
    return (model(batch).float() - 1).square().mean()


def sharded(parameters, **options):
    # Several buckets. Checked steps do not overlap reduction with backward, and the others do.
    defaults = {"world": WORLD, "bucket_size": 1, "check_every": 3, "compare_every": 3}
    return ShardedAdamW(parameters, **SETTINGS | defaults | options)


def same_on_all_ranks(tensor):
    data = bytes(tensor.detach().cpu().contiguous().flatten().view(torch.uint8).tolist())
    return WORLD.broadcast(data) == data


def assert_near(actual, expected, what, tolerance=1e-4):
    actual, expected = (each.detach().cpu().double() for each in (actual, expected))
    assert (actual - expected).norm() <= tolerance * expected.norm() + 1e-8, what


class Twins:
    """One model twice: sharded over the ranks, and alone under torch.optim.AdamW."""

    def __init__(
        self,
        make=perceptron,
        loss=squared_output,
        parameters=nn.Module.named_parameters,
        adamw=None,
        **options,
    ):
        torch.manual_seed(0)
        self.alone = make()
        self.start = copy.deepcopy(self.alone)
        torch.manual_seed(RANK)  # All ranks must take rank 0's.
        self.model = make()
        self.loss, self.max_norm = loss, options.get("max_norm")
        self.adamw = torch.optim.AdamW(parameters(self.alone), **SETTINGS | (adamw or {}))
        self.optimizer = sharded(parameters(self.model), **adamw or {}, **options)

    def step_alone(self, batch):
        self.adamw.zero_grad()
        self.loss(self.alone, batch).backward()
        norm = nn.utils.clip_grad_norm_(self.alone.parameters(), self.max_norm or torch.inf)
        self.adamw.step()
        return norm

    def backward(self, batch):
        self.optimizer.zero_grad()
        self.optimizer.scale(self.loss(self.model, own(batch))).backward()

    def step(self, batch):
        self.backward(batch)
        self.optimizer.step()
        assert not self.optimizer.report.skipped
        norm = torch.tensor(self.optimizer.report.grad_norm)
        assert_near(norm, self.step_alone(batch), "the norm")

    def train(self, steps=range(3)):
        for step in steps:
            self.step(batch_at(step))

    def assert_same(self):
        """In each parameter's whole update, its moments and its count."""
        triples = self.model.named_parameters(), self.alone.parameters(), self.start.parameters()
        for (name, ours), theirs, start in zip(*triples, strict=True):
            assert same_on_all_ranks(ours), name
            assert_near(ours - start, theirs - start, name, 1e-3)
        self.optimizer.consolidate_state_dict()
        if RANK == 0:
            ours, theirs = self.optimizer.state_dict()["state"], self.adamw.state_dict()["state"]
            assert ours.keys() == theirs.keys()
            for position, state in theirs.items():
                assert ours[position].keys() == state.keys()
                for key, values in state.items():
                    assert_near(ours[position][key], values, f"{key} of parameter {position}")
