"""A step from its first gradient to its report."""

import weakref
from collections.abc import Iterable, Sequence

import torch

from .._core import Error, SkipReason, StepReport, UsageError
from .._world import World
from ._backward import BackwardHooks
from ._lazy_norm import LazyNorm
from ._mistakes import EditWatch, ModelWatch
from ._senders import make_sender
from ._settings import ParamGroup, Settings
from ._shards import Shards
from ._slot import Slot


class Engine:
    def __init__(self, groups: Sequence[ParamGroup], world: World | None, settings: Settings):
        self.groups = groups
        self.shards = Shards(groups, world, settings)
        self.sender = make_sender(self.shards)
        self.edits = EditWatch(is_on=not settings.edits_gradients)
        self.models = ModelWatch(self.shards)
        self.report: StepReport | None = None
        self.max_norm: float | None = None
        """For the coming step, in place of the settings'."""
        self.coming_norm = LazyNorm()
        self.is_in_framework = False
        """Under one of Lockstep's own classes, which cannot always tell a step's last backward."""
        self._steps = self._skips = 0
        self._steps_taken_up, self._weights_changed = 0, False
        self._hooks = BackwardHooks(self._on_gradient, self._on_end_of_backward)
        self._hooks.add(self.shards.names)
        self._unhook = weakref.finalize(self, self._hooks.remove)

    @property
    def is_closed(self) -> bool:
        return not self._unhook.alive

    def close(self) -> None:
        self._unhook()
        self.shards.close()

    def step(self, count: int | None, skip: bool, stop: bool) -> None:
        self._take_up_step()
        self.take_up_unfrozen()
        self.shards.take_weights()
        self.shards.require_frozen_unused()
        for slot in self.shards.slots:
            if slot.lent is not None:
                slot.require_lent_unchanged()
        if not skip:
            self.edits.check(self.shards.slots)
        self.sender.send_rest(is_mean=count is None and not skip)
        self._end_step(count, skip, stop)

    def drop_gradients(self) -> bool:
        """Ends a step that backward has begun, if any. Ranks that step instead skip it too."""
        self._take_up_step()
        has_begun = self.sender.has_begun or self.sender.has_sent
        if has_begun:
            self.shards.take_weights()
            self._end_step(count=None, skip=True, stop=False)
        else:
            self.sender.reset()
            self.edits.begin_step(self._steps)
        return has_begun

    def take_back_gradients(self) -> None:
        """Collective. Forgets what was sent, keeps each `grad`, and from now on sends in step()."""
        self.sender.overlap = False
        if self.sender.has_sent:
            pending = self.max_norm, self.coming_norm
            self.coming_norm = LazyNorm()
            self.drop_gradients()
            self.max_norm, self.coming_norm = pending

    def settle(self, *, only_reading: bool = False) -> None:
        """Before any use of the state from outside a step."""
        self._take_up_step()
        if self.sender.has_sent:
            raise UsageError("backward has sent gradients off; call step() or zero_grad() first")
        # Lightning moves a model off its GPU when training ends, and may save it afterwards.
        if not (only_reading and any(slot.has_moved for slot in self.shards.slots)):
            self.shards.take_weights()

    def take_up_unfrozen(self) -> None:
        """Collective, if any parameter has been unfrozen. A step that has begun goes without it."""
        if not (self.sender.has_begun or self.sender.has_sent) and self.shards.has_unfrozen():
            self.rebuild()

    def give_state(self, parameters: Iterable[torch.Tensor]) -> bool:
        """Collective. For a load to fill, frozen or not. Returns whether any had none."""
        lacking = set(parameters) & set(self.shards.stateless)
        if lacking:
            self.shards.once_trained |= lacking
            self.rebuild()
        return bool(lacking)

    def rebuild(self) -> None:
        self.settle()
        self.shards.rebuild(self.groups)
        self._steps_taken_up = self.shards.native.steps
        self._hooks.add(self.shards.names)

    def _on_gradient(self, parameter: torch.Tensor) -> None:
        if slot := self.shards.slot_of.get(parameter):
            self._check_continuation(slot)
        self.edits.on_gradient(parameter)
        if self.sender.is_sending:
            self.take_up_unfrozen()
            self.sender.on_gradient(self.shards.slot_for_gradient(parameter))

    def _on_end_of_backward(self) -> None:
        self.sender.end_pass()

    def _check_continuation(self, slot: Slot) -> None:
        if slot.lent is not None and slot.lent is slot.parameter.grad:
            if not self.is_in_framework:
                raise UsageError(
                    f"backward has added to the gradient of {slot.name} after sending it off. To "
                    "accumulate, pass accumulate=N, or run all but the last backward under "
                    "optimizer.no_sync(). If one pass reaches it twice, pass overlap=False"
                )
            self.take_back_gradients()
        elif self.sender.was_cleared(slot):
            self.drop_gradients()  # As the program has, by model.zero_grad().

    def _end_step(self, count: int | None, skip: bool, stop: bool) -> None:
        earlier, self._weights_changed = self.report, not skip
        checksum = sum(map(int, self.edits.checksums.values())) if self._steps == 0 else 0
        try:
            self.report = self.shards.native.step(count, skip, stop, self.max_norm)
            self.coming_norm._report = self.report
        finally:
            self._take_up_step()
        self.models.after_step(self._steps, self.report, checksum)
        # A step late, so that the host need not wait for a GPU.
        if earlier:
            self._review(earlier)

    def _take_up_step(self) -> None:
        """The library's last one. A signal's handler may raise in here, so it can be repeated."""
        if self._steps_taken_up == self.shards.native.steps:
            return
        self.sender.reset()
        self.max_norm, self.coming_norm = None, LazyNorm()
        if self._weights_changed:
            self.shards.publish_weights(only_trained=True)
        self._steps, self._steps_taken_up = self._steps + 1, self.shards.native.steps
        self.edits.begin_step(self._steps)

    def _review(self, report: StepReport) -> None:
        reason, max_skips = report.skip_reason, self.shards.settings.max_skips
        if reason is SkipReason.ranks_disagree:
            raise UsageError(
                f"a step was skipped, since {reason}; step the scheduler alike on all ranks, and "
                "give clip_grad_norm_() the same limit on all"
            )
        if reason is not SkipReason.requested:
            self._skips = self._skips + 1 if report.skipped else 0
        if 0 < max_skips <= self._skips:
            self._skips = 0
            where = f" in {report.bad_tensor}" if report.bad_tensor else ""
            raise Error(
                f"{max_skips} steps in a row (`max_skips`) were skipped: {reason}{where}, "
                f"at a loss scale of {report.loss_scale:g}"
            )
