"""Finds the launcher, and guards against training alone or waiting in vain."""

import functools
import multiprocessing
import os
import sys
from types import TracebackType

from . import _core

_CURE = "start it with `mpirun -np RANKS python SCRIPT`, or with torchrun"
# Where launchers say how many processes they have started.
_SIZES = {
    "WORLD_SIZE": "a launcher that does not also set RANK, MASTER_ADDR and MASTER_PORT",
    "PMI_SIZE": "the launcher of another MPI",
    "OMPI_COMM_WORLD_SIZE": "the launcher of another MPI",
    "SLURM_STEP_NUM_TASKS": "srun without --mpi=pmix",
}


def has_store_variables() -> bool:
    return {"RANK", "WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT"} <= os.environ.keys()


def process_group_size() -> int:
    """Of torch.distributed's default group; 0 without one."""
    dist = sys.modules.get("torch.distributed")
    return dist.get_world_size() if dist and dist.is_available() and dist.is_initialized() else 0


def is_under_mpi_launcher() -> bool:
    # An MPI launcher may have started torchrun, whose workers inherit its variables.
    return "TORCHELASTIC_RUN_ID" not in os.environ and any(
        name in os.environ for name in ("OMPI_COMM_WORLD_SIZE", "PMI_SIZE", "PMIX_RANK")
    )


def is_under_torch_launcher() -> bool:
    return not is_under_mpi_launcher() and (has_store_variables() or process_group_size() > 1)


def is_worker() -> bool:
    """Whether this is a DataLoader's worker, or a spawned process that is importing the script."""
    data = sys.modules.get("torch.utils.data")
    is_importing = getattr(multiprocessing.current_process(), "_inheriting", False)
    return bool(is_importing or (data and data.get_worker_info()))


def refuse_unjoined_peers() -> None:
    """For a process that MPI finds alone."""
    for variable, launcher in _SIZES.items():
        size = os.environ.get(variable, "")
        if size.isdecimal() and int(size) > 1:
            raise _core.UsageError(
                f"{variable} is {size}, but MPI sees this process alone, as under {launcher}. "
                f"Each would train by itself; {_CURE}, or unset {variable} if that is meant"
            )
    if process_group_size() > 1:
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
def end_job_on_uncaught_exception(has_peers_outside_mpi: bool) -> None:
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
                if has_peers_outside_mpi:
                    os._exit(1)

    sys.excepthook = report_and_abort
