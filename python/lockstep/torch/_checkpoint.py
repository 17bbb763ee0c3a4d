"""What a PyTorch program keeps in a checkpoint's `extra` bytes. docs/pytorch.md has the format."""

import contextlib
import json
import pickle
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from .._core import StateError
from .._world import World
from . import _buffers
from ._settings import ParamGroup, settings_in

_FAMILY = b"lockstep.torch "
_HEADER = _FAMILY + b"1\n"
# The library's notes on what a load here puts back.
_RESTORED = re.compile(
    r"`(lr|beta1|beta2|eps|weight_decay|maximize|momentum|nesterov|muon_scaling|group)`"
)


@dataclass(frozen=True)
class Loaded:
    """What a checkpoint holds beside the optimizer's state."""

    extra: Any
    """What rank 0 gave to save(), with its tensors on the CPU."""
    changes: list[str]
    """Each setting that bears on the result and is not as it was saved. The new ones hold."""


@dataclass(frozen=True)
class Resumed(Loaded):
    step: int


def pack(
    groups: Sequence[ParamGroup],
    names: Mapping[torch.Tensor, str],
    model: torch.nn.Module | None,
    extra: object,
) -> bytes:
    content = {
        "groups": [
            {"names": [names[p] for p in g["params"]], "settings": settings_in(g)} for g in groups
        ],
        "buffers": _buffers.snapshot(_buffers.persistent_buffers(model)),
        "extra": extra,
    }
    return _HEADER + _buffers.to_bytes(content)


def trained_in(folder: Callable[[], Path], world: World) -> set[str]:
    """Collective. The names that have moments in a checkpoint, if its manifest can be read."""
    arrays: list[str] = []
    if world.rank == 0:
        with contextlib.suppress(OSError, ValueError, LookupError):
            files = json.loads((folder() / "manifest.json").read_bytes())["files"]
            arrays = [name for file in files for name in file["checksums"]]
    arrays = json.loads(world.broadcast(json.dumps(arrays).encode()))
    return {name.partition("/")[2] for name in arrays if not name.startswith("master/")}


def unpack(
    groups: Sequence[ParamGroup],
    names: Mapping[torch.Tensor, str],
    model: torch.nn.Module | None,
    loaded: tuple[bytes, list[str]],
    weights_only: bool,
) -> Loaded:
    """Restores the groups' settings and the buffers."""
    data, changes = loaded
    if not data.startswith(_FAMILY):
        return Loaded(data, changes)
    if not data.startswith(_HEADER):
        raise StateError("the checkpoint was written by a later release of lockstep.torch")
    try:
        content = _buffers.from_bytes(data.removeprefix(_HEADER), weights_only)
    except pickle.UnpicklingError as error:
        raise StateError(
            "the checkpoint's extra holds more than tensors and plain values; if you trust it, "
            "load it again with weights_only=False"
        ) from error

    buffers = _buffers.persistent_buffers(model)
    _buffers.fill(buffers, content["buffers"], "the checkpoint")
    changes = [change for change in changes if not _RESTORED.match(change)]
    changes += [
        f"the buffer {name} was not saved" for name in buffers if name not in content["buffers"]
    ]
    saved = {frozenset(group["names"]): group["settings"] for group in content["groups"]}
    for number, group in enumerate(groups):
        if settings := saved.get(frozenset(names[p] for p in group["params"])):
            group.update(settings)
        else:
            changes.append(f"group {number} has other members than any saved, and its own settings")
    return Loaded(content["extra"], changes)
