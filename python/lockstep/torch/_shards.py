"""The library's optimizer over a program's parameters, kept in step with what it does to them."""

from collections.abc import Sequence

import torch
from torch.utils.dlpack import from_dlpack, to_dlpack

from .. import _core
from .._core import DeviceError, TensorError, UsageError
from .._world import World
from . import _replicas
from ._dropped import close_dropped, close_once_dropped
from ._settings import Hyperparameters, ParamGroup, Settings, uses_muon
from ._slot import DTYPES, Slot, require_apart


def _world_for(slots: Sequence[Slot], given: World | None) -> World:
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


class Shards:
    """A slot's position in `slots` is its id in `native`. Both change when parameters join."""

    native: _core.Optimizer
    loss_scale: torch.Tensor | None

    def __init__(self, groups: Sequence[ParamGroup], world: World | None, settings: Settings):
        self.settings = settings
        self.names: dict[torch.Tensor, str] = {}
        """Of all parameters, also those that have no slot."""
        self.slot_of: dict[torch.Tensor, Slot] = {}
        self.once_trained: set[torch.Tensor] = set()
        """These keep their state when they are frozen."""
        names, slots = self._list(groups)
        self.world = _world_for(slots, world)
        self._device = torch.device(self.world.device)
        self._install(groups, names, slots, self._make_native(groups, slots))
        self.publish_weights()
        _replicas.broadcast([each for each in names if each not in self.slot_of], self.world)

    def has_unfrozen(self) -> bool:
        """Whether a parameter that has no state now requires a gradient."""
        return any(parameter.requires_grad for parameter in self.stateless)

    def rebuild(self, groups: Sequence[ParamGroup]) -> None:
        """Collective, between steps. Shards the state anew, for the groups as they now are."""
        self.take_weights()
        names, slots = self._list(groups)
        _world_for(slots, self.world)
        native = self._make_native(groups, slots)
        ids = {slot.parameter: slot.id for slot in self.slots}
        native.take_state(self.native, [ids.get(slot.parameter, -1) for slot in slots])
        earlier, added = self.native, [each for each in names if each not in self.names]
        self._install(groups, names, slots, native)
        earlier.close()
        if added:  # Otherwise no weight has changed, and a backward pass may be using them.
            self.publish_weights()
            _replicas.broadcast([each for each in added if each not in self.slot_of], self.world)

    def follow_stream(self) -> None:
        if self._device.type == "cuda":
            self.world._native.use_stream(torch.cuda.current_stream(self._device).cuda_stream)

    def slot_for_gradient(self, parameter: torch.Tensor) -> Slot:
        slot = self.slot_of.get(parameter)
        if slot is None or slot.frozen:
            raise UsageError(
                f"{self.names[parameter]} has a gradient, but was frozen when this step began; "
                "unfreeze parameters between steps, and on all ranks"
            )
        return slot

    def require_frozen_unused(self) -> None:
        for parameter in self.stateless:
            if parameter.grad is not None:
                self.slot_for_gradient(parameter)

    def lend(self, slot: Slot) -> None:
        if (gradient := slot.parameter.grad) is not None:
            self.native.lend(slot.id, slot.dense_gradient(gradient))
            slot.note_lent(gradient)

    def take_settings(self, groups: Sequence[ParamGroup]) -> None:
        self.follow_stream()
        sizes = [len(group["params"]) for group in groups]
        if len(sizes) != len(self._hyperparameters) or sum(sizes) != len(self.names):
            raise UsageError(
                "the optimizer's groups cannot lose parameters, and gain them only by "
                "add_param_group()"
            )
        for number, values in enumerate(map(Hyperparameters.of, groups)):
            if values != self._hyperparameters[number]:
                self.native.set(values.as_group(number))
                self._hyperparameters[number] = values

    def take_weights(self) -> None:
        """The program may have changed them, as by load_state_dict()."""
        self.follow_stream()
        for slot in self.slots:
            slot.require_unmoved()
        if copied := [slot for slot in self.slots if slot.is_copied]:
            with torch.no_grad():
                torch._foreach_copy_([s.weight for s in copied], [s.parameter for s in copied])
        for slot in self.slots:
            if slot.parameter._version != slot.weight_version:
                self.native.adopt_weight(slot.id)
                slot.weight_version = slot.parameter._version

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

    def broadcast_weights(self) -> None:
        self.native.broadcast_weights()
        self.publish_weights()
        _replicas.broadcast([each for each in self.names if each not in self.slot_of], self.world)

    def close(self) -> None:
        self.loss_scale = None
        self.native.close()

    def _list(self, groups: Sequence[ParamGroup]) -> tuple[dict[torch.Tensor, str], list[Slot]]:
        names: dict[torch.Tensor, str] = {}
        slots = []
        for number, group in enumerate(groups):
            given = group.get("param_names") or [None] * len(group["params"])
            for parameter, name in zip(group["params"], given, strict=False):
                name = name or self.names.get(parameter) or f"parameter {len(names)}"
                if parameter in names:
                    raise TensorError(f"{name} is listed twice; list a tied parameter once")
                names[parameter] = name
                is_kept = self.settings.save_frozen and parameter.dtype in DTYPES
                if parameter.requires_grad or is_kept or parameter in self.once_trained:
                    slots.append(self._slot_for(parameter, name, number, uses_muon(group)))
        if not slots:
            raise TensorError("the optimizer was given no parameters")
        require_apart(slots)
        # Buckets leave last to first. A group of all layers' biases and norms is complete only when
        # backward ends, and at the end of the list would hold up all the others.
        return names, sorted(slots, key=lambda slot: slot.parameter.dim() > 1)

    def _slot_for(self, parameter: torch.Tensor, name: str, group: int, is_muon: bool) -> Slot:
        earlier = self.slot_of.get(parameter)
        frozen = not (parameter.requires_grad or parameter in self.once_trained)
        if is_muon and not frozen and parameter.dim() != 2:
            raise TensorError(
                f"Muon is for matrices, and {name} has the shape {list(parameter.shape)}; put it "
                "in a group with use_muon=False"
            )
        return Slot(parameter, name, group, frozen, earlier.weight if earlier else None)

    def _make_native(self, groups: Sequence[ParamGroup], slots: list[Slot]) -> _core.Optimizer:
        values = [Hyperparameters.of(group) for group in groups]
        options = self.settings.options(self.world.size)
        options.adamw = values[0].as_adamw()
        options.groups = [each.as_group(i) for i, each in enumerate(values) if each.group_name(i)]
        entries = [
            (
                slot.name,
                to_dlpack(slot.weight),
                to_dlpack(torch.empty(0, dtype=slot.gradient_dtype, device="cpu")),
                values[slot.group].group_name(slot.group),
                slot.frozen,
            )
            for slot in slots
        ]
        self.follow_stream()
        close_dropped(self.world)
        return _core.Optimizer(self.world._native, entries, options, self.settings.master_weights)

    def _install(
        self,
        groups: Sequence[ParamGroup],
        names: dict[torch.Tensor, str],
        slots: list[Slot],
        native: _core.Optimizer,
    ) -> None:
        for id, slot in enumerate(slots):
            slot.id = id
        self.names, self.slots, self.native = names, slots, native
        self.slot_of = {slot.parameter: slot for slot in slots}
        self.once_trained = {slot.parameter for slot in slots if not slot.frozen}
        self.stateless = [parameter for parameter in names if parameter not in self.once_trained]
        self._hyperparameters = [Hyperparameters.of(group) for group in groups]
        self.loss_scale = from_dlpack(native.loss_scale()) if self.settings.loss_scaling else None
        if self._device.type == "cuda" and self.world.size > 1:
            close_once_dropped(self, self.world, native.close)
