"""The optimizer's part of a checkpoint folder of accelerate or Trainer.

Where the framework has a file such as optimizer.pt, each rank writes its shard into the folder
optimizer_lockstep. A stock Trainer sees that name and fails, rather than resume without moments.
"""

import shutil
from pathlib import Path

import torch

from .._core import CheckpointError
from ..torch import ShardedAdamW


def save(optimizer: ShardedAdamW, stock_file: Path) -> None:
    """Collective. It replaces what was there, as the framework would."""
    folder, (new, old) = _folder_for(stock_file), _spares_for(stock_file)
    is_first = optimizer.world.rank == 0
    if is_first:
        folder.parent.mkdir(parents=True, exist_ok=True)
        shutil.rmtree(new, ignore_errors=True)
    optimizer.world.barrier()
    optimizer.save(new)
    if is_first:
        if folder.exists():
            shutil.rmtree(old, ignore_errors=True)
            folder.rename(old)
        new.rename(folder)
        stock_file.unlink(missing_ok=True)
        shutil.rmtree(old, ignore_errors=True)
    optimizer.world.barrier()


def is_saved(stock_file: Path) -> bool:
    return stock_file.exists() or _sharded_for(stock_file) is not None


def load(optimizer: ShardedAdamW, stock_file: Path, *, weights_only: bool = True) -> None:
    """Collective. Takes what the stock framework has saved, too."""
    if stock_file.exists():
        state = torch.load(stock_file, map_location="cpu", weights_only=weights_only, mmap=True)
        optimizer.load_state_dict(state)
    elif folder := _sharded_for(stock_file):
        optimizer.load(folder, weights_only=weights_only)
    else:
        raise CheckpointError(f"there is neither {stock_file} nor {_folder_for(stock_file)}")


def _folder_for(stock_file: Path) -> Path:
    return stock_file.with_name(f"{stock_file.stem}_lockstep")


def _spares_for(stock_file: Path) -> tuple[Path, Path]:
    folder = _folder_for(stock_file)
    return folder.with_suffix(".new"), folder.with_suffix(".old")


def _sharded_for(stock_file: Path) -> Path | None:
    """The new one appears only whole, and keeps that name if a save ends before its swap."""
    return next(filter(Path.is_dir, (_spares_for(stock_file)[0], _folder_for(stock_file))), None)
