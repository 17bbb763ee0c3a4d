"""One optimizer in place of DDP, ZeroRedundancyOptimizer, GradScaler and clip_grad_norm_."""

from ._checkpoint import Loaded, Resumed
from ._optimizer import Checkpoints, ShardedAdamW
from ._settings import LossScaling

__all__ = ["Checkpoints", "Loaded", "LossScaling", "Resumed", "ShardedAdamW"]
