"""Makes a framework and the library agree on who the ranks are."""

import functools
import os

import torch

from .. import _launch, _rendezvous
from .._core import UsageError
from .._world import World


@functools.cache
def show_mpi_ranks() -> None:
    """Collective. The frameworks look for torchrun's variables, so under mpirun it sets them."""
    is_known = _launch.has_store_variables() or _launch.process_group_size()
    if _launch.is_under_mpi_launcher() and not (is_known or _launch.is_worker()):
        _rendezvous.export_variables(World(device="cpu", threads=1)._native)


def show_ranks_to_accelerate() -> None:
    """Collective. With no GPU, accelerate would take each process for the only one."""
    show_mpi_ranks()
    if int(os.environ.get("WORLD_SIZE", 1)) > 1 and torch.cuda.device_count() == 0:
        # Its own choice is "cpu:0", to which every tensor on the CPU would be copied.
        os.environ.update(ACCELERATE_USE_CPU="true", ACCELERATE_TORCH_DEVICE="cpu")


def world_on(device: torch.device, size: int) -> World:
    """Collective. `size` is the number of processes that the framework knows of."""
    if device.type == "cuda":
        index = torch.cuda.current_device() if device.index is None else device.index
        world = _shared_world(f"cuda:{index}")
    else:
        world = _shared_world(device.type)
    require_size(world, size)
    return world


def require_size(world: World, size: int) -> None:
    if world.size != size:
        raise UsageError(
            f"the framework splits its data among {size} process(es), and Lockstep trains on "
            f"{world.size}; import Lockstep's class before making TrainingArguments or any "
            "Accelerator, and on a host whose GPUs are to stay idle, tell the framework to use CPUs"
        )


@functools.cache
def _shared_world(device: str) -> World:
    return World(device=device)
