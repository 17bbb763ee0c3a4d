"""PyTorch doing the work of `lockstep bench step` or `lockstep train`, on one rank or several.

With --lockstep, its optimizer is ShardedAdamW. Rank 0 prints {"median_ms": ...}, for compare.py.
"""

import argparse
import json
import os
import statistics
import time
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")  # Huge pages, as Lockstep has them.

import torch
import torch.distributed as dist
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.nn.parallel import DistributedDataParallel

RANK = int(os.environ.get("OMPI_COMM_WORLD_RANK") or os.environ.get("RANK", "0"))
RANKS = int(os.environ.get("OMPI_COMM_WORLD_SIZE") or os.environ.get("WORLD_SIZE", "1"))
WARM_UP_STEPS = 2
LOSS_SCALE = 1024.0

# What happens off the clock before each step, and the step.
Work = tuple[Callable[[], object], Callable[[], object]]


def make_optimizer(parameters: Iterable[torch.Tensor], zero: bool) -> Any:
    if zero:
        return ZeroRedundancyOptimizer(list(parameters), torch.optim.AdamW, fused=True)
    return torch.optim.AdamW(parameters, fused=True)


class MuonAndAdamW:
    """With `zero`, each rank updates whole matrices of its own, and broadcasts them."""

    def __init__(self, model: torch.nn.Module, zero: bool) -> None:
        named = dict(model.named_parameters())
        hidden = [
            named.pop(name) for name, p in list(named.items()) if ".h." in name and p.dim() == 2
        ]
        scaling = "match_rms_adamw"
        self.parts = [
            make_optimizer(named.values(), False),
            ZeroRedundancyOptimizer(hidden, torch.optim.Muon, adjust_lr_fn=scaling)
            if zero
            else torch.optim.Muon(hidden, adjust_lr_fn=scaling),
        ]

    def zero_grad(self) -> None:
        for part in self.parts:
            part.zero_grad()

    def step(self) -> None:
        for part in self.parts:
            part.step()


def plain_traffic(size: int) -> Work:
    """Moves so many bytes, half of them each way, with no arithmetic to speak of."""
    source = torch.ones(size // 8)
    # On a CPU, a copy would read its target too.
    target = torch.empty_like(source) if source.is_cuda else source
    return lambda: None, lambda: target.copy_(source) if source.is_cuda else source.neg_()


def matmuls_alone(config_file: Path, tokens: int, dtype: torch.dtype) -> Work:
    """The three matmuls of each of a GPT-2's linear layers, and nothing between them."""
    config = json.loads(config_file.read_text())
    width = config["n_embd"]
    block = [(width, 3 * width), (width, width), (width, 4 * width), (4 * width, width)]
    head = (width, -(-config["vocab_size"] // 64) * 64)
    operands = {
        (i, o): [
            torch.randn(shape, dtype=dtype) for shape in [(tokens, i), (i, o), (tokens, o)] * 2
        ]
        for i, o in [*block, head]
    }

    def step() -> None:
        for shape in [*block * config["n_layer"], head]:
            x, w, dy, dx, dw, y = operands[shape]
            torch.mm(x, w, out=y)
            torch.mm(dy, w.T, out=dx)
            torch.mm(x.T, dy, out=dw)

    return lambda: None, step


def guarded_step(params: int, dtype: torch.dtype, zero: bool, gpu_style: bool) -> Work:
    """With 64 tensors whose gradients share one buffer, so each guard is a single call."""
    noise = LOSS_SCALE * torch.randn(params)
    gradients = torch.empty(params)
    masters = 0.02 * torch.randn(params)
    # In fp32 these two are the very same tensors.
    own_gradients, weights = gradients.to(dtype), masters.to(dtype)
    tensors = []
    for master, gradient in zip(masters.chunk(64), gradients.chunk(64), strict=True):
        tensors.append(torch.nn.Parameter(master))
        tensors[-1].grad = gradient
    optimizer = make_optimizer(tensors, zero)
    found_inf = torch.zeros(())
    if gpu_style:
        optimizer.found_inf = found_inf
    unscale = torch.tensor(1 / (LOSS_SCALE * RANKS))

    def step() -> None:
        if RANKS > 1:
            dist.all_reduce(own_gradients)
        if dtype != torch.float32:
            gradients.copy_(own_gradients)
        # What GradScaler.unscale_ and clip_grad_norm_ do.
        torch._amp_foreach_non_finite_check_and_unscale_([gradients], found_inf, unscale)
        gradients.mul_((1e-3 / (torch.linalg.vector_norm(gradients) + 1e-6)).clamp(max=1))
        # Told of found_inf, as GradScaler does it, the fused kernel skips by itself.
        if gpu_style or not found_inf.item():
            optimizer.step()
        if dtype != torch.float32:
            weights.copy_(masters)

    return lambda: own_gradients.copy_(noise), step


def lockstep_optimizer(parameters: Iterable[torch.Tensor], **options: Any) -> Any:
    from lockstep.torch import ShardedAdamW  # The other contests run without it.

    return ShardedAdamW(parameters, check_every=0, **options)


def users_step(params: int, zero: bool, lockstep: bool) -> Work:
    """The guarded step from the parts that a program uses. One all-reduce stands for DDP's."""
    noise, gradients = LOSS_SCALE * torch.randn(params), torch.empty(params)
    tensors = [torch.nn.Parameter(0.02 * torch.randn(params // 64)) for _ in range(64)]
    for tensor, gradient in zip(tensors, gradients.chunk(64), strict=True):
        tensor.grad = gradient
    if lockstep:
        ours = lockstep_optimizer(tensors, max_norm=1e-3, loss_scaling=True)
        return lambda: (ours.scale(torch.ones(())), gradients.copy_(noise)), ours.step

    optimizer, scaler = make_optimizer(tensors, zero), torch.amp.GradScaler("cpu", LOSS_SCALE)

    def step() -> None:
        dist.all_reduce(gradients)
        scaler.unscale_(optimizer)
        torch.nn.utils.clip_grad_norm_(tensors, 1e-3, foreach=True)
        scaler.step(optimizer)
        scaler.update()

    return lambda: (scaler.scale(torch.ones(())), gradients.copy_(noise)), step


def shard_by_blocks(model: Any) -> None:
    from torch.distributed.fsdp import fully_shard  # Slow to import.

    for block in model.transformer.h:
        fully_shard(block)
    fully_shard(model)


def training_step(args: argparse.Namespace) -> Work:
    from transformers import GPT2Config, GPT2LMHeadModel  # Slow to import.

    gpu_style, lockstep = args.gpu_style, args.lockstep
    in_bf16 = gpu_style or args.dtype == "bf16"
    config = GPT2Config.from_json_file(args.config)
    config.activation_function = "gelu_pytorch_tanh"  # The same function, in one kernel.
    config.use_cache = False
    config._attn_implementation = "sdpa"
    if gpu_style:
        config.vocab_size = -(-config.vocab_size // 64) * 64  # Aligned logits are much faster.
    model: torch.nn.Module = GPT2LMHeadModel(config)
    if lockstep:
        optimizer = lockstep_optimizer(model.parameters(), max_norm=1.0)
    elif args.muon:
        if RANKS > 1:
            model = DistributedDataParallel(model, gradient_as_bucket_view=True)
        optimizer = MuonAndAdamW(model, args.zero)
    elif args.fully_shard:
        shard_by_blocks(model)
        optimizer = make_optimizer(model.parameters(), False)
    else:
        if RANKS > 1:
            model = DistributedDataParallel(model, gradient_as_bucket_view=True)
        optimizer = make_optimizer(model.parameters(), args.zero)
    tokens = torch.randint(config.vocab_size, (args.batch // RANKS, config.n_positions + 1))

    def loss_of(inputs: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
        logits = model(inputs).logits
        return torch.nn.functional.cross_entropy(logits.flatten(0, 1), targets.flatten())

    forward = torch.compile(loss_of) if gpu_style or args.compile else loss_of

    def step() -> None:
        optimizer.zero_grad()
        with torch.autocast(tokens.device.type, torch.bfloat16, enabled=in_bf16):
            loss = forward(tokens[:, :-1], tokens[:, 1:])
        loss.backward()
        if not lockstep:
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
    job.add_argument(
        "--users-params", type=int, help="the same, with GradScaler and clip_grad_norm_"
    )
    job.add_argument("--config", type=Path, help="time the training of this GPT-2")
    job.add_argument("--traffic", type=int, help="time the moving of so many bytes")
    job.add_argument("--matmuls", type=Path, help="time the matmuls of this GPT-2")
    parser.add_argument("--tokens", type=int, default=1024, help="of those matmuls")
    parser.add_argument("--dtype", choices=["fp32", "bf16"], default="fp32")
    parser.add_argument("--compile", action="store_true", help="train under torch.compile")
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
    parser.add_argument("--fully-shard", action="store_true", help="use FSDP, in place of DDP")
    parser.add_argument("--muon", action="store_true", help="train with torch.optim.Muon")
    parser.add_argument("--lockstep", action="store_true", help="use ShardedAdamW")
    parser.add_argument(
        "--store", type=Path, help="a new file through which the ranks of mpirun meet"
    )
    args = parser.parse_args()

    torch.set_num_threads(args.threads)
    if RANKS > 1:
        os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
        meeting = f"file://{args.store}" if args.store else "env://"
        dist.init_process_group("gloo", meeting, world_size=RANKS, rank=RANK)
    with torch.device(args.device):
        dtype = torch.float32 if args.dtype == "fp32" else torch.bfloat16
        if args.traffic:
            work = plain_traffic(args.traffic // RANKS)
        elif args.matmuls:
            work = matmuls_alone(args.matmuls, args.tokens // RANKS, dtype)
        elif args.params:
            work = guarded_step(args.params, dtype, args.zero, args.gpu_style)
        elif args.users_params:
            work = users_step(args.users_params, args.zero, args.lockstep)
        else:
            work = training_step(args)
    synchronize = torch.cuda.synchronize if args.device == "cuda" else torch.cpu.synchronize
    result = {"median_ms": median_ms(work, args.steps, synchronize)}
    if RANK == 0:
        print(json.dumps(result), flush=True)
    if RANKS > 1 and not args.lockstep:
        dist.barrier()
        os._exit(0)  # Tearing gloo down after ZeroRedundancyOptimizer can hang.


if __name__ == "__main__":
    main()
