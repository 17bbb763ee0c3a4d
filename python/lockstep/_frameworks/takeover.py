"""Puts Lockstep's step behind the optimizer that a program has given to its framework."""

import functools
from collections.abc import Mapping, Sequence
from typing import cast

import torch
from torch import nn

from .._core import OptionError
from .._world import World
from ..torch import LossScaling, ShardedAdamW
from . import ranks


def take_over(
    optimizer: torch.optim.Optimizer,
    models: Sequence[nn.Module],
    world: World,
    loss_scaling: LossScaling | None,
) -> ShardedAdamW:
    """Collective. Returns the same object, since the program and its schedulers refer to it."""
    names: dict[torch.Tensor, str] = {
        parameter: name
        for number, model in enumerate(models)
        for name, parameter in model.named_parameters(f"model_{number}" if number else "")
    }
    # torch.compile() wraps a model, and a checkpoint should load with or without it.
    names = {parameter: name.replace("_orig_mod.", "") for parameter, name in names.items()}
    if isinstance(optimizer, ShardedAdamW):
        _check_own(optimizer, world, loss_scaling)
        if not optimizer._has_names:
            optimizer._shards.names |= {p: names[p] for p in optimizer._shards.names if p in names}
            optimizer._engine.rebuild()
    else:
        optimizer = _convert(optimizer, names, world, loss_scaling)
    optimizer._has_names = optimizer._engine.is_in_framework = True
    return optimizer


def send_only_in_step(optimizers: Sequence[ShardedAdamW]) -> None:
    """For several optimizers, of which a backward pass may reach one that is not to step."""
    for optimizer in optimizers:
        optimizer._engine.take_back_gradients()


def _check_own(optimizer: ShardedAdamW, world: World, loss_scaling: LossScaling | None) -> None:
    ranks.require_size(optimizer.world, world.size)
    settings = optimizer._shards.settings
    if settings.reduction == "ordered":
        raise OptionError(
            'reduction="ordered" needs a loop of your own, since a framework deals out '
            "micro-batches by the number of ranks"
        )
    if loss_scaling and not settings.loss_scaling:
        raise OptionError("the framework trains in fp16; make the optimizer with loss_scaling=True")


def _convert(
    stock: torch.optim.Optimizer,
    names: Mapping[torch.Tensor, str],
    world: World,
    loss_scaling: LossScaling | None,
) -> ShardedAdamW:
    _require_adamw(stock)
    state_dict = stock.state_dict() if stock.state else None
    attributes, defaults = dict(vars(stock)), stock.defaults
    unnamed = [group for group in stock.param_groups if "param_names" not in group]
    for group in unnamed:
        group["param_names"] = [names.get(parameter) for parameter in group["params"]]

    stock.__class__ = ShardedAdamW
    optimizer = cast(ShardedAdamW, stock)
    ShardedAdamW.__init__(
        optimizer,
        stock.param_groups,
        **{
            key: defaults[key]
            for key in ("lr", "betas", "eps", "weight_decay", "amsgrad", "maximize")
        },
        loss_scaling=loss_scaling or False,
        world=world,
        save_frozen=False,  # The framework saves the model.
    )
    for group in unnamed:  # Otherwise add_param_group() would insist on names.
        del group["param_names"]
    if state_dict:
        optimizer.load_state_dict(state_dict)
    vars(optimizer).update({key: hooks for key, hooks in attributes.items() if "_hooks" in key})
    if wrapper := attributes.get("step"):
        # A scheduler has wrapped AdamW's step(), and warns unless it finds its marks.
        step = functools.update_wrapper(functools.partial(ShardedAdamW.step, optimizer), wrapper)
        vars(optimizer).update(step=step, _opt_called=True)
    return optimizer


def _require_adamw(stock: torch.optim.Optimizer) -> None:
    """A subclass may compute something else."""
    has_coupled_decay = any(
        group.get("weight_decay") and not group.get("decoupled_weight_decay")
        for group in stock.param_groups
    )
    kind = type(stock)
    if kind is not torch.optim.AdamW and (kind is not torch.optim.Adam or has_coupled_decay):
        raise OptionError(
            f"Lockstep cannot take the step of this {kind.__module__}.{kind.__name__}; use "
            "torch.optim.AdamW, Adam without weight decay, or lockstep.torch's ShardedAdamW or "
            "ShardedMuon"
        )
