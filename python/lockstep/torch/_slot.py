from collections import defaultdict
from collections.abc import Iterable
from typing import NoReturn

import torch
from torch.utils.dlpack import to_dlpack

from .._core import TensorError, UsageError
from . import _models

DTYPES = (torch.float32, torch.bfloat16, torch.float16)


def _place_of(tensor: torch.Tensor) -> object:
    return tensor.data_ptr(), tensor.dtype, tensor.shape, tensor.stride()


class Slot:
    """One parameter, as the library sees it, and what PyTorch has done to it since.

    The library takes dense, row-major tensors, which keeps a checkpoint free of memory formats.
    So a channels-last parameter is trained in a copy.
    """

    def __init__(
        self,
        parameter: torch.Tensor,
        name: str,
        group: int,
        frozen: bool,
        weight: torch.Tensor | None,
    ) -> None:
        """`weight` is that of the parameter's earlier slot, if it had one."""
        gradient_dtype = getattr(parameter, "grad_dtype", None) or parameter.dtype
        for dtype in (parameter.dtype, gradient_dtype):
            if dtype not in DTYPES:
                raise TensorError(
                    f"{name} uses {dtype}; convert it to float32, bfloat16 or float16, or leave "
                    "it out of the optimizer"
                )
        if parameter.layout != torch.strided:
            raise TensorError(f"{name} is sparse; make it dense, or leave it out of the optimizer")
        self.parameter, self.name, self.group = parameter, name, group
        self.gradient_dtype: torch.dtype = gradient_dtype
        self.id, self.frozen = -1, frozen
        self.is_copied = not parameter.is_contiguous()
        # Holding it keeps its address from being used again, which would hide a move.
        self._original = parameter.detach()
        self._place = _place_of(parameter)
        self.weight: torch.Tensor = self._original.contiguous() if weight is None else weight
        self.weight_version = parameter._version
        # The gradient of this step, once a backward pass outside no_sync() has reached it.
        self.announced: torch.Tensor | None = None
        self.lent: torch.Tensor | None = None
        self._lent_version = 0

    @property
    def has_moved(self) -> bool:
        return _place_of(self.parameter) != self._place

    def require_unmoved(self) -> None:
        if self.has_moved:
            raise UsageError(
                f"{self.name} has been moved, cast or replaced since the optimizer was made; "
                "call model.to(), .cuda() or .half() first, and make the optimizer afterwards"
            )

    def dense_gradient(self, gradient: torch.Tensor) -> object:
        if gradient.layout != torch.strided:
            raise TensorError(
                f"the gradient of {self.name} is sparse, which AdamW cannot use; "
                "make the layer with sparse=False"
            )
        return to_dlpack(gradient.detach().resolve_neg().contiguous())

    def note_lent(self, gradient: torch.Tensor) -> None:
        self.lent, self._lent_version = gradient, gradient._version

    def require_lent_unchanged(self) -> None:
        gradient = self.parameter.grad
        if gradient is not self.lent or (
            gradient is not None and gradient._version != self._lent_version
        ):
            self.refuse_change()

    def refuse_change(self) -> NoReturn:
        self.refuse_ddp()
        raise UsageError(
            f"the gradient of {self.name} was changed after backward had sent it off. Clip with "
            "max_norm or optimizer.clip_grad_norm_(), and scale with loss_scaling. To edit this "
            "rank's own gradients, which are not yet averaged, pass edits_gradients=True"
        )

    def refuse_ddp(self) -> None:
        if _models.is_under_ddp(self.parameter):
            raise UsageError(
                "the model is wrapped in DistributedDataParallel (DDP), and this optimizer reduces "
                "the gradients itself; use the model as it is. In a framework, use "
                "lockstep.transformers.Trainer, lockstep.lightning.LockstepStrategy or "
                "lockstep.accelerate.Accelerator"
            )


def require_apart(slots: Iterable[Slot]) -> None:
    """The library refuses parameters that overlap, but cannot see it of those that are copied."""
    by_storage = defaultdict(list)
    for slot in slots:
        by_storage[slot.parameter.untyped_storage().data_ptr()].append(slot)
    for sharers in by_storage.values():
        if len(sharers) == 1 or not any(slot.is_copied for slot in sharers):
            continue
        size = sharers[0].parameter.untyped_storage().nbytes()
        taken = torch.zeros(size, dtype=torch.uint8, device="cpu")
        for slot in sharers:
            view = slot.parameter
            whole = taken[: size - size % view.itemsize].view(view.dtype)
            marks = whole.as_strided(view.shape, view.stride(), view.storage_offset())
            if marks.any():
                raise TensorError(
                    f"{slot.name} overlaps another parameter; to tie them, keep one parameter, "
                    "and take the view in forward()"
                )
            marks.fill_(1 / 3)  # None of its bytes is 0.
