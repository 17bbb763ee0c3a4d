"""Closes the optimizers that all their ranks have dropped.

Closing one on several GPUs is collective, and Python's collector runs at different times on
different ranks. So it only lists the optimizer here, and the making of the next one closes it.
"""

import uuid
import weakref
from collections import Counter
from collections.abc import Callable

from .._world import World

# By a name that the optimizer has on all its ranks: their number, and what closes it.
_dropped: dict[str, tuple[int, Callable[[], None]]] = {}


def close_once_dropped(owner: object, world: World, close: Callable[[], None]) -> None:
    """Collective. `close` must not refer to `owner`."""
    name = world.broadcast(uuid.uuid4().hex.encode()).decode()
    weakref.finalize(owner, _dropped.__setitem__, name, (world.size, close))


def close_dropped(world: World) -> None:
    """Collective."""
    reports = world.all_gather(" ".join(_dropped.copy()))
    for name, ranks in sorted(Counter(" ".join(reports).split()).items()):
        if name in _dropped and ranks == _dropped[name][0]:
            _dropped.pop(name)[1]()
