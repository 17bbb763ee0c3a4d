"""Keeps a model alike on all ranks, in the two ways that DDP does."""

from collections import defaultdict

import torch
import torch.distributed as dist
from torch import nn

from .._world import World
from ..torch import _buffers, _replicas


def start_alike(model: nn.Module, world: World) -> None:
    """Collective."""
    _replicas.broadcast([*model.parameters(), *model.buffers()], world)


def broadcast_buffers_after_steps(optimizer: torch.optim.Optimizer, model: nn.Module) -> None:
    """Those that are not persistent, such as RoPE's tables, may follow each rank's own input."""
    if dist.is_initialized() and (names := list(_buffers.persistent_buffers(model))):
        optimizer.register_step_post_hook(lambda *_: _broadcast(model, names))


@torch.no_grad()
def _broadcast(model: nn.Module, names: list[str]) -> None:
    by_type = defaultdict(list)
    for buffer in map(model.get_buffer, names):
        by_type[buffer.dtype].append(buffer)
    for buffers in by_type.values():
        flat = torch.cat([buffer.flatten() for buffer in buffers])
        dist.broadcast(flat, src=0)
        for buffer, values in zip(buffers, flat.split([b.numel() for b in buffers]), strict=True):
            buffer.data.copy_(values.view_as(buffer))
