"""Data-parallel training on MPI and NCCL. The optimizer for PyTorch is in lockstep.torch."""

from . import _libstdcxx  # noqa: F401  # isort: skip
from . import _core
from ._core import (
    CheckpointError,
    DeviceError,
    Error,
    InputError,
    MismatchError,
    OptionError,
    OutOfMemoryError,
    SkipReason,
    Spike,
    StateError,
    StepOverflowError,
    StepReport,
    TensorError,
    UsageError,
)
from ._world import World

__version__ = _core.version
__all__ = [
    "CheckpointError",
    "DeviceError",
    "Error",
    "InputError",
    "MismatchError",
    "OptionError",
    "OutOfMemoryError",
    "SkipReason",
    "Spike",
    "StateError",
    "StepOverflowError",
    "StepReport",
    "TensorError",
    "UsageError",
    "World",
]
