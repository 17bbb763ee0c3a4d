"""When gradients go to the library, and what becomes of `grad` afterwards."""

import abc
from typing import Any, NoReturn

import torch

from .._core import UsageError
from ._shards import Shards
from ._slot import Slot


class Sender(abc.ABC):
    def __init__(self, shards: Shards) -> None:
        self._shards = shards
        self.overlap = shards.settings.overlap and not shards.settings.edits_gradients
        self.syncs = True
        """False under no_sync()."""
        self.has_begun = False
        """Whether a backward pass has committed this rank to the coming step."""
        self.has_sent = False

    @property
    @abc.abstractmethod
    def is_sending(self) -> bool:
        """Whether this backward pass is one whose gradients are reduced."""

    @abc.abstractmethod
    def was_cleared(self, slot: Slot) -> bool:
        """Whether the slot's new gradient shows that the program has dropped the step's others."""

    @abc.abstractmethod
    def end_pass(self) -> None: ...

    @abc.abstractmethod
    def send_rest(self, is_mean: bool) -> None:
        """Before a step. `is_mean` says that it is applied without a count."""

    def on_gradient(self, slot: Slot) -> None:
        slot.require_unmoved()
        if self.overlap:
            self._shards.follow_stream()
            self._send(slot)
        slot.announced, self.has_begun = slot.parameter.grad, True

    def reset(self) -> None:
        """After a step."""
        self.has_begun = self.has_sent = False
        for slot in self._shards.slots:
            slot.lent = slot.announced = None

    def _send(self, slot: Slot) -> None:
        self._shards.lend(slot)
        self.has_sent |= slot.lent is not None

    def _send_unsent(self) -> None:
        for slot in reversed(self._shards.slots):
            if slot.lent is None:
                self._send(slot)


class KeepingSender(Sender):
    """Backward passes add up in `grad`, which the step's last one sends and leaves as it is."""

    passes = 0

    @property
    def is_sending(self) -> bool:
        return self.syncs and self.passes + 1 >= self._shards.settings.accumulate

    def was_cleared(self, slot: Slot) -> bool:
        return slot.announced is not None and slot.announced is not slot.parameter.grad

    def end_pass(self) -> None:
        self.passes += 1

    def send_rest(self, is_mean: bool) -> None:
        self._send_unsent()

    def reset(self) -> None:
        super().reset()
        self.passes = 0


class FreeingSender(Sender):
    """Each backward pass is a micro-batch, whose gradients are freed as they are reduced."""

    def __init__(self, shards: Shards) -> None:
        super().__init__(shards)
        settings, world = shards.settings, shards.world
        self._is_ordered = settings.reduction == "ordered"
        self._share = len(range(world.rank, settings.micro_batches_over(world.size), world.size))
        self._freed: dict[torch.Tensor, FreedGradient] = {}

    @property
    def is_sending(self) -> bool:
        # Adding micro-batches here would make the bits depend on the number of ranks.
        return self._is_ordered or (self.syncs and not self._shards.settings.edits_gradients)

    def was_cleared(self, slot: Slot) -> bool:
        # Backward cannot add to a FreedGradient.
        return self.has_begun and self._micro_batches_left == 0

    def on_gradient(self, slot: Slot) -> None:
        if self._share == 0:
            raise UsageError(
                f"rank {self._shards.world.rank} has none of the step's "
                f"{self._shards.settings.micro_batches} `micro_batches`, and must only call step()"
            )
        super().on_gradient(slot)
        for id in self._shards.native.reclaim():
            self._free(self._shards.slots[id])

    def end_pass(self) -> None:
        if not self.is_sending:
            return
        self._end_micro_batch()
        if self._micro_batches_left == 0:
            for parameter in (slot.parameter for slot in self._trained()):
                if parameter not in self._freed:
                    self._freed[parameter] = FreedGradient(self._shards.slot_of[parameter])
                parameter.grad = self._freed[parameter]

    def send_rest(self, is_mean: bool) -> None:
        left = self._micro_batches_left
        if left == 0 and self.has_begun:
            for slot in self._trained():
                if not isinstance(slot.parameter.grad, FreedGradient):
                    slot.refuse_change()
            return
        has_unsent = any(slot.parameter.grad is not None for slot in self._shards.slots)
        if self._is_ordered and is_mean and left > has_unsent:
            raise UsageError(
                f"rank {self._shards.world.rank} has run backward for {self._share - left} of its "
                f"{self._share} `micro_batches`; for a shorter step, give step() a `count`"
            )
        for _ in range(left):
            self._end_micro_batch()

    def reset(self) -> None:
        super().reset()
        for parameter in self._freed:
            if isinstance(parameter.grad, FreedGradient):
                parameter.grad = None

    @property
    def _micro_batches_left(self) -> int:
        return self._share - self._shards.native.micro_batches

    def _trained(self) -> list[Slot]:
        return [slot for slot in self._shards.slots if not slot.frozen]

    def _end_micro_batch(self) -> None:
        self._shards.follow_stream()
        self._send_unsent()
        self._shards.native.end_micro_batch()
        self.has_sent = True
        for slot in self._shards.slots:
            if slot.lent is not None:
                self._free(slot)

    @staticmethod
    def _free(slot: Slot) -> None:
        slot.require_lent_unchanged()
        slot.parameter.grad = slot.lent = slot.announced = None


class FreedGradient(torch.Tensor):
    """Stands in `grad` until the step. With None there, clipping would do nothing, in silence."""

    slot: Slot

    @staticmethod
    def __new__(cls: type["FreedGradient"], slot: Slot) -> "FreedGradient":
        like = slot.parameter
        self = torch.Tensor._make_wrapper_subclass(
            cls, like.shape, dtype=slot.gradient_dtype, device=like.device
        )
        self.slot = slot
        return self

    def __repr__(self, *, tensor_contents: object = None) -> str:  # type: ignore[override]
        return f"<the freed gradient of {self.slot.name}>"

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, func: object, types: object, args: Any = (), kwargs: Any = None
    ) -> NoReturn:
        operands = (*args, *(kwargs or {}).values())
        tensors = (t for each in operands for t in (each if isinstance(each, list) else [each]))
        slot = next(tensor.slot for tensor in tensors if isinstance(tensor, cls))
        slot.refuse_ddp()
        raise UsageError(
            f"the gradient of {slot.name} was used after backward had reduced and freed it. Clip "
            "with optimizer.clip_grad_norm_(), read the norm in optimizer.report, and give the "
            "number of backward passes in a step as `accumulate` or `micro_batches`"
        )


def make_sender(shards: Shards) -> Sender:
    return (FreeingSender if shards.settings.frees_gradients else KeepingSender)(shards)
