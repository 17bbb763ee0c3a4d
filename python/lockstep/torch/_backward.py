"""Tells of each finished gradient, and of the end of the backward pass that made it."""

import weakref
from collections.abc import Callable, Iterable

import torch
from torch.utils.hooks import RemovableHandle
from torch.utils.weak import WeakIdKeyDictionary

# By parameter. Only its newest optimizer hears of its gradient.
_hooks = WeakIdKeyDictionary()


class BackwardHooks:
    """It holds the two methods weakly, so that the parameters do not keep their optimizer alive."""

    def __init__(self, on_gradient: Callable[[torch.Tensor], None], on_end: Callable[[], None]):
        self._on_gradient = weakref.WeakMethod(on_gradient)
        self._on_end = weakref.WeakMethod(on_end)
        self._handles: dict[int, RemovableHandle] = {}
        self._awaited: set[int] = set()

    def add(self, parameters: Iterable[torch.Tensor]) -> None:
        for parameter in parameters:
            if id(parameter) in self._handles:
                continue
            if earlier := _hooks.pop(parameter, None):
                earlier.remove()
            if parameter.is_floating_point():
                # A frozen one may be the only one that a later backward pass reaches.
                was_required = parameter.requires_grad
                hook = parameter.requires_grad_().register_post_accumulate_grad_hook(self._hear)
                parameter.requires_grad_(was_required)
                self._handles[id(parameter)] = _hooks[parameter] = hook

    def remove(self) -> None:
        for handle in self._handles.values():
            handle.remove()

    def _hear(self, parameter: torch.Tensor) -> None:
        self._await_end()
        if on_gradient := self._on_gradient():
            on_gradient(parameter)

    def _await_end(self, *_gradients: object) -> None:
        # The callback is the one by which DDP ends its own reduction.
        if (task := torch._C._current_graph_task_id()) not in self._awaited:
            self._awaited.add(task)
            torch.autograd.Variable._execution_engine.queue_callback(self._end_task)

    def _end_task(self) -> None:
        # Reentrant checkpointing runs a backward pass of its own within a node of the real one.
        if (outer := torch._C._current_autograd_node()) is not None:
            outer.register_hook(self._await_end)
            return
        self._awaited.clear()
        if on_end := self._on_end():
            on_end()


def has_optimizer(parameter: torch.Tensor) -> bool:
    """Whether it has been given to any of Lockstep's."""
    return parameter in _hooks
