"""PyTorch doing the work of `lockstep bench step` or `lockstep train`, alone or under mpirun.

Rank 0 prints {"median_ms": ...}. compare.py runs it.
"""

import argparse
import json
import os
import statistics
import time
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.nn.parallel import DistributedDataParallel

RANK = int(os.environ.get("OMPI_COMM_WORLD_RANK", "0"))
RANKS = int(os.environ.get("OMPI_COMM_WORLD_SIZE", "1"))
WARM_UP_STEPS = 2
LOSS_SCALE = 1024.0

# What happens off the clock before each step, and the step.
Work = tuple[Callable[[], object], Callable[[], object]]


def make_optimizer(parameters: Iterable[torch.Tensor], zero: bool) -> Any:
    if zero:
        return ZeroRedundancyOptimizer(list(parameters), torch.optim.AdamW, fused=True)
    return torch.optim.AdamW(parameters, fused=True)


def plain_copy(params: int) -> Work:
    """Moves the 32 bytes per parameter that a guarded fp32 step cannot do without."""
    source, target = torch.zeros(4 * params), torch.empty(4 * params)
    return lambda: None, lambda: target.copy_(source)


def guarded_step(params: int, zero: bool, gpu_style: bool) -> Work:
    """With 64 tensors whose gradients share one buffer, so each guard is a single call."""
    noise = LOSS_SCALE * torch.randn(params)
    gradients = torch.empty(params)
    tensors = []
    for gradient in gradients.chunk(64):
        tensors.append(torch.nn.Parameter(0.02 * torch.randn_like(gradient)))
        tensors[-1].grad = gradient
    optimizer = make_optimizer(tensors, zero)
    found_inf = torch.zeros(())
    if gpu_style:
        optimizer.found_inf = found_inf
    unscale = torch.tensor(1 / (LOSS_SCALE * RANKS))

    def step() -> None:
        if RANKS > 1:
            dist.all_reduce(gradients)
        # What GradScaler.unscale_ and clip_grad_norm_ do.
        torch._amp_foreach_non_finite_check_and_unscale_([gradients], found_inf, unscale)
        gradients.mul_((1e-3 / (torch.linalg.vector_norm(gradients) + 1e-6)).clamp(max=1))
        # Told of found_inf, as GradScaler does it, the fused kernel skips by itself.
        if gpu_style or not found_inf.item():
            optimizer.step()

    return lambda: gradients.copy_(noise), step


def training_step(config_file: Path, batch: int, zero: bool, gpu_style: bool) -> Work:
    from transformers import GPT2Config, GPT2LMHeadModel  # Slow to import.

    config = GPT2Config.from_json_file(config_file)
    config.activation_function = "gelu_pytorch_tanh"  # The same function, in one kernel.
    config.use_cache = False
    config._attn_implementation = "sdpa"
    if gpu_style:
        config.vocab_size = -(-config.vocab_size // 64) * 64  # Aligned logits are much faster.
    model: torch.nn.Module = GPT2LMHeadModel(config)
    if RANKS > 1:
        model = DistributedDataParallel(model, gradient_as_bucket_view=True)
    optimizer = make_optimizer(model.parameters(), zero)
    tokens = torch.randint(config.vocab_size, (batch // RANKS, config.n_positions + 1))

    def loss_of(inputs: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
        logits = model(inputs).logits
        return torch.nn.functional.cross_entropy(logits.flatten(0, 1), targets.flatten())

    forward = torch.compile(loss_of) if gpu_style else loss_of

    def step() -> None:
        optimizer.zero_grad()
        with torch.autocast(tokens.device.type, torch.bfloat16, enabled=gpu_style):
            loss = forward(tokens[:, :-1], tokens[:, 1:])
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0, foreach=True)
        optimizer.step()

    return lambda: tokens.random_(config.vocab_size), step


def median_ms(work: Work, steps: int, synchronize: Callable[[], object]) -> float:
    prepare, step = work
    times = torch.zeros(WARM_UP_STEPS + steps, device="cpu")
    for index in range(len(times)):
        prepare()
        synchronize()
        if RANKS > 1:
            dist.barrier()
        start = time.perf_counter()
        step()
        synchronize()
        times[index] = 1e3 * (time.perf_counter() - start)
    if RANKS > 1:
        dist.all_reduce(times, dist.ReduceOp.MAX)
    return float(statistics.median(times[WARM_UP_STEPS:].tolist()))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    job = parser.add_mutually_exclusive_group(required=True)
    job.add_argument("--params", type=int, help="time the guarded step on so many parameters")
    job.add_argument("--config", type=Path, help="time the training of this GPT-2")
    job.add_argument("--copy", type=int, help="time a copy with the traffic of that step")
    parser.add_argument(
        "--device", choices=["cpu", "cuda"], default="cpu", help="cuda is for one rank"
    )
    parser.add_argument(
        "--gpu-style", action="store_true", help="no host reads; train in bf16 under torch.compile"
    )
    parser.add_argument("--batch", type=int, default=8)
    parser.add_argument("--steps", type=int, default=10)
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--zero", action="store_true", help="use ZeroRedundancyOptimizer")
    parser.add_argument("--store", type=Path, help="a new file through which the ranks meet")
    args = parser.parse_args()

    torch.set_num_threads(args.threads)
    if RANKS > 1:
        os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
        dist.init_process_group("gloo", f"file://{args.store}", world_size=RANKS, rank=RANK)
    with torch.device(args.device):
        if args.copy:
            work = plain_copy(args.copy)
        elif args.params:
            work = guarded_step(args.params, args.zero, args.gpu_style)
        else:
            work = training_step(args.config, args.batch, args.zero, args.gpu_style)
    synchronize = torch.cuda.synchronize if args.device == "cuda" else torch.cpu.synchronize
    result = {"median_ms": median_ms(work, args.steps, synchronize)}
    if RANK == 0:
        print(json.dumps(result), flush=True)
    if RANKS > 1:
        dist.barrier()
        os._exit(0)  # Tearing gloo down after ZeroRedundancyOptimizer can hang.


if __name__ == "__main__":
    main()
