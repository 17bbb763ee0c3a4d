import os
import weakref
from pathlib import Path

from .. import _core
from ._checkpoint import Resumed
from ._optimizer import PathLike, ShardedAdamW


class Checkpoints:
    """A folder of one run's checkpoints, locked against other jobs. All calls are collective.

    The newest `keep` stay, or with 0 all; and so does each at a multiple of `keep_every`. With
    `background`, save() returns once it has copied the state, if the host has the memory for that.
    """

    def __init__(
        self,
        optimizer: ShardedAdamW,
        folder: PathLike,
        keep: int = 2,
        *,
        keep_every: int = 0,
        background: bool = False,
    ) -> None:
        optimizer._prepare_for_checkpoint()
        self._optimizer, self._folder = optimizer, Path(folder).absolute()
        self._native = _core.Checkpoints(optimizer.world._native, folder, keep)
        self._native.set_keep_every(keep_every)
        self._background = background
        if background:
            weakref.finalize(self, _finish_writing, self._native, os.getpid())

    def resume(self, *, weights_only: bool = True) -> Resumed | None:
        """Loads the newest that is whole. Returns None only if there are none at all."""
        found = self._optimizer._load_by(self._native.resume, self._newest)
        if found is None:
            return None
        loaded = self._optimizer._unpack(found[1], weights_only)
        return Resumed(loaded.extra, loaded.changes, step=found[0])

    def save(self, step: int, extra: object = None) -> None:
        """As ShardedAdamW.save(). Old ones are removed only once this one is whole."""
        packed = self._optimizer._pack(extra)
        self._native.save(self._optimizer._shards.native, step, packed, self._background)

    def wait(self) -> None:
        """Returns once the last checkpoint is whole, or raises why it is not.

        Each save() and resume() starts with this, and so does the end of the program.
        """
        self._native.wait()

    def _newest(self) -> Path:
        return max(self._folder.glob("step-*[0-9]"))


def _finish_writing(checkpoints: _core.Checkpoints, process: int) -> None:
    if process == os.getpid():  # A forked worker has no such thread.
        checkpoints.wait()
