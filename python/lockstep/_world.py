import re
from typing import Literal, Protocol

from . import _core, _launch


class Communicator(Protocol):
    """Such as mpi4py's."""

    def py2f(self) -> int: ...


class World:
    """The ranks that train together, and the device of this one. Making one is collective.

    It starts MPI unless the program has. From then on, an uncaught exception ends the whole job.

    Args:
        comm: An mpi4py communicator. By default, all ranks of mpirun, or this process alone.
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
        _launch.refuse_foreign_mpi()
        self._native = _core.World(
            comm=None if comm is None else comm.py2f(),
            device=_core.DeviceChoice[choice[1] or choice[0]],
            gpu=int(choice[2]) if choice[2] else None,
            threads=threads,
            transport=_core.TransportChoice[transport],
            timeout=timeout,
            share_gpu=share_gpu,
        )
        _launch.end_job_on_uncaught_exception()
        if comm is None and self.size == 1:
            _launch.refuse_unjoined_peers()

    @property
    def rank(self) -> int:
        return self._native.rank

    @property
    def size(self) -> int:
        return self._native.size

    @property
    def device(self) -> str:
        """Where this rank's model belongs: "cpu", or such as "cuda:1"."""
        return "cpu" if self._native.gpu is None else f"cuda:{self._native.gpu}"

    @property
    def threads(self) -> int:
        """This rank's share of the host's cores; 1 on a GPU."""
        return self._native.threads

    def broadcast(self, data: bytes) -> bytes:
        """Collective. Returns rank 0's."""
        return self._native.broadcast(data)

    def __repr__(self) -> str:
        return f"<lockstep.World: rank {self.rank} of {self.size}, on {self.device}>"
