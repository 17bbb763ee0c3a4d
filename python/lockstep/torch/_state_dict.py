"""The ranks' shards to and from the state dict of torch.optim.AdamW, or of Muon."""

from collections.abc import Sequence
from typing import Any

import torch
from torch.utils.dlpack import from_dlpack, to_dlpack

from .._core import Quantity, StateError
from ._settings import ParamGroup, settings_in, uses_muon
from ._shards import Shards
from ._slot import Slot

State = dict[str, torch.Tensor]
# AdamW ignores this entry, where it would round one in a parameter's state.
MASTERS = "lockstep_masters"


def _moments_in(group: ParamGroup) -> dict[str, Quantity]:
    if uses_muon(group):
        return {"momentum_buffer": Quantity.momentum}
    moments = {"exp_avg": Quantity.m, "exp_avg_sq": Quantity.v}
    return moments | {"max_exp_avg_sq": Quantity.v_max} if group["amsgrad"] else moments


def _has_master(shards: Shards, slot: Slot) -> bool:
    return shards.settings.master_weights and not slot.frozen and slot.weight.dtype != torch.float32


def gather(
    shards: Shards, groups: Sequence[ParamGroup], alone: bool
) -> tuple[dict[torch.Tensor, State], dict[int, torch.Tensor]]:
    """The state by parameter, and the masters by position.

    Collective, and for rank 0; or with `alone`, from this rank's own copy of unsharded state.
    """

    def read(quantity: Quantity, id: int) -> torch.Tensor:
        values = from_dlpack(
            (shards.native.read_replica if alone else shards.native.read)(quantity, id)
        )
        return (
            values.view(shards.slots[id].weight.shape) if alone or not shards.world.rank else values
        )

    positions = {p: i for i, p in enumerate(p for group in groups for p in group["params"])}
    states, masters = {}, {}
    for id, updates in enumerate(shards.native.update_counts()):
        slot = shards.slots[id]
        if updates == 0:
            continue
        state = {"step": torch.tensor(float(updates), dtype=torch.float32, device="cpu")}
        state |= {key: read(moment, id) for key, moment in _moments_in(groups[slot.group]).items()}
        states[slot.parameter] = state
        if _has_master(shards, slot):
            masters[positions[slot.parameter]] = read(Quantity.master, id)
    return dict(sorted(states.items(), key=lambda item: positions[item[0]])), masters


def _keys_for(groups: Sequence[ParamGroup], state_dict: dict[str, Any]) -> dict[torch.Tensor, int]:
    """Where each parameter is in the state dict. PyTorch matches them by position."""
    if not {"state", "param_groups"} <= state_dict.keys():
        raise StateError("this is no optimizer's state dict: it lacks `state` or `param_groups`")
    saved = state_dict["param_groups"]
    sizes, saved_sizes = ([len(group["params"]) for group in each] for each in (groups, saved))
    if sizes != saved_sizes:
        raise StateError(f"the state dict has groups of {saved_sizes} parameters, not of {sizes}")
    keys: dict[torch.Tensor, int] = {}
    for number, (group, old) in enumerate(zip(groups, saved, strict=True)):
        is_adamw = "betas" in old and not uses_muon(old)
        is_adamw &= not old.get("weight_decay") or bool(old.get("decoupled_weight_decay", True))
        if not (uses_muon(old) if uses_muon(group) else is_adamw):
            rule = "Muon" if uses_muon(group) else "AdamW"
            raise StateError(f"group {number} of the state dict is not one of {rule}")
        if bool(old.get("amsgrad")) != bool(group["amsgrad"]):
            raise StateError(f"make group {number} with amsgrad={not group['amsgrad']}, as it was")
        names, old_names = group.get("param_names", []), old.get("param_names", [])
        if names != old_names and sorted(names) == sorted(old_names):
            raise StateError(f"group {number} of the state dict lists its names in another order")
        keys |= zip(group["params"], old["params"], strict=True)
    return keys


def trained_in(groups: Sequence[ParamGroup], state_dict: dict[str, Any]) -> list[torch.Tensor]:
    keys = _keys_for(groups, state_dict)
    return [parameter for parameter, key in keys.items() if state_dict["state"].get(key)]


def scatter(shards: Shards, groups: Sequence[ParamGroup], state_dict: dict[str, Any]) -> None:
    """Collective. Checks all of it, and then gives each rank its share of rank 0's."""
    keys = _keys_for(groups, state_dict)
    writes: list[tuple[Quantity, int, torch.Tensor]] = []
    counts = [0] * len(shards.slots)
    for id, slot in enumerate(shards.slots):
        state = state_dict["state"].get(keys[slot.parameter])
        if slot.frozen or not state:
            continue
        if uses_muon(groups[slot.group]):
            state = {"step": 1} | state  # torch.optim.Muon counts none, and needs none.
        if not 0 <= float(state.get("step", -1)) < 2**63:
            raise StateError(f"the state dict has no count of steps for {slot.name}")
        counts[id] = int(state["step"])
        for name, moment in _moments_in(groups[slot.group]).items():
            values = state.get(name)
            if values is None or values.shape != slot.weight.shape:
                raise StateError(
                    f"the state dict has no {name} of shape {list(slot.weight.shape)} "
                    f"for {slot.name}"
                )
            is_square = moment in (Quantity.v, Quantity.v_max)
            if not values.isfinite().all() or (is_square and (values < 0).any()):
                raise StateError(f"the {name} of {slot.name} is negative or not finite")
            writes.append((moment, id, values))
        master = state_dict.get(MASTERS, {}).get(keys[slot.parameter])
        if master is not None and _has_master(shards, slot):
            writes.append((Quantity.master, id, master))

    settings = [settings_in(old) for old in state_dict["param_groups"]]
    shards.take_settings([group | old for group, old in zip(groups, settings, strict=True)])
    for group, old in zip(groups, settings, strict=True):
        group.update(old)
    shards.native.reset()
    for quantity, id, values in writes:
        values = values.detach().to("cpu", torch.float32)
        if quantity is Quantity.master:
            # The weights are the model's to load. A master only adds its finer digits.
            weight = shards.slots[id].weight.cpu()
            values = torch.where(values.to(weight.dtype) == weight, values, weight.float())
        shards.native.write(quantity, id, to_dlpack(values.contiguous()))
    shards.native.set_counts(max(counts), counts)
