"""A framework clips the averaged gradient, which under Lockstep is not in `grad`."""

import contextlib
import math
from collections.abc import Iterator, Sequence

import torch
import torch.distributed as dist

from .._core import OptionError
from ..torch import LazyNorm, ShardedAdamW


def clip_in_step(optimizer: ShardedAdamW, max_norm: float) -> LazyNorm:
    """The optimizer's own `max_norm` holds too."""
    return optimizer.clip_grad_norm_(min(max_norm, optimizer._shards.settings.max_norm or math.inf))


def trains_just(optimizer: ShardedAdamW, parameters: Sequence[torch.Tensor]) -> bool:
    own, given = (
        {p for p in each if p.requires_grad} for each in (optimizer._shards.names, parameters)
    )
    return own == given


@contextlib.contextmanager
def averaged_gradients(
    optimizers: Sequence[ShardedAdamW], parameters: Sequence[torch.Tensor]
) -> Iterator[None]:
    """Collective. Within it each `grad` is as under DDP, and unscaled. It costs an all-reduce."""
    owners = [each for each in optimizers if any(p in each._shards.names for p in parameters)]
    for optimizer in owners:
        if optimizer._shards.settings.frees_gradients:
            raise OptionError(
                "with zero=2, only the L2 norm of all of an optimizer's gradients can be clipped"
            )
        optimizer._engine.take_back_gradients()
    gradients = _average([parameter for parameter in parameters if parameter.requires_grad])
    scale = next((each._shards.loss_scale for each in owners), None)
    scale = torch.ones((), device="cpu") if scale is None else scale
    # Clipping by value would hide an overflow from the step, so it is put back afterwards.
    factors = [
        torch.where(each.div_(scale).isfinite().all(), scale, math.nan) for each in gradients
    ]
    yield
    for gradient, factor in zip(gradients, factors, strict=True):
        gradient.mul_(factor)
    for optimizer in owners:
        optimizer._engine.edits.forget()


def _average(parameters: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    is_shared = bool(parameters) and dist.is_initialized()
    if is_shared:
        is_used = torch.tensor(
            [int(p.grad is not None) for p in parameters], device=parameters[0].device
        )
        dist.all_reduce(is_used)
        for parameter, users in zip(parameters, is_used.tolist(), strict=True):
            if users and parameter.grad is None:
                parameter.grad = torch.zeros_like(parameter)
    gradients = [parameter.grad for parameter in parameters if parameter.grad is not None]
    for gradient in gradients if is_shared else ():
        dist.all_reduce(gradient.div_(dist.get_world_size()))
    return gradients
