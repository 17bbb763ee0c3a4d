import contextlib
import dataclasses
import os
import weakref
from collections.abc import Callable, Iterator
from typing import Any, NoReturn, TypeVar, overload

import torch
from torch.optim.optimizer import ParamsT
from torch.utils.dlpack import from_dlpack

from .. import _core
from .._core import InputError, OptionError, StepReport, UsageError
from .._world import World
from . import _buffers, _checkpoint, _state_dict
from ._checkpoint import Loaded, Resumed
from ._engine import Engine
from ._settings import IMPLEMENTATION, LossScaling

_Loss = TypeVar("_Loss")
_Path = str | os.PathLike[str]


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
    """

    # GradScaler then shows itself to step(), rather than unscale and skip on each rank alone.
    _step_supports_amp_scaling = True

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
    ) -> None:
        defaults = {"lr": lr, "betas": betas, "eps": eps, "weight_decay": weight_decay}
        defaults |= {"amsgrad": amsgrad, "maximize": maximize}
        run_as = {"capturable": capturable, "differentiable": differentiable}
        super().__init__(params, {**defaults, **IMPLEMENTATION, **run_as})
        for option in run_as:
            if any(group[option] for group in self.param_groups):
                raise OptionError(f"`{option}` is not supported; leave it False")
        if not isinstance(loss_scaling, LossScaling | bool):
            raise OptionError(f"`loss_scaling` must be a bool or a LossScaling, not {loss_scaling}")
        if max_norm is not None and not max_norm > 0:
            raise OptionError(f"`max_norm` must be positive or None, not {max_norm}")
        if max_skips < 0:
            raise OptionError(f"`max_skips` cannot be {max_skips}")

        options = _core.Options()
        options.max_norm = float(max_norm or 0)
        options.skip_spikes = float(skip_spikes or 0)
        options.overlap, options.sharded, options.bucket_size = overlap, sharded, bucket_size
        options.check_every, options.compare_every = check_every, compare_every
        if loss_scaling:
            scaling = LossScaling() if loss_scaling is True else loss_scaling
            options.loss_scaling = _core.LossScaling(**dataclasses.asdict(scaling))
        self._engine = Engine(self.param_groups, world, options, master_weights, max_skips)
        self._loss_scale = from_dlpack(self._engine.native.loss_scale()) if loss_scaling else None
        self._was_scaled = False
        self._buffers_of = buffers_of
        self._consolidated: dict[str, Any] | None = None
        self._after_drop: list[tuple[int, int]] | None = None
        if buffers_of is not None:
            self.broadcast_buffers()

    @property
    def world(self) -> World:
        return self._engine.world

    @property
    def report(self) -> StepReport:
        """What the last step found."""
        if self._engine.report is None:
            raise UsageError("there has been no step yet")
        return self._engine.report

    def scale(self, loss: torch.Tensor) -> torch.Tensor:
        """The loss times the loss scale, if there is one."""
        if self._loss_scale is None:
            return loss
        # A copy, since the library changes the scale behind autograd's back.
        scaled = loss * self._loss_scale.clone()
        if scaled.requires_grad:
            scaled.register_hook(self._note_scaled)
        else:  # The program computes its gradients by itself.
            self._note_scaled(scaled)
        return scaled

    @contextlib.contextmanager
    def no_sync(self) -> Iterator[None]:
        """A backward pass within it only adds to this rank's gradients."""
        before, self._engine.syncs = self._engine.syncs, False
        try:
            yield
        finally:
            self._engine.syncs = before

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
        """Collective. Each `grad` stays as it is: this rank's own, and still scaled.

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
        after_drop, self._after_drop = self._after_drop, None
        if after_drop is not None and after_drop == self._gradient_versions():
            if count is not None or stop:
                raise UsageError(
                    "zero_grad() has ended this step; to skip a batch, call step(skip=True) instead"
                )
            return loss
        lacks_scale = self._loss_scale is not None and not (self._was_scaled or skip or count == 0)
        if lacks_scale and self._gradient_versions():
            raise UsageError("with `loss_scaling`, call optimizer.scale(loss).backward()")
        self._engine.take_settings(self.param_groups)
        self._was_scaled, self._consolidated = False, None
        self._engine.step(None if count is None else int(count), bool(skip), bool(stop))
        return loss

    def zero_grad(self, set_to_none: bool = True) -> None:
        """After a backward pass outside no_sync(), this takes the place of step(skip=True)."""
        has_dropped = self._engine.drop_gradients()
        super().zero_grad(set_to_none)
        self._after_drop = self._gradient_versions() if has_dropped else None
        self._was_scaled &= not has_dropped

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        if hasattr(self, "_engine"):
            raise UsageError(
                "the state is sharded when the optimizer is made; list all parameters then, and "
                "afterwards freeze those that are to be trained later"
            )
        super().add_param_group(param_group)

    def broadcast_weights(self) -> None:
        """Collective. Gives every rank the parameters of rank 0, after it has changed them."""
        self._engine.settle()
        self._engine.native.broadcast_weights()
        self._engine.publish_weights()

    def broadcast_buffers(self) -> None:
        """Collective. Gives every rank the buffers that rank 0 has in `buffers_of`."""
        if self._buffers_of is None:
            raise UsageError("make the optimizer with buffers_of=model")
        _buffers.broadcast(self._buffers_of, self.world)

    def save(self, path: _Path, extra: object = None) -> None:
        """Collective. Writes a checkpoint that any number of ranks can load, as a new folder.

        It holds the parameters, the state, the groups' settings, the loss scale, the buffers of
        `buffers_of`, and rank 0's `extra`, which may be anything that torch.save() takes.
        """
        self._engine.native.save(path, self._pack(extra))

    def load(self, path: _Path, *, weights_only: bool = True) -> Loaded:
        """Collective. `weights_only` is that of torch.load(), for the extra."""
        self._prepare_for_checkpoint()
        return self._unpack(self._engine.native.load(path), weights_only)

    def consolidate_state_dict(self) -> None:
        """Collective. Gathers the state in rank 0's host memory, until the next step."""
        self._engine.settle()
        states, masters = _state_dict.gather(self._engine, self.param_groups)
        if self.world.rank == 0:
            self._consolidated = {"state": states, "masters": masters}

    def state_dict(self) -> dict[str, Any]:
        """That of torch.optim.AdamW: on rank 0 of several, after consolidate_state_dict()."""
        if self.world.size == 1:
            self.consolidate_state_dict()
        if self._consolidated is None:
            raise UsageError(
                "the state is sharded; call consolidate_state_dict() on all ranks, and then "
                "state_dict() on rank 0. Or call save() on all, which is faster"
            )
        self.state.update(self._consolidated["state"])
        try:
            packed = super().state_dict()
        finally:
            self.state.clear()
        masters = self._consolidated["masters"]
        return packed | {_state_dict.MASTERS: masters} if masters else packed

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Collective, with the same dict on all ranks. The loss scale starts again."""
        self._engine.settle()
        for before in self._optimizer_load_state_dict_pre_hooks.values():
            state_dict = before(self, state_dict.copy()) or state_dict
        _state_dict.scatter(self._engine, self.param_groups, state_dict)
        self._consolidated = None
        for after in self._optimizer_load_state_dict_post_hooks.values():
            after(self)

    def close(self) -> None:
        """Collective. Frees the state now.

        On several GPUs, an optimizer that is only dropped keeps it until the next one is made.
        """
        if self._engine.is_closed:
            return
        self._engine.drop_gradients()
        self._loss_scale = None
        self._engine.close()

    def __getstate__(self) -> NoReturn:
        raise UsageError("a sharded optimizer cannot be pickled or copied; use save()")

    def _note_scaled(self, _gradient: torch.Tensor) -> None:
        self._was_scaled = True

    def _gradient_versions(self) -> list[tuple[int, int]]:
        gradients = (slot.parameter.grad for slot in self._engine.slots)
        return [(id(each), each._version) for each in gradients if each is not None]

    def _prepare_for_checkpoint(self) -> None:
        if "param_names" not in self.param_groups[0]:
            raise UsageError(
                "a checkpoint matches tensors by name; make the optimizer from "
                "model.named_parameters() in place of model.parameters()"
            )
        self._engine.settle()
        self._engine.take_settings(self.param_groups)

    def _pack(self, extra: object) -> bytes:
        self._prepare_for_checkpoint()
        is_root = self.world.rank == 0
        return _checkpoint.pack(self.param_groups, self._buffers_of, extra) if is_root else b""

    def _unpack(self, loaded: tuple[bytes, list[str]], weights_only: bool) -> Loaded:
        self._consolidated = None
        self._engine.publish_weights()
        try:
            return _checkpoint.unpack(self.param_groups, self._buffers_of, loaded, weights_only)
        except InputError as error:
            raise type(error)(f"{error}. The parameters and state have been loaded") from error


class Checkpoints:
    """A folder of one run's checkpoints, locked against other jobs. All calls are collective.

    The newest `keep` stay, or with 0 all; and so does each at a multiple of `keep_every`. With
    `background`, save() returns once it has copied the state, if the host has the memory for that.
    """

    def __init__(
        self,
        optimizer: ShardedAdamW,
        folder: _Path,
        keep: int = 2,
        *,
        keep_every: int = 0,
        background: bool = False,
    ) -> None:
        optimizer._prepare_for_checkpoint()
        self._optimizer = optimizer
        self._native = _core.Checkpoints(optimizer.world._native, folder, keep)
        self._native.set_keep_every(keep_every)
        self._background = background
        if background:
            weakref.finalize(self, _finish_writing, self._native, os.getpid())

    def resume(self, *, weights_only: bool = True) -> Resumed | None:
        """Loads the newest that is whole. Returns None only if there are none at all."""
        self._optimizer._prepare_for_checkpoint()
        found = self._native.resume(self._optimizer._engine.native)
        if found is None:
            return None
        loaded = self._optimizer._unpack(found[1], weights_only)
        return Resumed(loaded.extra, loaded.changes, step=found[0])

    def save(self, step: int, extra: object = None) -> None:
        """As ShardedAdamW.save(). Old ones are removed only once this one is whole."""
        self._native.save(
            self._optimizer._engine.native, step, self._optimizer._pack(extra), self._background
        )

    def wait(self) -> None:
        """Returns once the last checkpoint is whole, or raises why it is not.

        Each save() and resume() starts with this, and so does the end of the program.
        """
        self._native.wait()


def _finish_writing(checkpoints: _core.Checkpoints, process: int) -> None:
    if process == os.getpid():  # A forked worker has no such thread.
        checkpoints.wait()
