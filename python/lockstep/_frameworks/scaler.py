"""A framework's GradScaler would let each rank skip steps, and change its scale, by itself."""

from typing import Any

import torch

from .._core import OptionError, UsageError
from ..torch import LossScaling, ShardedAdamW


def loss_scaling_of(scaler: Any, optimizers: int) -> LossScaling | None:
    """Of a framework's scaler, which may be None."""
    if scaler is None or not scaler.is_enabled():
        return None
    if optimizers > 1:
        raise OptionError("in fp16 there can be only one optimizer; use groups of it, or bf16")
    state = scaler.state_dict()
    if (state["growth_factor"], state["backoff_factor"]) != (2, 0.5):
        raise OptionError("the GradScaler's `growth_factor` must be 2, and `backoff_factor` 0.5")
    return LossScaling(
        initial=state["scale"],
        growth_interval=state["growth_interval"],
        floor=min(LossScaling.floor, state["scale"]),
        ceiling=max(LossScaling.ceiling, state["scale"]),
    )


class LossScaler:
    """Has the methods of a GradScaler, and leaves the work to the optimizer's step."""

    def __init__(self, optimizer: ShardedAdamW) -> None:
        self._optimizer = optimizer
        self._scaling = optimizer._shards.settings.scaling or LossScaling()
        # Loading a state dict starts the optimizer's scale again, and would leave a GradScaler's.
        optimizer.register_load_state_dict_pre_hook(self._keep)
        optimizer.register_load_state_dict_post_hook(lambda _: self.load_state_dict(self._kept))

    def is_enabled(self) -> bool:
        return True

    def get_scale(self) -> float:
        return float(self._scale)

    def scale(self, loss: torch.Tensor) -> torch.Tensor:
        return self._optimizer.scale(loss)

    def unscale_(self, optimizer: torch.optim.Optimizer) -> None:
        """The step does that."""

    def step(self, optimizer: torch.optim.Optimizer, *arguments: Any, **options: Any) -> Any:
        return optimizer.step(*arguments, **options)

    def update(self) -> None:
        """The step has done that."""

    def state_dict(self) -> dict[str, Any]:
        return {
            "scale": self.get_scale(),
            "growth_factor": 2.0,
            "backoff_factor": 0.5,
            "growth_interval": self._scaling.growth_interval,
            "_growth_tracker": 0,
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """On all ranks, between steps."""
        self._scale.fill_(min(max(state["scale"], self._scaling.floor), self._scaling.ceiling))

    @property
    def _scale(self) -> torch.Tensor:
        scale = self._optimizer._shards.loss_scale
        if scale is None:
            raise UsageError("the optimizer has been closed")
        return scale

    def _keep(self, _optimizer: object, _state_dict: object) -> None:
        self._kept = self.state_dict()
