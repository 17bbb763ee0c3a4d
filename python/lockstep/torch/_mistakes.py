"""Looks for the mistakes in moving a DDP script over that would give wrong weights in silence."""

import traceback
import warnings
import weakref

import torch
from torch import nn

from .. import _launch
from .._core import StepReport, UsageError
from . import _models, _replicas
from ._backward import has_optimizer
from ._shards import Shards
from ._slot import Slot

# An edit through `.data` shows only in a checksum, which reads the gradients and waits for a GPU.
_FIRST_SUMMED_STEPS, _SUMMED_EVERY = 3, 500
_FRAMEWORKS = {
    "accelerate": "lockstep.accelerate.Accelerator",
    "transformers": "lockstep.transformers.Trainer",
    "lightning": "lockstep.lightning.LockstepStrategy",
    "pytorch_lightning": "lockstep.lightning.LockstepStrategy",
}


def advice_on_calling_framework() -> str | None:
    """If one of those is among the callers."""
    packages = (frame.f_globals.get("__package__") for frame, _ in traceback.walk_stack(None))
    callers = [name for each in packages if (name := str(each).partition(".")[0]) in _FRAMEWORKS]
    return f"with {callers[-1]}, use {_FRAMEWORKS[callers[-1]]}" if callers else None


def _warn(message: str) -> None:
    warnings.warn(f"lockstep: {message}", stacklevel=2)


class EditWatch:
    """Warns once of a gradient that changes between backward and the step."""

    def __init__(self, is_on: bool) -> None:
        self._is_on, self._steps = is_on, 0
        self._seen: dict[torch.Tensor, tuple[weakref.ref[torch.Tensor], int]] = {}
        self.checksums: dict[torch.Tensor, torch.Tensor] = {}

    def on_gradient(self, parameter: torch.Tensor) -> None:
        gradient = parameter.grad
        if gradient is None or gradient.layout != torch.strided:
            return
        self._seen[parameter] = weakref.ref(gradient), gradient._version
        if self._steps < _FIRST_SUMMED_STEPS or self._steps % _SUMMED_EVERY == 0:
            self.checksums[parameter] = _replicas.checksum(gradient)

    def check(self, slots: list[Slot]) -> None:
        slot = next(filter(self._was_edited, slots), None) if self._is_on else None
        if slot is None:
            return
        self._is_on = False
        if _models.is_under_ddp(slot.parameter):
            _warn("DistributedDataParallel (DDP) reduces the gradients too; unwrap the model")
            return
        _warn(
            f"the gradient of {slot.name} was changed between backward and the step. It is this "
            "rank's own, and not the average as under DDP. To clip, call "
            "optimizer.clip_grad_norm_(); if the change is meant, pass edits_gradients=True"
        )

    def begin_step(self, steps: int) -> None:
        self._steps = steps
        self.forget()

    def forget(self) -> None:
        self._seen.clear()
        self.checksums.clear()

    def _was_edited(self, slot: Slot) -> bool:
        gradient, seen = slot.parameter.grad, self._seen.get(slot.parameter)
        if seen is None or type(gradient) is not torch.Tensor:
            return False
        if seen[0]() is not gradient or seen[1] != gradient._version:
            return True
        checksum = self.checksums.get(slot.parameter)
        return checksum is not None and bool(checksum != _replicas.checksum(gradient))


class ModelWatch:
    """For what DDP did to the whole model. All its calls are collective."""

    def __init__(self, shards: Shards) -> None:
        self._shards, self._world = shards, shards.world
        self._models: list[weakref.ref[nn.Module]] | None = None
        self._has_warned = False

    def after_step(self, step: int, report: StepReport, gradient_checksum: int) -> None:
        if self._world.size == 1:
            return
        if step == 1:
            self._check_batch_norms()
            self._check_data(gradient_checksum, is_comparable=not report.skipped)
        period = self._shards.settings.compare_every
        # By the second step, another optimizer has made its first.
        if period and (step == 2 or step % period == 0):
            self.compare_other_parameters()

    def compare_other_parameters(self) -> None:
        if self._world.size == 1 or self._has_warned:
            return
        others = {
            name: parameter
            for model in self._find_models()
            for name, parameter in model.named_parameters()
            if parameter not in self._shards.names and not has_optimizer(parameter)
        }
        if names := _replicas.differing(others, self._world):
            self._has_warned = True
            _warn(
                f"the ranks differ in {len(names)} parameter(s) outside this optimizer, such as "
                f"{min(names)}. Give it those too, frozen or not; or start them alike, and before "
                "their own optimizer's step set p.grad = world.mean(p.grad)"
            )

    def _find_models(self) -> list[nn.Module]:
        if self._models is None:
            self._models = [weakref.ref(each) for each in _models.owners_of(self._shards.names)]
        return [model for reference in self._models if (model := reference()) is not None]

    def _check_batch_norms(self) -> None:
        modules = (module for model in self._find_models() for module in model.modules())
        has_one = any(isinstance(module, nn.SyncBatchNorm) for module in modules)
        if has_one and not _launch.process_group_size():
            _warn("SyncBatchNorm syncs nothing until you call world.init_torch_distributed()")

    def _check_data(self, checksum: int, is_comparable: bool) -> None:
        own = str(checksum).encode()
        is_alike = self._world.sum(int(self._world.broadcast(own) == own)) == self._world.size
        is_alike &= is_comparable and checksum != 0
        advice = None if _launch.process_group_size() else advice_on_calling_framework()
        if advice and is_alike:
            raise UsageError(
                "every rank has trained on the same data, since the framework takes itself for "
                f"the only process; {advice}"
            )
        if advice:
            _warn(f"the framework does not know of the other ranks, and splits no data; {advice}")
        elif is_alike:
            _warn(
                "all ranks had the same gradients in the first step. Give each its own data, as by "
                "DistributedSampler(data, world.size, world.rank)"
            )
