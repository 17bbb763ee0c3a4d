"""PyTorch's settings as the library takes them."""

import copy
import dataclasses
import numbers
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from .. import _core
from .._core import OptionError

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


_MOMENT_DTYPES = {torch.float32: _core.MomentDType.fp32, torch.bfloat16: _core.MomentDType.bf16}


@dataclass(frozen=True)
class Settings:
    """ShardedAdamW's arguments that are not a group's."""

    max_norm: float | None
    loss_scaling: LossScaling | bool
    overlap: bool
    master_weights: bool
    sharded: bool
    bucket_size: int | None
    check_every: int | None
    compare_every: int
    max_skips: int
    skip_spikes: float | None
    noise_scale: bool
    zero: int | None
    accumulate: int
    reduction: str
    micro_batches: int | None
    moment_dtype: torch.dtype
    save_frozen: bool
    edits_gradients: bool

    def __post_init__(self) -> None:
        is_scaling = isinstance(self.loss_scaling, LossScaling | bool)
        self._require(is_scaling, "loss_scaling", "a bool or a LossScaling")
        self._require(self.max_norm is None or self.max_norm > 0, "max_norm", "positive or None")
        self._require(self.max_skips >= 0, "max_skips", "0 or more")
        if self.zero == 3:
            raise OptionError(
                "`zero` 3 is not for PyTorch models, whose weights stay whole; use zero=2, or FSDP"
            )
        self._require(self.zero in (None, 0, 1, 2), "zero", "0, 1 or 2")
        self._require(_is_count(self.accumulate), "accumulate", "a positive whole number")
        self._require(self.reduction in ("scatter", "ordered"), "reduction", "scatter or ordered")
        is_known = self.moment_dtype in _MOMENT_DTYPES
        self._require(is_known, "moment_dtype", "torch.float32 or torch.bfloat16")
        if self.reduction == "ordered":
            rule = "in an ordered reduction"
            self._require(_is_count(self.micro_batches), "micro_batches", f"1 or more {rule}")
            self._require(self.accumulate == 1, "accumulate", f"1 {rule}, which has micro_batches")
            self._require(not self.edits_gradients, "edits_gradients", f"False {rule}")
        else:
            rule = 'None without reduction="ordered" (see `accumulate`)'
            self._require(self.micro_batches is None, "micro_batches", rule)

    @property
    def stage(self) -> int:
        return int(self.sharded if self.zero is None else self.zero)

    @property
    def scaling(self) -> LossScaling | None:
        return LossScaling() if self.loss_scaling is True else self.loss_scaling or None

    @property
    def frees_gradients(self) -> bool:
        return self.stage == 2 or self.reduction == "ordered"

    def micro_batches_over(self, ranks: int) -> int:
        return self.micro_batches or self.accumulate * ranks

    def options(self, ranks: int) -> _core.Options:
        options = _core.Options()
        options.max_norm = float(self.max_norm or 0)
        options.skip_spikes = float(self.skip_spikes or 0)
        options.noise_scale = bool(self.noise_scale)
        options.sharded, options.zero = self.sharded, self.stage
        options.overlap, options.bucket_size = self.overlap, self.bucket_size
        options.check_every, options.compare_every = self.check_every, self.compare_every
        options.reduction = _core.Reduction[self.reduction]
        options.moment_dtype = _MOMENT_DTYPES[self.moment_dtype]
        if self.frees_gradients:
            options.micro_batches = self.micro_batches_over(ranks)
            options.sum_micro_batches = self.accumulate > 1
        if self.scaling:
            options.loss_scaling = _core.LossScaling(**dataclasses.asdict(self.scaling))
        return options

    def _require(self, holds: bool, name: str, rule: str) -> None:
        if not holds:
            raise OptionError(f"`{name}` must be {rule}, not {getattr(self, name)!r}")


def _is_count(value: object) -> bool:
    return isinstance(value, numbers.Integral) and int(value) > 0


def uses_muon(group: ParamGroup) -> bool:
    """Only Muon's groups have `adjust_lr_fn`, and torch.optim.Muon's have no `use_muon`."""
    return "adjust_lr_fn" in group and bool(group.get("use_muon", True))


class Muon(NamedTuple):
    momentum: float
    nesterov: bool
    matches_adamw: bool

    @classmethod
    def of(cls, group: ParamGroup) -> "Muon":
        if (scaling := group["adjust_lr_fn"]) not in (None, "original", "match_rms_adamw"):
            raise OptionError(f"`adjust_lr_fn` must be original or match_rms_adamw, not {scaling}")
        return cls(float(group["momentum"]), bool(group["nesterov"]), scaling == "match_rms_adamw")


class Hyperparameters(NamedTuple):
    lr: float
    beta1: float
    beta2: float
    eps: float
    weight_decay: float
    amsgrad: bool
    maximize: bool
    muon: Muon | None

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
            Muon.of(group) if uses_muon(group) else None,
        )

    def group_name(self, number: int) -> str:
        """The first of PyTorch's groups is the library's unnamed one, which is always AdamW's."""
        return str(number) if number or self.muon else ""

    def as_adamw(self) -> _core.AdamW:
        return _core.AdamW(*self[:-1])

    def as_group(self, number: int) -> _core.Group:
        group = _core.Group(self.group_name(number), self.as_adamw())
        if self.muon:
            group.use_muon(*self.muon)
        return group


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
