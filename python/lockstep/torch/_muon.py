from typing import Any, Literal

import torch
from torch.optim.optimizer import ParamsT

from ._optimizer import ShardedAdamW


class ShardedMuon(ShardedAdamW):
    """torch.optim.Muon on all ranks at once. A group with use_muon=False takes AdamW.

    All groups share one norm, one clip and one skip. Muon is for the hidden layers' matrices; the
    embeddings, the head and all vectors belong to AdamW.

    The arguments up to `adjust_lr_fn` are Muon's, with its defaults. With "match_rms_adamw",
    AdamW's rate and decay suit Muon too. All others are ShardedAdamW's; `betas` and `eps` are for
    AdamW.
    """

    def __init__(
        self,
        params: ParamsT,
        lr: float | torch.Tensor = 1e-3,
        weight_decay: float = 0.1,
        momentum: float = 0.95,
        nesterov: bool = True,
        *,
        adjust_lr_fn: Literal["original", "match_rms_adamw"] | None = None,
        **options: Any,
    ) -> None:
        self._more_defaults = {
            "use_muon": True,
            "momentum": momentum,
            "nesterov": nesterov,
            "adjust_lr_fn": adjust_lr_fn,
        }
        super().__init__(params, lr, weight_decay=weight_decay, **options)
