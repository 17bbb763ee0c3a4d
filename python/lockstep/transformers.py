"""transformers.Trainer, with Lockstep's step in place of DDP and the optimizer's own."""

from pathlib import Path
from typing import Any

import torch
import transformers
from transformers.trainer import OPTIMIZER_NAME, SCHEDULER_NAME

from ._frameworks import storage
from .accelerate import Accelerator
from .torch import LazyNorm

__all__ = ["Trainer"]


class Trainer(transformers.Trainer):
    """It takes the same arguments. For a subclass: `class Mine(Trainer, Seq2SeqTrainer)`.

    For zero=2, Muon and the like, pass such as optimizer_cls_and_kwargs=(ShardedAdamW, {...}).
    """

    def create_accelerator_and_postprocess(self) -> None:
        super().create_accelerator_and_postprocess()
        # Trainer has no hook for the class, and ours has no state of its own to set up.
        self.accelerator.__class__ = Accelerator
        self.accelerator._require_plain_data_parallelism()

    def log(self, logs: dict[str, Any], *args: Any, **kwargs: Any) -> None:
        if isinstance(logs.get("grad_norm"), LazyNorm):
            logs["grad_norm"] = float(logs["grad_norm"])
        super().log(logs, *args, **kwargs)

    # Trainer has no hook for a sharded optimizer, and would ask only rank 0 for its state.

    def _save_optimizer_and_scheduler(self, output_dir: str) -> None:
        storage.save(self.optimizer.optimizer, Path(output_dir, OPTIMIZER_NAME))
        if self.args.should_save:
            torch.save(self.lr_scheduler.state_dict(), Path(output_dir, SCHEDULER_NAME))

    def _load_optimizer_and_scheduler(self, checkpoint: str | None) -> None:
        if checkpoint is None:
            return
        optimizer_file, scheduler_file = (
            Path(checkpoint, n) for n in (OPTIMIZER_NAME, SCHEDULER_NAME)
        )
        # With `save_only_model` there is neither.
        if storage.is_saved(optimizer_file) or scheduler_file.exists():
            storage.load(self.optimizer.optimizer, optimizer_file)
            self.lr_scheduler.load_state_dict(torch.load(scheduler_file, weights_only=True))
