"""Lightning's DDP strategy, with Lockstep's step in place of DDP and the optimizer's own."""

import contextlib
from collections.abc import Iterator
from typing import Any

from lightning.pytorch import Trainer
from lightning.pytorch.plugins.environments import TorchElasticEnvironment
from lightning.pytorch.strategies import DDPStrategy
from torch import nn

from . import _launch
from ._frameworks import clipping, ranks, replicas, takeover
from ._frameworks.scaler import LossScaler, loss_scaling_of
from ._world import World

__all__ = ["LockstepStrategy"]


class LockstepStrategy(DDPStrategy):
    """For Trainer(strategy=...). It takes DDPStrategy's arguments.

    configure_optimizers() may return a torch.optim.AdamW, which is made into a ShardedAdamW; or for
    zero=2, Muon and the like, an optimizer from lockstep.torch.
    """

    strategy_name = "lockstep"
    optimizers: list[Any]

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        if _launch.is_under_mpi_launcher():
            ranks.show_mpi_ranks()
            self.cluster_environment: Any = self.cluster_environment or TorchElasticEnvironment()

    def configure_ddp(self) -> None:
        replicas.start_alike(self.model, self._world)

    def setup_optimizers(self, trainer: Trainer) -> None:
        super().setup_optimizers(trainer)
        precision = self.precision_plugin
        scaling = loss_scaling_of(getattr(precision, "scaler", None), len(self.optimizers))
        self.optimizers = [
            takeover.take_over(optimizer, [self.model], self._world, scaling)
            for optimizer in self.optimizers
        ]
        if scaling:
            precision.scaler = LossScaler(self.optimizers[0])
        if len(self.optimizers) > 1:
            takeover.send_only_in_step(self.optimizers)
        if self._ddp_kwargs.get("broadcast_buffers", True):
            for optimizer in self.optimizers:
                replicas.broadcast_buffers_after_steps(optimizer, self.model)
        # Lightning leaves clipping to the precision plugin, whose class is the user's choice.
        precision.clip_gradients = _clip_gradients

    @contextlib.contextmanager
    def block_backward_sync(self) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            for optimizer in self.optimizers:
                stack.enter_context(optimizer.no_sync())
            yield

    @property
    def _world(self) -> World:
        return ranks.world_on(self.root_device, self.world_size)


def _clip_gradients(
    optimizer: Any, clip_val: float = 0, gradient_clip_algorithm: str = "norm"
) -> None:
    if clip_val <= 0:
        return
    if gradient_clip_algorithm == "norm":
        clipping.clip_in_step(optimizer, clip_val)
        return
    parameters = [parameter for group in optimizer.param_groups for parameter in group["params"]]
    with clipping.averaged_gradients([optimizer], parameters):
        nn.utils.clip_grad_value_(parameters, clip_val)
