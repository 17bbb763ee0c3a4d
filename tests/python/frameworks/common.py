"""Each job is run as `JOB stock FOLDER`, and then on two ranks as `JOB NAME FOLDER`.

It trains the same cases both times, and leaves what they end with in FOLDER/NAME/results.pt.
"""

import sys
import warnings
from pathlib import Path

import torch
from torch import nn

NAME, ROOT = sys.argv[1], Path(sys.argv[2])
IS_STOCK, FOLDER = NAME == "stock", ROOT / NAME
ROWS, STEP_ROWS, ACCUMULATE, VOCABULARY = 24, 8, 2, 20
# A gradient that is zero but for rounding needs this epsilon.
ADAMW = {"lr": 0.01, "eps": 1e-4, "weight_decay": 0.1}

for message in ("lockstep", "Seems like `optimizer.step", "Detected call of `lr_scheduler"):
    warnings.filterwarnings("error", message)


def rows():
    """Each has another number of targets. `total` is that of its whole step."""
    generator = torch.Generator().manual_seed(1)
    tokens = torch.randint(VOCABULARY, (ROWS, 10), generator=generator)
    lengths = torch.randint(2, 11, (ROWS, 1), generator=generator)
    labels = torch.where(torch.arange(10) < lengths, tokens, -100)
    totals = (lengths - 1).view(-1, STEP_ROWS).sum(1).repeat_interleave(STEP_ROWS)
    return [
        {"input_ids": ids, "labels": targets, "total": total}
        for ids, targets, total in zip(tokens, labels, totals, strict=True)
    ]


class Bigrams(nn.Sequential):
    def __init__(self, seed):
        torch.manual_seed(seed)
        super().__init__(nn.Embedding(VOCABULARY, 16), nn.Linear(16, 16), nn.Linear(16, VOCABULARY))
        self[1].bias.requires_grad_(False)
        self.register_buffer("last_input", torch.zeros(10, dtype=torch.int64))


def loss_of(model, batch, ranks):
    """Its mean over a step's micro-batches and ranks is the mean over the step's tokens."""
    model.last_input.copy_(batch["input_ids"][0])
    logits = model(batch["input_ids"][:, :-1]).float()
    total = nn.functional.cross_entropy(logits.mT, batch["labels"][:, 1:], reduction="sum")
    return total / batch["total"][0] * ACCUMULATE * ranks


def weights_of(model):
    """It checks that all ranks have the same, buffers included."""
    assert not any(isinstance(m, nn.parallel.DistributedDataParallel) for m in model.modules())
    if not IS_STOCK:
        assert torch.distributed.get_world_size() == 2
        for name, tensor in model.state_dict().items():
            torch.distributed.broadcast(first := tensor.clone(), src=0)
            assert first.equal(tensor), name
    return {name: parameter.detach().clone() for name, parameter in model.named_parameters()}


def keep(results):
    if IS_STOCK or torch.distributed.get_rank() == 0:
        torch.save(results, FOLDER / "results.pt")
    if not IS_STOCK:
        torch.distributed.barrier()
