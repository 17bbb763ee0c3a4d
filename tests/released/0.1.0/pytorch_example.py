"""A small transformer learns the bytes of a text, on any number of ranks.

mpirun -np 2 --bind-to none python train.py [--text FILE] [--fp16] [--checkpoints FOLDER]
"""

import argparse
import contextlib
from pathlib import Path

import torch
from torch import nn

import lockstep
from lockstep.torch import Checkpoints, ShardedAdamW

WIDTH, CONTEXT, BATCH, MICRO_BATCHES = 64, 32, 8, 2


class Model(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.tokens = nn.Embedding(256, WIDTH)
        self.positions = nn.Parameter(torch.zeros(CONTEXT, WIDTH))
        self.block = nn.TransformerEncoderLayer(WIDTH, 4, 4 * WIDTH, 0, batch_first=True)
        self.head = nn.Linear(WIDTH, 256)

    def forward(self, windows: torch.Tensor) -> torch.Tensor:
        mask = nn.Transformer.generate_square_subsequent_mask(CONTEXT, windows.device)
        hidden = self.block(self.tokens(windows[:, :-1]) + self.positions, mask, is_causal=True)
        return nn.functional.cross_entropy(self.head(hidden).mT, windows[:, 1:])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--text", type=Path, default=Path(__file__))
    parser.add_argument("--steps", type=int, default=200)
    parser.add_argument("--fp16", action="store_true")
    parser.add_argument("--checkpoints", type=Path, help="where to save, and to resume from")
    args = parser.parse_args()

    world = lockstep.World(device="auto" if torch.cuda.is_available() else "cpu")
    torch.set_num_threads(world.threads)
    model = Model().to(world.device)
    optimizer = ShardedAdamW(
        model.named_parameters(), lr=3e-3, max_norm=1.0, loss_scaling=args.fp16, world=world
    )
    scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, args.steps)

    done = 0
    checkpoints = Checkpoints(optimizer, args.checkpoints) if args.checkpoints else None
    if checkpoints and (resumed := checkpoints.resume()):
        done = resumed.step
        scheduler.load_state_dict(resumed.extra)

    text = torch.tensor(list(args.text.read_bytes()), device=world.device)
    windows = text.unfold(0, CONTEXT + 1, 1)
    for step in range(done + 1, args.steps + 1):
        torch.manual_seed(step * world.size + world.rank)
        optimizer.zero_grad()
        for left in reversed(range(MICRO_BATCHES)):
            with torch.autocast(text.device.type, torch.float16, enabled=args.fp16):
                loss = model(windows[torch.randint(len(windows), (BATCH,))])
            with optimizer.no_sync() if left else contextlib.nullcontext():
                torch.autograd.backward(optimizer.scale(loss / MICRO_BATCHES))
        optimizer.step()
        scheduler.step()

        if step % 50 == 0 or step == args.steps:
            if checkpoints:
                checkpoints.save(step, scheduler.state_dict())
            if world.rank == 0:
                print(f"step {step}: loss {loss.item():.3f}, norm {optimizer.report.grad_norm:.3f}")


if __name__ == "__main__":
    main()
