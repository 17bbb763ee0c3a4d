"""What joins autograd and the parameters to the library's optimizer."""

import functools
import weakref
from collections.abc import Sequence

import torch
from torch.utils.dlpack import to_dlpack
from torch.utils.hooks import RemovableHandle
from torch.utils.weak import WeakIdKeyDictionary

from .. import _core
from .._core import DeviceError, Error, SkipReason, StepReport, TensorError, UsageError
from .._world import World
from ._dropped import close_dropped, close_once_dropped
from ._settings import Hyperparameters, ParamGroup, group_name
from ._slot import Slot, require_apart

# By parameter. Only its newest optimizer hears of its gradient during backward.
_hooks = WeakIdKeyDictionary()


def slots_of(groups: Sequence[ParamGroup]) -> list[Slot]:
    slots: dict[torch.Tensor, Slot] = {}
    for number, group in enumerate(groups):
        for position, parameter in enumerate(group["params"]):
            name = group["param_names"][position] if "param_names" in group else None
            slot = Slot(parameter, name or f"parameter {len(slots)}", number)
            if slots.setdefault(parameter, slot) is not slot:
                raise TensorError(f"{slot.name} is listed twice; list a tied parameter once")
    if not slots:
        raise TensorError("the optimizer was given no parameters")
    require_apart(slots.values())
    # Buckets leave last to first. A group of all layers' biases and norms is complete only when
    # backward ends, and at the end of the list would hold up all the others.
    return sorted(slots.values(), key=lambda slot: slot.parameter.dim() > 1)


def world_for(slots: Sequence[Slot], given: World | None) -> World:
    device = slots[0].parameter.device
    if device.type not in ("cpu", "cuda"):
        raise DeviceError(f"{slots[0].name} is on {device}, and must be on the CPU or a CUDA GPU")
    world = given or World(device=str(device))
    for slot in slots:
        if str(slot.parameter.device) != world.device:
            raise DeviceError(
                f"{slot.name} is on {slot.parameter.device}, and this rank works on "
                f"{world.device}; move the whole model there before making the optimizer"
            )
    return world


class Engine:
    """A slot's position in `slots` is its id in `native`."""

    def __init__(
        self,
        groups: Sequence[ParamGroup],
        world: World | None,
        options: _core.Options,
        master_weights: bool,
        max_skips: int,
    ) -> None:
        self.slots = slots_of(groups)
        self.world = world_for(self.slots, world)
        self.master_weights = master_weights
        self.syncs = True
        self._device = torch.device(self.world.device)
        self._max_skips, self._skips = max_skips, 0
        self._overlap = options.overlap
        self.report: StepReport | None = None
        self._steps_taken_up, self._weights_changed = 0, False

        self._settings = [Hyperparameters.of(group) for group in groups]
        options.adamw = _core.AdamW(*self._settings[0])
        options.groups = [each.as_group(i) for i, each in enumerate(self._settings) if i > 0]
        entries = [
            (
                slot.name,
                to_dlpack(slot.weight),
                to_dlpack(torch.empty(0, dtype=slot.gradient_dtype, device="cpu")),
                group_name(slot.group),
                slot.frozen,
            )
            for slot in self.slots
        ]
        self.follow_stream()
        close_dropped(self.world)
        self.native = _core.Optimizer(self.world._native, entries, options, master_weights)
        if self._device.type == "cuda" and self.world.size > 1:
            close_once_dropped(self, self.world, self.native.close)
        self.publish_weights()
        self._unhook = weakref.finalize(self, _remove, self._hook())

    @property
    def is_closed(self) -> bool:
        return not self._unhook.alive

    def close(self) -> None:
        self._unhook()
        self.native.close()

    def follow_stream(self) -> None:
        if self._device.type == "cuda":
            self.world._native.use_stream(torch.cuda.current_stream(self._device).cuda_stream)

    def step(self, count: int | None, skip: bool, stop: bool) -> None:
        self._take_up_step()
        self._take_weights()
        for slot in self.slots:
            if slot.lent is not None:
                slot.require_lent_unchanged()
        for id in reversed(range(len(self.slots))):
            if self.slots[id].lent is None:
                self._lend(id)
        self._end_step(count, skip, stop)

    def drop_gradients(self) -> bool:
        """Ends a step that backward has begun, if any. Ranks that step instead skip it too."""
        self._take_up_step()
        has_begun = self._has_lent() or any(slot.announced is not None for slot in self.slots)
        if has_begun:
            self._take_weights()
            self._end_step(count=None, skip=True, stop=False)
        return has_begun

    def take_settings(self, groups: Sequence[ParamGroup]) -> None:
        self.follow_stream()
        sizes = [len(group["params"]) for group in groups]
        if len(sizes) != len(self._settings) or sum(sizes) != len(self.slots):
            raise UsageError(
                "the optimizer's groups cannot gain or lose parameters; make a new one"
            )
        for number, settings in enumerate(map(Hyperparameters.of, groups)):
            if settings != self._settings[number]:
                self.native.set(settings.as_group(number))
                self._settings[number] = settings

    def settle(self) -> None:
        """Before any use of the state from outside a step."""
        self._take_up_step()
        if self._has_lent():
            raise UsageError("backward has sent gradients off; call step() or zero_grad() first")
        self._take_weights()

    def publish_weights(self, only_trained: bool = False) -> None:
        """After the library has written them."""
        slots = [slot for slot in self.slots if not (only_trained and slot.frozen)]
        if copied := [slot for slot in slots if slot.is_copied]:
            with torch.no_grad():
                torch._foreach_copy_([s.parameter for s in copied], [s.weight for s in copied])
        # Autograd can then refuse a backward pass through the old values.
        torch.autograd.graph.increment_version([slot.parameter for slot in slots])
        for slot in self.slots:  # Views of one tensor share its version.
            slot.weight_version = slot.parameter._version

    def _take_weights(self) -> None:
        """The program may have changed them, as by load_state_dict()."""
        self.follow_stream()
        for slot in self.slots:
            slot.require_unmoved()
        if copied := [slot for slot in self.slots if slot.is_copied]:
            with torch.no_grad():
                torch._foreach_copy_([s.weight for s in copied], [s.parameter for s in copied])
        for id, slot in enumerate(self.slots):
            if slot.parameter._version != slot.weight_version:
                self.native.adopt_weight(id)
                slot.weight_version = slot.parameter._version

    def _hook(self) -> list[RemovableHandle]:
        handles = []
        for id, slot in enumerate(self.slots):
            if earlier := _hooks.pop(slot.parameter, None):
                earlier.remove()
            if not slot.frozen:
                hook = functools.partial(_on_gradient, weakref.ref(self), id)
                handles.append(slot.parameter.register_post_accumulate_grad_hook(hook))
                _hooks[slot.parameter] = handles[-1]
        return handles

    def on_gradient(self, id: int) -> None:
        slot = self.slots[id]
        if slot.lent is not None and slot.lent is slot.parameter.grad:
            raise UsageError(
                f"backward has added to the gradient of {slot.name} after sending it off. To "
                "accumulate, run all but the last backward under optimizer.no_sync(), or pass "
                "overlap=False"
            )
        if slot.announced is not None and slot.announced is not slot.parameter.grad:
            self.drop_gradients()  # As the program has, by model.zero_grad().
        if self.syncs:
            slot.require_unmoved()
            if self._overlap:
                self.follow_stream()
                self._lend(id)
            slot.announced = slot.parameter.grad

    def _has_lent(self) -> bool:
        return any(slot.lent is not None for slot in self.slots)

    def _lend(self, id: int) -> None:
        slot = self.slots[id]
        if (gradient := slot.parameter.grad) is not None:
            self.native.lend(id, slot.dense_gradient(gradient))
            slot.note_lent(gradient)

    def _end_step(self, count: int | None, skip: bool, stop: bool) -> None:
        earlier, self._weights_changed = self.report, not skip
        try:
            self.report = self.native.step(count, skip, stop)
        finally:
            self._take_up_step()
        # A step late, so that the host need not wait for a GPU.
        if earlier:
            self._review(earlier)

    def _take_up_step(self) -> None:
        """The library's last one. A signal's handler may raise in here, so it can be repeated."""
        if self._steps_taken_up == self.native.steps:
            return
        for slot in self.slots:
            slot.lent = slot.announced = None
        if self._weights_changed:
            self.publish_weights(only_trained=True)
        self._steps_taken_up = self.native.steps

    def _review(self, report: StepReport) -> None:
        reason = report.skip_reason
        if reason is SkipReason.ranks_disagree:
            raise UsageError(
                f"a step was skipped, since {reason}; step the scheduler alike on all ranks"
            )
        if reason is not SkipReason.requested:
            self._skips = self._skips + 1 if report.skipped else 0
        if 0 < self._max_skips <= self._skips:
            self._skips = 0
            where = f" in {report.bad_tensor}" if report.bad_tensor else ""
            raise Error(
                f"{self._max_skips} steps in a row (`max_skips`) were skipped: {reason}{where}, "
                f"at a loss scale of {report.loss_scale:g}"
            )


def _on_gradient(engine: "weakref.ref[Engine]", id: int, _parameter: torch.Tensor) -> None:
    if alive := engine():
        alive.on_gradient(id)


def _remove(handles: list[RemovableHandle]) -> None:
    for handle in handles:
        handle.remove()
