"""A GPT-2 under transformers' Trainer, stock or Lockstep's, on CPU ranks of torchrun.

Rank 0 prints its median step, its peak memory, and the largest share of the gradients that it held.
"""

import argparse
import json
import resource
import statistics
import tempfile
import time
from pathlib import Path
from typing import Any

import torch
import transformers

WARM_UP_STEPS = 2


class StepTimer(transformers.TrainerCallback):
    def __init__(self) -> None:
        self.ends: list[float] = []

    def on_step_end(self, *_: Any, **__: Any) -> None:
        self.ends.append(time.perf_counter())

    def median_ms(self) -> float:
        ends = torch.tensor(self.ends[WARM_UP_STEPS - 1 :], dtype=torch.float64)
        return float(1e3 * statistics.median(ends.diff().tolist()))


class GradientMeter:
    """Its hooks run before the optimizer's, and so count a gradient before it can be freed."""

    def __init__(self, model: torch.nn.Module) -> None:
        self._parameters = list(model.parameters())
        self._total = sum(parameter.numel() for parameter in self._parameters)
        self.largest_share = 0.0
        for parameter in self._parameters:
            parameter.register_post_accumulate_grad_hook(self._count)

    def _count(self, _: torch.Tensor) -> None:
        held = sum(p.numel() for p in self._parameters if type(p.grad) is torch.Tensor)
        self.largest_share = max(self.largest_share, held / self._total)


def make_trainer(zero: int | None, *arguments: Any, **options: Any) -> transformers.Trainer:
    if zero is None:
        return transformers.Trainer(*arguments, **options)
    from lockstep.torch import ShardedAdamW
    from lockstep.transformers import Trainer

    own = (ShardedAdamW, {"zero": zero}) if zero != 1 else None
    trainer: transformers.Trainer = Trainer(*arguments, optimizer_cls_and_kwargs=own, **options)
    return trainer


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--config", type=Path, required=True)
    parser.add_argument("--zero", type=int, help="use Lockstep's Trainer, at this ZeRO stage")
    parser.add_argument("--micro-batch", type=int, default=4)
    parser.add_argument("--steps", type=int, default=5)
    args = parser.parse_args()

    config = transformers.GPT2Config.from_json_file(args.config)
    config.activation_function = "gelu_pytorch_tanh"  # The same function, in one kernel.
    model = transformers.GPT2LMHeadModel(config)
    tokens = torch.randint(config.vocab_size, (256, config.n_positions))
    rows = [{"input_ids": row, "labels": row} for row in tokens]
    timer, meter = StepTimer(), GradientMeter(model)
    with tempfile.TemporaryDirectory() as scratch:
        settings = transformers.TrainingArguments(
            scratch,
            per_device_train_batch_size=args.micro_batch,
            max_steps=WARM_UP_STEPS + args.steps,
            save_strategy="no",
            use_cpu=True,
            ddp_find_unused_parameters=False,
            disable_tqdm=True,
        )
        trainer = make_trainer(args.zero, model, settings, train_dataset=rows, callbacks=[timer])
        trainer.remove_callback(transformers.PrinterCallback)
        trainer.train()
    if trainer.is_world_process_zero():
        result = {
            "median_ms": timer.median_ms(),
            "peak_rss_bytes": 1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss,
            "gradients_held": meter.largest_share,
        }
        print(json.dumps(result), flush=True)


if __name__ == "__main__":
    main()
