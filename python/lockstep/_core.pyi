import enum
import os
from collections.abc import Callable, Sequence
from typing import TypeAlias

# A DLPack capsule, or an object with __dlpack__.
_Array: TypeAlias = object
_Path: TypeAlias = str | os.PathLike[str]
_Loaded: TypeAlias = tuple[bytes, list[str]]

version: str

class Error(RuntimeError): ...
class InputError(Error, ValueError): ...
class OptionError(InputError): ...
class TensorError(InputError): ...
class MismatchError(InputError): ...
class DeviceError(InputError): ...
class StateError(InputError): ...
class CheckpointError(InputError): ...
class OutOfMemoryError(InputError): ...
class UsageError(InputError): ...
class StepOverflowError(InputError): ...

class DeviceChoice(enum.Enum):
    cpu = 0
    cuda = 1
    auto = 2

class TransportChoice(enum.Enum):
    auto = 0
    messages = 1

class Rendezvous:
    def __init__(
        self,
        rank: int,
        size: int,
        address: str,
        listen_address: str,
        all_gather: Callable[[str], list[str]],
    ) -> None: ...

class World:
    def __init__(
        self,
        comm: int | None,
        rendezvous: Rendezvous | None,
        device: DeviceChoice,
        gpu: int | None,
        threads: int,
        transport: TransportChoice,
        timeout: float,
        share_gpu: bool,
    ) -> None: ...
    @property
    def rank(self) -> int: ...
    @property
    def size(self) -> int: ...
    @property
    def host_ranks(self) -> list[int]: ...
    @property
    def gpu(self) -> int | None: ...
    @property
    def threads(self) -> int: ...
    def use_stream(self, stream: int, /) -> None: ...
    def broadcast(self, data: bytes, /) -> bytes: ...
    def all_gather(self, data: bytes, /) -> list[bytes]: ...
    def sum(self, values: _Array) -> None: ...
    def barrier(self) -> None: ...

def library_version() -> str: ...
def abort_job() -> None: ...

class SkipReason(enum.Enum):
    none = 0
    no_examples = 1
    not_finite = 2
    too_large = 3
    requested = 4
    ranks_disagree = 5
    spike = 6

class Spike:
    """A gradient norm far above the recent ones."""

    @property
    def deviations(self) -> float:
        """Standard deviations above their mean."""

    @property
    def rises(self) -> list[tuple[str, float]]:
        """Up to three parameters whose norms rose most, each with the factor."""

class StepReport:
    """What a step found, which is the same on all ranks. On a GPU, the first read waits for it."""

    @property
    def grad_norm(self) -> float:
        """The global L2 norm of the averaged gradient: unscaled, and before clipping."""

    @property
    def clip_factor(self) -> float: ...
    @property
    def loss_scale(self) -> float:
        """What this step's gradients carried."""

    @property
    def count(self) -> float:
        """The sum of the counts that the ranks gave."""

    @property
    def skipped(self) -> bool: ...
    @property
    def skip_reason(self) -> SkipReason: ...
    @property
    def spike(self) -> Spike | None:
        """Beyond `skip_spikes`; or, if no spike is skipped, beyond six standard deviations."""

    @property
    def noise_scale(self) -> float | None:
        """With `noise_scale`: the batch size beyond which a larger batch stops paying.

        It is in the units of step()'s `count`, or without one in small batches. A small batch is a
        rank's gradient, or with zero=2 or the ordered reduction one backward pass.
        """

    @property
    def last_bad_tensor(self) -> str: ...
    @property
    def bad_tensor(self) -> str:
        """The name of a parameter whose gradient is to blame for a skip, or empty."""

    @property
    def stop_requested(self) -> bool: ...

class AdamW:
    def __init__(
        self,
        lr: float,
        beta1: float,
        beta2: float,
        eps: float,
        weight_decay: float,
        amsgrad: bool,
        maximize: bool,
        /,
    ) -> None: ...

class Group:
    def __init__(self, name: str, adamw: AdamW, /) -> None: ...
    def use_muon(self, momentum: float, nesterov: bool, matches_adamw: bool, /) -> None: ...

class Reduction(enum.Enum):
    scatter = 0
    ordered = 2

class MomentDType(enum.Enum):
    fp32 = 0
    bf16 = 1

class LossScaling:
    def __init__(
        self, initial: float, dynamic: bool, growth_interval: int, floor: float, ceiling: float
    ) -> None: ...

class Options:
    adamw: AdamW
    groups: Sequence[Group]
    max_norm: float
    skip_spikes: float
    noise_scale: bool
    loss_scaling: LossScaling
    sharded: bool
    zero: int
    reduction: Reduction
    micro_batches: int
    sum_micro_batches: bool
    moment_dtype: MomentDType
    bucket_size: int | None
    overlap: bool
    check_every: int | None
    compare_every: int

class Quantity(enum.Enum):
    master = 0
    m = 1
    v = 2
    v_max = 3
    momentum = 4

class Optimizer:
    def __init__(
        self,
        world: World,
        entries: Sequence[tuple[str, _Array, _Array, str, bool]],
        options: Options,
        master: bool,
        /,
    ) -> None: ...
    def close(self) -> None: ...
    def lend(self, id: int, gradient: _Array, /) -> None: ...
    def reclaim(self) -> list[int]: ...
    def no_gradient(self, id: int, /) -> None: ...
    def end_micro_batch(self) -> None: ...
    def step(
        self, count: int | None, skip: bool, stop: bool, max_norm: float | None
    ) -> StepReport: ...
    @property
    def micro_batches(self) -> int: ...
    @property
    def steps(self) -> int: ...
    def loss_scale(self) -> _Array: ...
    def set(self, group: Group, /) -> None: ...
    def adopt_weight(self, id: int, /) -> None: ...
    def broadcast_weights(self) -> None: ...
    def reset(self) -> None: ...
    def update_counts(self) -> list[int]: ...
    def set_counts(self, steps: int, updates: Sequence[int], /) -> None: ...
    def take_state(self, earlier: Optimizer, sources: Sequence[int], /) -> None: ...
    def read(self, quantity: Quantity, id: int, /) -> _Array: ...
    def read_replica(self, quantity: Quantity, id: int, /) -> _Array: ...
    def write(self, quantity: Quantity, id: int, values: _Array, /) -> None: ...
    def save(self, path: _Path, extra: bytes, /) -> None: ...
    def load(self, path: _Path, /) -> _Loaded: ...

class Checkpoints:
    def __init__(self, world: World, folder: _Path, keep: int, /) -> None: ...
    def resume(self, into: Optimizer, /) -> tuple[int, _Loaded] | None: ...
    def save(self, optimizer: Optimizer, step: int, extra: bytes, background: bool, /) -> None: ...
    def wait(self) -> None: ...
    def set_keep_every(self, period: int, /) -> None: ...
