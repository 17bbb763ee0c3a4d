import contextlib
import math
import os
import warnings
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, NoReturn, TypeVar, overload

import torch
from torch.optim.optimizer import ParamsT

from .._core import InputError, Optimizer, OptionError, StateError, StepReport, UsageError
from .._world import World
from . import _buffers, _checkpoint, _state_dict
from ._checkpoint import Loaded
from ._engine import Engine
from ._lazy_norm import LazyNorm
from ._mistakes import advice_on_calling_framework
from ._settings import IMPLEMENTATION, LossScaling, Settings

_Loss = TypeVar("_Loss")
_Value = TypeVar("_Value")
PathLike = str | os.PathLike[str]


@dataclass
class _SinceLastStep:
    """Kept apart, since Lightning runs the optimizer's methods on a proxy."""

    was_scaled: bool = False
    consolidated: dict[str, Any] | None = None
    after_drop: list[tuple[int, int]] | None = None
    """The gradients' versions, if zero_grad() has ended a step."""
    idle_steps: int = 0


class ShardedAdamW(torch.optim.Optimizer):
    """torch.optim.AdamW on all ranks at once, each of which holds a shard of the state.

    A step averages the gradients, unscales and clips them, and is skipped by all ranks if any is
    not finite. All ranks start from rank 0's weights. Making it is collective, as is every method
    that says so: all ranks must call those, in the same order.

    The arguments up to `fused` are AdamW's; `foreach` and `fused` change nothing.

    Args:
        max_norm: The largest global L2 norm of the averaged gradient.
        loss_scaling: For fp16; True means LossScaling(). Backward must then start from scale(loss).
        buffers_of: The model whose buffers are broadcast, and kept in checkpoints.
        world: By default all ranks, on the parameters' device.
        overlap: Whether backward sends each gradient off as soon as it is complete.
        master_weights: Keeps an fp32 copy of each 16-bit parameter.
        sharded: ZeRO-1. Otherwise every rank holds and updates all of the state.
        bucket_size: Elements reduced at a time: by default 2^20, and on a GPU 2^24.
        check_every: Steps between checks against an fp64 reference, or 0 for none. By default
            500, and on a GPU 10,000.
        compare_every: Steps between comparisons of the ranks' weights, or 0 for none.
        max_skips: So many skipped steps in a row raise an error. With 0, none do.
        skip_spikes: Skips a step whose gradient norm is more than so many standard deviations
            above its recent mean; 6 is usual.
        noise_scale: Has `report.noise_scale` give the gradient noise scale.
        zero: The ZeRO stage: 0, 1 or 2. Stage 2 frees each gradient once it has been reduced.
        accumulate: So many backward passes make a step. Their gradients are summed.
        reduction: "ordered" adds micro-batches in one order, for the same bits on any ranks.
        micro_batches: Of a step in the ordered reduction, over all ranks. Each is one backward
            pass, and number j is for rank j mod the world's size. The step takes their mean.
        moment_dtype: torch.bfloat16 halves the moments, and rounds them stochastically.
        save_frozen: Whether checkpoints hold the parameters that have never been trained.
        edits_gradients: Says that the program means to change this rank's own gradients between
            backward and the step. They are then sent only in the step.
    """

    # GradScaler then shows itself to step(), rather than unscale and skip on each rank alone.
    _step_supports_amp_scaling = True
    _more_defaults: Mapping[str, Any] = {}

    def __init__(
        self,
        params: ParamsT,
        lr: float | torch.Tensor = 1e-3,
        betas: tuple[float | torch.Tensor, float | torch.Tensor] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 1e-2,
        amsgrad: bool = False,
        *,
        maximize: bool = False,
        foreach: bool | None = None,
        capturable: bool = False,
        differentiable: bool = False,
        fused: bool | None = None,
        max_norm: float | None = None,
        loss_scaling: LossScaling | bool = False,
        buffers_of: torch.nn.Module | None = None,
        world: World | None = None,
        overlap: bool = True,
        master_weights: bool = True,
        sharded: bool = True,
        bucket_size: int | None = None,
        check_every: int | None = None,
        compare_every: int = 500,
        max_skips: int = 50,
        skip_spikes: float | None = None,
        noise_scale: bool = False,
        zero: int | None = None,
        accumulate: int = 1,
        reduction: Literal["scatter", "ordered"] = "scatter",
        micro_batches: int | None = None,
        moment_dtype: torch.dtype = torch.float32,
        save_frozen: bool = True,
        edits_gradients: bool = False,
    ) -> None:
        defaults = {"lr": lr, "betas": betas, "eps": eps, "weight_decay": weight_decay}
        defaults |= {"amsgrad": amsgrad, "maximize": maximize, **self._more_defaults}
        run_as = {"capturable": capturable, "differentiable": differentiable}
        super().__init__(params, {**defaults, **IMPLEMENTATION, **run_as})
        settings = Settings(
            max_norm=max_norm,
            loss_scaling=loss_scaling,
            overlap=overlap,
            master_weights=master_weights,
            sharded=sharded,
            bucket_size=bucket_size,
            check_every=check_every,
            compare_every=compare_every,
            max_skips=max_skips,
            skip_spikes=skip_spikes,
            noise_scale=noise_scale,
            zero=zero,
            accumulate=accumulate,
            reduction=reduction,
            micro_batches=micro_batches,
            moment_dtype=moment_dtype,
            save_frozen=save_frozen,
            edits_gradients=edits_gradients,
        )
        self._engine = Engine(self.param_groups, world, settings)
        self._shards = self._engine.shards
        self._has_names = "param_names" in self.param_groups[0]
        self._buffers_of = buffers_of
        self._since = _SinceLastStep()
        if buffers_of is not None:
            self.broadcast_buffers()

    @property
    def world(self) -> World:
        return self._shards.world

    @property
    def report(self) -> StepReport:
        """What the last step found."""
        if self._engine.report is None:
            raise UsageError("there has been no step yet")
        return self._engine.report

    def scale(self, loss: torch.Tensor) -> torch.Tensor:
        """The loss times the loss scale, if there is one."""
        if self._shards.loss_scale is None:
            return loss
        # A copy, since the library changes the scale behind autograd's back.
        scaled = loss * self._shards.loss_scale.clone()
        if scaled.requires_grad:
            scaled.register_hook(self._note_scaled)
        else:  # The program computes its gradients by itself.
            self._note_scaled(scaled)
        return scaled

    @contextlib.contextmanager
    def no_sync(self) -> Iterator[None]:
        """A backward pass within it only adds to this rank's gradients."""
        before, self._engine.sender.syncs = self._engine.sender.syncs, False
        try:
            yield
        finally:
            self._engine.sender.syncs = before

    def clip_grad_norm_(self, max_norm: float) -> LazyNorm:
        """Sets the coming step's limit, in place of `max_norm`; all ranks must set the same.

        No gradient changes yet. It returns that step's norm, which can be read after step().
        """
        if not max_norm > 0:
            raise OptionError(f"`max_norm` must be positive, not {max_norm}")
        # The library takes 0 for no limit. Clipping twice is clipping to the lower one.
        limit = min(float(max_norm), self._engine.max_norm or math.inf)
        self._engine.max_norm = 0 if limit == math.inf else limit
        return self._engine.coming_norm

    @overload
    def step(
        self, closure: None = None, *, count: int | None = ..., skip: bool = ..., stop: bool = ...
    ) -> None: ...
    @overload
    def step(
        self,
        closure: Callable[[], _Loss],
        *,
        count: int | None = ...,
        skip: bool = ...,
        stop: bool = ...,
    ) -> _Loss: ...
    def step(
        self,
        closure: Callable[[], _Loss] | None = None,
        *,
        count: int | None = None,
        skip: bool = False,
        stop: bool = False,
    ) -> _Loss | None:
        """Collective. Each `grad` that is not freed stays this rank's own, and still scaled.

        Args:
            count: Says that this rank's gradients are sums over so many examples. The step then
                uses the mean over all ranks' examples, and not the mean over the ranks.
            skip: From any rank, makes all skip the step.
            stop: Changes nothing, but shows in every rank's report.
        """
        with torch.enable_grad():
            loss = closure() if closure else None
        if hasattr(self, "found_inf"):
            raise UsageError(
                "a GradScaler would let the ranks' scales part; pass loss_scaling=True in its "
                "place, and call optimizer.scale(loss).backward()"
            )
        after_drop, self._since.after_drop = self._since.after_drop, None
        if after_drop is not None and after_drop == self._gradient_versions():
            self._check_step_after_drop(count is not None or stop)
            return loss
        is_scaled = self._shards.loss_scale is None or self._since.was_scaled or skip or count == 0
        if not is_scaled and (self._engine.sender.has_sent or self._gradient_versions()):
            raise UsageError("with `loss_scaling`, call optimizer.scale(loss).backward()")
        self._shards.take_settings(self.param_groups)
        self._since.was_scaled, self._since.consolidated, self._since.idle_steps = False, None, 0
        self._engine.step(None if count is None else int(count), bool(skip), bool(stop))
        return loss

    def zero_grad(self, set_to_none: bool = True) -> None:
        """After a backward pass that has sent gradients, this acts as step(skip=True)."""
        has_dropped = self._engine.drop_gradients()
        super().zero_grad(set_to_none)
        self._since.after_drop = self._gradient_versions() if has_dropped else None
        self._since.was_scaled &= not has_dropped

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        """Collective, between steps. It shards the state anew, and meanwhile holds it twice."""
        for option in ("capturable", "differentiable"):
            if isinstance(param_group, dict) and param_group.get(option, self.defaults[option]):
                raise OptionError(f"`{option}` is not supported; leave it False")
        super().add_param_group(param_group)
        if not hasattr(self, "_engine"):
            return
        self._since.consolidated = None
        try:
            self._engine.rebuild()
        except InputError:
            self.param_groups.pop()
            raise

    def broadcast_weights(self) -> None:
        """Collective. Gives every rank the parameters of rank 0, after it has changed them."""
        self._engine.settle()
        self._shards.broadcast_weights()

    def broadcast_buffers(self) -> None:
        """Collective. Gives every rank the buffers that rank 0 has in `buffers_of`."""
        if self._buffers_of is None:
            raise UsageError("make the optimizer with buffers_of=model")
        _buffers.broadcast(self._buffers_of, self.world)

    def save(self, path: PathLike, extra: object = None) -> None:
        """Collective. Writes a checkpoint that any number of ranks can load, as a new folder.

        It holds the parameters, the state, the groups' settings, the loss scale, the buffers of
        `buffers_of`, and rank 0's `extra`, which may be anything that torch.save() takes.
        """
        packed = self._pack(extra)
        self._shards.native.save(path, packed)

    def load(self, path: PathLike, *, weights_only: bool = True) -> Loaded:
        """Collective. `weights_only` is that of torch.load(), for the extra."""
        loaded = self._load_by(lambda native: native.load(path), lambda: Path(path))
        return self._unpack(loaded, weights_only)

    def consolidate_state_dict(self) -> None:
        """Collective. Gathers the state in rank 0's host memory, until the next step."""
        state = self._gather(alone=False)
        if self.world.rank == 0:
            self._since.consolidated = state

    def state_dict(self) -> dict[str, Any]:
        """That of torch.optim.AdamW. If sharded: on rank 0, after consolidate_state_dict()."""
        is_replica = self._shards.settings.stage == 0
        if is_replica or self.world.size == 1:
            self._since.consolidated = self._gather(alone=is_replica)
        if self._since.consolidated is None:
            advice = (not self._engine.is_in_framework and advice_on_calling_framework()) or (
                "call consolidate_state_dict() on all ranks, and then state_dict() on rank 0. "
                "Or call save() on all, which is faster"
            )
            raise UsageError(f"the state is sharded; {advice}")
        self.state.update(self._since.consolidated["state"])
        try:
            packed = super().state_dict()
        finally:
            self.state.clear()
        masters = self._since.consolidated["masters"]
        return packed | {_state_dict.MASTERS: masters} if masters else packed

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Collective, with the same dict on all ranks. The loss scale starts again."""
        self._engine.settle()
        if self._engine.groups is not self.param_groups:  # As by Lightning's fine-tuning callback.
            self._engine.groups = self.param_groups
            self._engine.rebuild()
        self._engine.take_up_unfrozen()
        for before in self._optimizer_load_state_dict_pre_hooks.values():
            state_dict = before(self, state_dict.copy()) or state_dict
        self._engine.give_state(_state_dict.trained_in(self.param_groups, state_dict))
        _state_dict.scatter(self._shards, self.param_groups, state_dict)
        self._since.consolidated = None
        for after in self._optimizer_load_state_dict_post_hooks.values():
            after(self)

    def close(self) -> None:
        """Collective. Frees the state now.

        On several GPUs, an optimizer that is only dropped keeps it until the next one is made.
        """
        if self._engine.is_closed:
            return
        self._engine.drop_gradients()
        self._engine.close()

    def __getstate__(self) -> NoReturn:
        raise UsageError("a sharded optimizer cannot be pickled or copied; use save()")

    def _check_step_after_drop(self, has_arguments: bool) -> None:
        """zero_grad() has ended the step as skipped, and this call has nothing left to do."""
        if has_arguments:
            raise UsageError(
                "zero_grad() has ended this step; to skip a batch, call step(skip=True) instead"
            )
        gradients = (slot.parameter.grad for slot in self._shards.slots)
        if any(each.any() for each in gradients if each is not None):
            raise UsageError(
                "zero_grad() has ended this step, and gradients were written afterwards; to make "
                "them yourself, run backward under optimizer.no_sync()"
            )
        self._since.idle_steps += 1
        if self._since.idle_steps == self._shards.settings.max_skips:
            warnings.warn(
                "lockstep: zero_grad() keeps coming between backward and step(), which skips the "
                "step; call it before backward",
                stacklevel=2,
            )

    def _gather(self, alone: bool) -> dict[str, Any]:
        self._engine.settle(only_reading=True)
        states, masters = _state_dict.gather(self._shards, self.param_groups, alone)
        return {"state": states, "masters": masters}

    def _note_scaled(self, _gradient: torch.Tensor) -> None:
        self._since.was_scaled = True

    def _gradient_versions(self) -> list[tuple[int, int]]:
        gradients = (slot.parameter.grad for slot in self._shards.slots)
        return [(id(each), each._version) for each in gradients if each is not None]

    def _prepare_for_checkpoint(self) -> None:
        if not self._has_names:
            raise UsageError(
                "a checkpoint matches tensors by name; make the optimizer from "
                "model.named_parameters() in place of model.parameters()"
            )
        self._engine.settle()
        self._engine.take_up_unfrozen()
        self._shards.take_settings(self.param_groups)

    def _load_by(self, load: Callable[[Optimizer], _Value], folder: Callable[[], Path]) -> _Value:
        """A script that unfreezes layers as it goes learns its step only by loading."""
        self._prepare_for_checkpoint()
        try:
            return load(self._shards.native)
        except StateError:
            trained = _checkpoint.trained_in(folder, self.world)
            if not self._engine.give_state(
                p for p, n in self._shards.names.items() if n in trained
            ):
                raise
        return load(self._shards.native)

    def _pack(self, extra: object) -> bytes:
        self._prepare_for_checkpoint()
        self._engine.models.compare_other_parameters()
        if self.world.rank > 0:
            return b""
        return _checkpoint.pack(self.param_groups, self._shards.names, self._buffers_of, extra)

    def _unpack(self, loaded: tuple[bytes, list[str]], weights_only: bool) -> Loaded:
        self._since.consolidated = None
        self._shards.publish_weights()
        try:
            return _checkpoint.unpack(
                self.param_groups, self._shards.names, self._buffers_of, loaded, weights_only
            )
        except InputError as error:
            raise type(error)(f"{error}. The parameters and state have been loaded") from error
