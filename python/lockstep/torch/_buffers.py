"""A model's buffers, such as batch-norm statistics, between ranks and in checkpoints."""

import io
from typing import Any

import torch

from .._core import MismatchError
from .._world import World

Buffers = dict[str, torch.Tensor]


def to_bytes(value: object) -> bytes:
    stream = io.BytesIO()
    torch.save(value, stream)
    return stream.getvalue()


def from_bytes(data: bytes, weights_only: bool = True) -> Any:
    return torch.load(io.BytesIO(data), map_location="cpu", weights_only=weights_only)


def persistent_buffers(model: torch.nn.Module | None) -> Buffers:
    if model is None:
        return {}
    persistent = {id(value) for value in model.state_dict(keep_vars=True).values()}
    return {name: buffer for name, buffer in model.named_buffers() if id(buffer) in persistent}


def snapshot(buffers: Buffers) -> Buffers:
    return {name: buffer.detach().cpu() for name, buffer in buffers.items()}


def fill(buffers: Buffers, values: Buffers, source: str) -> None:
    for name, value in values.items():
        if name not in buffers or buffers[name].shape != value.shape:
            raise MismatchError(
                f"{source} has a buffer {name} of shape {list(value.shape)}, and the model given "
                "as `buffers_of` has none"
            )
    with torch.no_grad():
        for name, value in values.items():
            buffers[name].copy_(value)


def broadcast(model: torch.nn.Module, world: World) -> None:
    if world.size == 1:
        return
    buffers = dict(model.named_buffers())
    data = world.broadcast(to_bytes(snapshot(buffers)) if world.rank == 0 else b"")
    if world.rank > 0:
        fill(buffers, from_bytes(data), "rank 0")
