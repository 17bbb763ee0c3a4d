"""The ranks' shards to and from the state dict of torch.optim.AdamW."""

from collections.abc import Sequence
from typing import Any

import torch
from torch.utils.dlpack import from_dlpack, to_dlpack

from .._core import Quantity, StateError
from ._engine import Engine
from ._settings import Hyperparameters, ParamGroup, settings_in
from ._slot import Slot

State = dict[str, torch.Tensor]
# AdamW ignores this entry, where it would round one in a parameter's state.
MASTERS = "lockstep_masters"


def _moments_in(group: ParamGroup) -> dict[str, Quantity]:
    moments = {"exp_avg": Quantity.m, "exp_avg_sq": Quantity.v}
    return moments | {"max_exp_avg_sq": Quantity.v_max} if group["amsgrad"] else moments


def _has_master(engine: Engine, slot: Slot) -> bool:
    return engine.master_weights and not slot.frozen and slot.weight.dtype != torch.float32


def gather(
    engine: Engine, groups: Sequence[ParamGroup]
) -> tuple[dict[torch.Tensor, State], dict[int, torch.Tensor]]:
    """Collective. On rank 0, the state by parameter, and the masters by position."""

    def read(quantity: Quantity, id: int) -> torch.Tensor:
        values = from_dlpack(engine.native.read(quantity, id))
        return values.view(engine.slots[id].weight.shape) if engine.world.rank == 0 else values

    positions = {p: i for i, p in enumerate(p for group in groups for p in group["params"])}
    states, masters = {}, {}
    for id, updates in enumerate(engine.native.update_counts()):
        slot = engine.slots[id]
        if updates == 0:
            continue
        state = {"step": torch.tensor(float(updates), dtype=torch.float32, device="cpu")}
        state |= {key: read(moment, id) for key, moment in _moments_in(groups[slot.group]).items()}
        states[slot.parameter] = state
        if _has_master(engine, slot):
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
        if "betas" not in old or (old["weight_decay"] and not old.get("decoupled_weight_decay", 1)):
            raise StateError(f"group {number} of the state dict is not one of AdamW")
        if Hyperparameters.of(old).amsgrad != bool(group["amsgrad"]):
            raise StateError(f"make group {number} with amsgrad={not group['amsgrad']}, as it was")
        names, old_names = group.get("param_names", []), old.get("param_names", [])
        if names != old_names and sorted(names) == sorted(old_names):
            raise StateError(f"group {number} of the state dict lists its names in another order")
        keys |= zip(group["params"], old["params"], strict=True)
    return keys


def scatter(engine: Engine, groups: Sequence[ParamGroup], state_dict: dict[str, Any]) -> None:
    """Collective. Checks all of it, and then gives each rank its share of rank 0's."""
    keys = _keys_for(groups, state_dict)
    writes: list[tuple[Quantity, int, torch.Tensor]] = []
    counts = [0] * len(engine.slots)
    for id, slot in enumerate(engine.slots):
        state = state_dict["state"].get(keys[slot.parameter])
        if slot.frozen or not state:
            continue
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
            if not values.isfinite().all() or (moment is not Quantity.m and (values < 0).any()):
                raise StateError(f"the {name} of {slot.name} is negative or not finite")
            writes.append((moment, id, values))
        master = state_dict.get(MASTERS, {}).get(keys[slot.parameter])
        if master is not None and _has_master(engine, slot):
            writes.append((Quantity.master, id, master))

    settings = [settings_in(old) for old in state_dict["param_groups"]]
    engine.take_settings([group | old for group, old in zip(groups, settings, strict=True)])
    for group, old in zip(groups, settings, strict=True):
        group.update(old)
    engine.native.reset()
    for quantity, id, values in writes:
        values = values.detach().to("cpu", torch.float32)
        if quantity is Quantity.master:
            # The weights are the model's to load. A master only adds its finer digits.
            weight = engine.slots[id].weight.cpu()
            values = torch.where(values.to(weight.dtype) == weight, values, weight.float())
        engine.native.write(quantity, id, to_dlpack(values.contiguous()))
    engine.native.set_counts(max(counts), counts)
