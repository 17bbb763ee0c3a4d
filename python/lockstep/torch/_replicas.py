"""Compares and broadcasts tensors that the library's optimizer does not hold."""

from collections.abc import Mapping, Sequence

import torch

from .._world import World
from ._buffers import from_bytes, to_bytes

_WORDS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64, 16: torch.int64}
# Elements at a time, which bounds the temporary memory.
_CHUNK = 1 << 24


def has_plain_values(tensor: torch.Tensor) -> bool:
    is_dense = tensor.layout == torch.strided and not (tensor.is_meta or tensor.is_quantized)
    return is_dense and not torch.nn.parameter.is_lazy(tensor) and type(tensor.data) is torch.Tensor


def checksum(tensor: torch.Tensor) -> torch.Tensor:
    """Of its bits, and on its device. Integers add up alike in any order."""
    words = tensor.detach().resolve_neg().reshape(-1).contiguous().view(_WORDS[tensor.itemsize])
    return torch.stack([chunk.sum(dtype=torch.int64) for chunk in words.split(_CHUNK)]).sum()


def differing(tensors: Mapping[str, torch.Tensor], world: World) -> list[str]:
    """Collective. Those of rank 0's that some rank has with other values."""
    if world.size == 1:
        return []
    own = {name: int(checksum(each)) for name, each in tensors.items() if has_plain_values(each)}
    first: dict[str, int] = from_bytes(world.broadcast(b"" if world.rank else to_bytes(own)))
    flags = [own.get(name, value) != value for name, value in first.items()]
    counts = world.sum(torch.tensor(flags, dtype=torch.bool, device="cpu")).tolist()
    return [name for name, count in zip(first, counts, strict=True) if count]


@torch.no_grad()
def broadcast(tensors: Sequence[torch.Tensor], world: World) -> None:
    """Collective. Gives them rank 0's values. Those that already agree are not sent."""
    for key in differing({str(i): tensor for i, tensor in enumerate(tensors)}, world):
        tensor = torch.atleast_1d(tensors[int(key)].data)
        for rows in tensor.split(max(1, _CHUNK * len(tensor) // tensor.numel())):
            data = world.broadcast(b"" if world.rank else to_bytes(rows.to("cpu", copy=True)))
            if world.rank > 0:
                rows.copy_(from_bytes(data))
