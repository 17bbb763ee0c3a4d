"""accelerate.Accelerator, with Lockstep's step in place of DDP and the optimizer's own."""

import contextlib
import weakref
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import accelerate
import torch
from accelerate.optimizer import AcceleratedOptimizer
from accelerate.utils import DistributedType
from torch import nn

from ._core import OptionError, UsageError
from ._frameworks import clipping, ranks, replicas, storage, takeover
from ._frameworks.scaler import LossScaler, loss_scaling_of
from ._world import World
from .torch import LazyNorm, ShardedAdamW

__all__ = ["Accelerator"]

ranks.show_ranks_to_accelerate()
_started: weakref.WeakSet[nn.Module] = weakref.WeakSet()


class Accelerator(accelerate.Accelerator):
    """It takes the same arguments. All ranks must call save_state() and load_state().

    prepare() leaves a model unwrapped, and makes a torch.optim.AdamW into a ShardedAdamW. For
    zero=2, Muon and the like, give it an optimizer from lockstep.torch.
    """

    scaler: Any
    _optimizers: list["_PreparedOptimizer"]

    def prepare(self, *args: Any, device_placement: list[bool | None] | None = None) -> Any:
        # An optimizer can be sharded only once its parameters are on their device.
        placements = device_placement or [None] * len(args)
        placed = [
            self.prepare_model(each, placement) if isinstance(each, nn.Module) else each
            for each, placement in zip(args, placements, strict=True)
        ]
        return super().prepare(*placed, device_placement=device_placement)

    def prepare_model(
        self, model: nn.Module, device_placement: bool | None = None, evaluation_mode: bool = False
    ) -> nn.Module:
        self._require_plain_data_parallelism()
        if self.device.type == "cpu" and all(parameter.is_cpu for parameter in model.parameters()):
            device_placement = False  # Moving it to accelerate's "cpu:0" would copy it.
        prepared: nn.Module = super().prepare_model(model, device_placement, evaluation_mode=True)
        if not evaluation_mode and prepared not in _started:
            replicas.start_alike(prepared, self._world)
            _started.add(prepared)
        return prepared

    def prepare_optimizer(self, optimizer: Any, device_placement: bool | None = None) -> Any:
        if isinstance(optimizer, _PreparedOptimizer):
            if optimizer not in self._optimizers:
                self._optimizers.append(optimizer)
            return optimizer
        self._require_plain_data_parallelism()
        if not self._models:
            raise UsageError("prepare() the model before its optimizer, or in the same call")
        scaling = loss_scaling_of(self.scaler, len(self._optimizers) + 1)
        sharded = takeover.take_over(optimizer, self._models, self._world, scaling)
        if scaling:
            self.scaler = LossScaler(sharded)
        if self.ddp_handler is None or self.ddp_handler.broadcast_buffers:
            for model in self._models:
                if any(parameter in sharded._shards.names for parameter in model.parameters()):
                    replicas.broadcast_buffers_after_steps(sharded, model)
        self._optimizers.append(_PreparedOptimizer(sharded))
        if len(self._optimizers) > 1:
            takeover.send_only_in_step(self._sharded)
        return self._optimizers[-1]

    def backward(self, loss: torch.Tensor, **kwargs: Any) -> None:
        if self.num_processes > 1 and not self._optimizers:
            raise UsageError(
                "no optimizer has been prepared, and each rank would train by itself; pass it to "
                "prepare(), since its step is what averages the gradients"
            )
        super().backward(loss, **kwargs)

    @contextlib.contextmanager
    def no_sync(self, model: nn.Module) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            for optimizer in self._sharded:
                stack.enter_context(optimizer.no_sync())
            yield

    def clip_grad_norm_(
        self,
        parameters: Iterable[torch.Tensor] | torch.Tensor,
        max_norm: float,
        norm_type: float = 2,
    ) -> LazyNorm | torch.Tensor:
        """Of all of one optimizer's parameters, the L2 norm can be read only after its step."""
        given = _listed(parameters)
        for optimizer in self._sharded:
            if float(norm_type) == 2 and clipping.trains_just(optimizer, given):
                return clipping.clip_in_step(optimizer, max_norm)
        with clipping.averaged_gradients(self._sharded, given):
            return nn.utils.clip_grad_norm_(given, max_norm, norm_type)

    def clip_grad_value_(
        self, parameters: Iterable[torch.Tensor] | torch.Tensor, clip_value: float
    ) -> None:
        given = _listed(parameters)
        with clipping.averaged_gradients(self._sharded, given):
            nn.utils.clip_grad_value_(given, clip_value)

    def join_uneven_inputs(self, joinables: object, even_batches: bool | None = None) -> Any:
        if self.num_processes > 1 and not (
            self.even_batches if even_batches is None else even_batches
        ):
            raise UsageError("all ranks must take every step; leave `even_batches` True")
        return super().join_uneven_inputs(joinables, even_batches)

    def save_state(self, *args: Any, **kwargs: Any) -> Path:
        """Collective."""
        with self._without_optimizers():
            folder = Path(super().save_state(*args, **kwargs))
        for optimizer, stock_file in self._with_files_in(folder):
            storage.save(optimizer, stock_file)
        return folder

    def load_state(
        self, input_dir: str | None = None, load_kwargs: dict[str, Any] | None = None, **kwargs: Any
    ) -> None:
        """Collective. It takes the checkpoints of accelerate.Accelerator too."""
        found: list[str] = []
        hook = self.register_load_state_pre_hook(lambda _models, folder: found.append(folder))
        with hook, self._without_optimizers():
            super().load_state(input_dir, load_kwargs, **kwargs)
        weights_only = (load_kwargs or {}).get("weights_only", True)
        for optimizer, stock_file in self._with_files_in(Path(found[0])):
            storage.load(optimizer, stock_file, weights_only=weights_only)

    @property
    def _world(self) -> World:
        return ranks.world_on(self.device, self.num_processes)

    @property
    def _sharded(self) -> list[ShardedAdamW]:
        return [prepared.optimizer for prepared in self._optimizers]

    def _with_files_in(self, folder: Path) -> Iterator[tuple[ShardedAdamW, Path]]:
        for number, optimizer in enumerate(self._sharded):
            yield optimizer, folder / (f"optimizer_{number}.bin" if number else "optimizer.bin")

    @contextlib.contextmanager
    def _without_optimizers(self) -> Iterator[None]:
        optimizers, self._optimizers = self._optimizers, []
        try:
            yield
        finally:
            self._optimizers = optimizers

    def _require_plain_data_parallelism(self) -> None:
        plain = DistributedType.NO, DistributedType.MULTI_CPU, DistributedType.MULTI_GPU
        if self.distributed_type not in plain or self.parallelism_config:
            other = (
                "`parallelism_config`" if self.parallelism_config else self.distributed_type.name
            )
            raise OptionError(f"Lockstep takes the place of DDP, and cannot run beside {other}")


class _PreparedOptimizer(AcceleratedOptimizer):
    optimizer: ShardedAdamW

    def __init__(self, optimizer: ShardedAdamW) -> None:
        super().__init__(optimizer, device_placement=False)

    @property
    def step_was_skipped(self) -> bool:
        """As with a GradScaler, which alone holds a scheduler back. Asking waits for a GPU."""
        report = self.optimizer._engine.report
        return (
            self.optimizer._shards.loss_scale is not None and report is not None and report.skipped
        )

    def consolidate_state_dict(self) -> None:
        self.optimizer.consolidate_state_dict()


def _listed(parameters: Iterable[torch.Tensor] | torch.Tensor) -> list[torch.Tensor]:
    return [parameters] if isinstance(parameters, torch.Tensor) else list(parameters)
