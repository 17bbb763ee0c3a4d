import array
import json
import numbers
import os
import pickle
import re
import sys
from datetime import timedelta
from typing import Any, Literal, NamedTuple, Protocol, TypeVar

from . import _core, _launch

_Value = TypeVar("_Value")
# Tells a rank's worker processes whose they are.
_PLACE_VARIABLE = "LOCKSTEP_PARENT_RANK"


class _Place(NamedTuple):
    rank: int
    size: int
    device: str
    threads: int


class Communicator(Protocol):
    """Such as mpi4py's."""

    def py2f(self) -> int: ...


class World:
    """The ranks that train together, and the device of this one. Making one is collective.

    It finds the ranks of mpirun, srun or torchrun, or those of torch.distributed's group. Without
    the last two, it starts MPI unless the program has. From then on, an uncaught exception ends
    the whole job. In a DataLoader's worker it only tells the rank and size of the worker's parent.

    Args:
        comm: An mpi4py communicator. By default, all ranks of the job, or this process alone.
        device: "cpu"; "cuda" for a GPU of each rank's own; "cuda:N"; or "auto", which is "cuda"
            unless no rank has a GPU.
        threads: For each CPU rank. With 0, its share of the cores that it is bound to.
        transport: "messages" keeps CPU ranks from using shared memory.
        timeout: Seconds that a rank may wait for the others.
        share_gpu: Lets ranks share a GPU, which is slow and is for tests.
    """

    def __init__(
        self,
        comm: Communicator | None = None,
        *,
        device: str = "auto",
        threads: int = 0,
        transport: Literal["auto", "messages"] = "auto",
        timeout: float = 600,
        share_gpu: bool = False,
    ) -> None:
        choice = re.fullmatch(r"cpu|auto|(cuda)(?::(\d{1,9}))?", str(device))
        if not choice:
            raise _core.OptionError(f"`device` must be cpu, cuda, cuda:N or auto, not {device}")
        if transport not in _core.TransportChoice.__members__:
            raise _core.OptionError(f"`transport` must be auto or messages, not {transport}")
        self._timeout = timeout
        self._joined: _core.World | None = None
        if _launch.is_worker() and _PLACE_VARIABLE in os.environ:
            self._place = _Place(*json.loads(os.environ[_PLACE_VARIABLE]))
            return

        rendezvous = None
        if comm is None and _launch.is_under_torch_launcher():
            from ._rendezvous import find_ranks

            rendezvous = find_ranks(timeout)
        else:
            _launch.refuse_foreign_mpi()
        self._joined = native = _core.World(
            comm=None if comm is None else comm.py2f(),
            rendezvous=rendezvous,
            device=_core.DeviceChoice[choice[1] or choice[0]],
            gpu=int(choice[2]) if choice[2] else None,
            threads=threads,
            transport=_core.TransportChoice[transport],
            timeout=timeout,
            share_gpu=share_gpu,
        )
        device = "cpu" if native.gpu is None else f"cuda:{native.gpu}"
        self._place = _Place(native.rank, native.size, device, native.threads)
        os.environ[_PLACE_VARIABLE] = json.dumps(self._place)
        _launch.end_job_on_uncaught_exception(rendezvous is not None and self.size > 1)
        if comm is None and rendezvous is None and self.size == 1:
            _launch.refuse_unjoined_peers()

    @property
    def rank(self) -> int:
        return self._place.rank

    @property
    def size(self) -> int:
        return self._place.size

    @property
    def device(self) -> str:
        """Where this rank's model belongs: "cpu", or such as "cuda:1"."""
        return self._place.device

    @property
    def threads(self) -> int:
        """This rank's share of the host's cores; 1 on a GPU."""
        return self._place.threads

    def barrier(self) -> None:
        """Collective. Returns once all ranks have called it."""
        self._native.barrier()

    def broadcast(self, data: bytes) -> bytes:
        """Collective. Returns rank 0's."""
        return self._native.broadcast(data)

    def all_gather(self, obj: _Value) -> list[_Value]:
        """Collective. Each rank's object, by rank. They travel as pickles."""
        return [pickle.loads(data) for data in self._native.all_gather(pickle.dumps(obj))]

    def sum(self, x: _Value) -> _Value:
        """Collective. Of a number, a tensor or a NumPy array, added in fp64 on the host."""
        total: _Value = self._reduce(x, divisor=None)
        return total

    def mean(self, x: _Value) -> _Value:
        """Collective. As sum(), over the number of ranks."""
        mean: _Value = self._reduce(x, divisor=self.size)
        return mean

    def init_torch_distributed(self, backend: str | None = None) -> None:
        """Collective. Makes these ranks torch.distributed's default group, unless it has one.

        The backend is by default Gloo, and on GPUs NCCL.
        """
        import torch

        from ._rendezvous import export_variables

        if size := _launch.process_group_size():
            if (size, torch.distributed.get_rank()) != (self.size, self.rank):
                raise _core.UsageError(f"torch.distributed already has other ranks than {self}")
            return
        if not _launch.is_under_torch_launcher():
            export_variables(self._native)
        if self.device != "cpu":
            torch.cuda.set_device(self.device)
        torch.distributed.init_process_group(
            backend or ("gloo" if self.device == "cpu" else "nccl"),
            timeout=timedelta(seconds=self._timeout),
        )

    def __repr__(self) -> str:
        return f"<lockstep.World: rank {self.rank} of {self.size}, on {self.device}>"

    def __getstate__(self) -> dict[str, Any]:
        """For a data set that keeps its world, and goes to a worker."""
        return self.__dict__ | {"_joined": None}

    def __deepcopy__(self, _memo: object) -> "World":
        return self

    @property
    def _native(self) -> _core.World:
        if self._joined is None:
            raise _core.UsageError(
                f"this is a worker's copy of the World of rank {self.rank}, and cannot reach the "
                'other ranks; make optimizers and collective calls under if __name__ == "__main__"'
            )
        return self._joined

    def _reduce(self, x: Any, divisor: int | None) -> Any:
        torch, numpy = sys.modules.get("torch"), sys.modules.get("numpy")
        if isinstance(x, numbers.Real):
            values: Any = array.array("d", [float(x)])
            self._native.sum(values)
            # One rank's 0 may stand beside another's 0.5.
            is_whole = isinstance(x, numbers.Integral) and not divisor and values[0].is_integer()
            return int(values[0]) if is_whole else values[0] / (divisor or 1)
        if torch and isinstance(x, torch.Tensor) and not x.is_complex():
            values = x.detach().to("cpu", torch.float64, copy=True).contiguous()
            self._native.sum(values)
            dtype = x.dtype if x.is_floating_point() else torch.float32 if divisor else torch.int64
            return values.div_(divisor or 1).to(x.device, dtype)
        if numpy and isinstance(x, numpy.ndarray) and x.dtype.kind in "biuf":
            values = x.astype("float64", order="C")
            self._native.sum(values)
            dtype = x.dtype if x.dtype.kind == "f" else "float64" if divisor else "int64"
            return (values / (divisor or 1)).astype(dtype)
        raise _core.TensorError(
            f"sum() and mean() take real numbers, tensors and arrays, not this {type(x).__name__}; "
            "all_gather() takes any object"
        )
