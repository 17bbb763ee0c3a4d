"""One optimizer in place of DDP, ZeroRedundancyOptimizer, GradScaler and clip_grad_norm_."""

from ._checkpoint import Loaded, Resumed
from ._checkpoints import Checkpoints
from ._lazy_norm import LazyNorm
from ._muon import ShardedMuon
from ._optimizer import ShardedAdamW
from ._settings import LossScaling

__all__ = [
    "Checkpoints",
    "LazyNorm",
    "Loaded",
    "LossScaling",
    "Resumed",
    "ShardedAdamW",
    "ShardedMuon",
]
