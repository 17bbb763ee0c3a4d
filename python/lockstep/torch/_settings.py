"""PyTorch's settings as the library takes them."""

import copy
import numbers
from dataclasses import dataclass
from typing import Any, NamedTuple

from .. import _core

ParamGroup = dict[str, Any]
# How torch.optim.AdamW is to compute, which a state dict's groups must say.
IMPLEMENTATION = {
    "foreach": None,
    "capturable": False,
    "differentiable": False,
    "fused": None,
    "decoupled_weight_decay": True,
}


@dataclass(frozen=True)
class LossScaling:
    """If dynamic, the scale halves on an overflow, and doubles after so many clean steps."""

    initial: float = 65536
    dynamic: bool = True
    growth_interval: int = 2000
    floor: float = 1
    ceiling: float = 2**24


class Hyperparameters(NamedTuple):
    lr: float
    beta1: float
    beta2: float
    eps: float
    weight_decay: float
    amsgrad: bool
    maximize: bool

    @classmethod
    def of(cls, group: ParamGroup) -> "Hyperparameters":
        beta1, beta2 = group["betas"]
        return cls(
            float(group["lr"]),
            float(beta1),
            float(beta2),
            float(group["eps"]),
            float(group["weight_decay"]),
            bool(group.get("amsgrad")),
            bool(group.get("maximize")),
        )

    def as_group(self, number: int) -> _core.Group:
        return _core.Group(group_name(number), _core.AdamW(*self))


def group_name(number: int) -> str:
    """The first of PyTorch's groups is the library's unnamed one."""
    return str(number) if number else ""


def settings_in(group: ParamGroup) -> dict[str, Any]:
    """What goes on from one run to the next, with the keys that a scheduler has added."""
    left_out = {"params", "param_names", *IMPLEMENTATION}
    return {key: _plain(value) for key, value in group.items() if key not in left_out}


def _plain(value: object) -> object:
    # A schedule may compute in NumPy, whose numbers torch.load() refuses.
    if isinstance(value, tuple):
        return tuple(map(_plain, value))
    if isinstance(value, numbers.Real) and not isinstance(value, numbers.Integral):
        return float(value)
    return copy.deepcopy(value)
