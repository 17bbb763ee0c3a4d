"""Guards around the launcher: against ranks that would each train alone, or wait for a dead one."""

import functools
import os
import sys
from types import TracebackType

from . import _core

_CURE = "start it with `mpirun -np RANKS python SCRIPT`"
# Where launchers say how many processes they have started.
_SIZES = {
    "WORLD_SIZE": "torchrun or its like",
    "PMI_SIZE": "the launcher of another MPI",
    "OMPI_COMM_WORLD_SIZE": "the launcher of another MPI",
    "SLURM_STEP_NUM_TASKS": "srun without --mpi=pmix",
}


def refuse_unjoined_peers() -> None:
    """For a process that MPI finds alone."""
    for variable, launcher in _SIZES.items():
        size = os.environ.get(variable, "")
        if size.isdecimal() and int(size) > 1:
            raise _core.UsageError(
                f"{variable} is {size}, but MPI sees this process alone, as under {launcher}. "
                f"Each would train by itself; {_CURE}, or unset {variable} if that is meant"
            )
    distributed = sys.modules.get("torch.distributed")
    if (
        distributed
        and distributed.is_available()
        and distributed.is_initialized()
        and distributed.get_world_size() > 1
    ):
        raise _core.UsageError(
            "torch.distributed has several processes, but MPI sees this one alone. "
            f"Each would train by itself; {_CURE}"
        )


def refuse_foreign_mpi() -> None:
    """A communicator of one MPI library means nothing to another."""
    mpi4py = sys.modules.get("mpi4py.MPI")
    theirs = mpi4py.Get_library_version().split("\0")[0] if mpi4py else None
    if theirs not in (None, ours := _core.library_version()):
        raise _core.UsageError(
            f"mpi4py uses {theirs!r}, and Lockstep {ours!r}; build both with the same MPI"
        )


@functools.cache
def end_job_on_uncaught_exception() -> None:
    """Otherwise the interpreter's exit could wait for the ranks that are waiting for this one."""
    report, process = sys.excepthook, os.getpid()

    def report_and_abort(
        kind: type[BaseException], error: BaseException, trace: TracebackType | None
    ) -> None:
        try:
            report(kind, error, trace)
            sys.stdout.flush()
            sys.stderr.flush()
        finally:
            if os.getpid() == process:
                _core.abort_job()

    sys.excepthook = report_and_abort
