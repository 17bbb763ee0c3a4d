"""The installed package in whole jobs: how they start, and how they end."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
EXAMPLE = ROOT / "examples" / "pytorch" / "train.py"


def run(ranks, *arguments, **environment):
    launcher = ["mpirun", "--oversubscribe", "--bind-to", "none", "-np", ranks] if ranks else []
    return subprocess.run(
        [str(word) for word in (*launcher, sys.executable, *arguments)],
        env=os.environ | {"CUDA_VISIBLE_DEVICES": ""} | environment,
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
        timeout=120,
    )


def succeed(ranks, *arguments):
    done = run(ranks, *arguments)
    assert done.returncode == 0, done.stderr
    return done.stdout


def test_the_example_learns_and_resumes_without_mpirun(tmp_path):
    first = succeed(2, EXAMPLE, "--steps", 50, "--checkpoints", tmp_path)
    assert float(re.fullmatch(r"step 50: loss (\S+), .*\n", first)[1]) < 3.5
    assert re.fullmatch(
        r"step 52: .*\n", succeed(0, EXAMPLE, "--steps", 52, "--checkpoints", tmp_path)
    )


def test_the_code_in_the_manual(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    page = (ROOT / "docs" / "pytorch.md").read_text()
    succeed(2, "-c", "".join(re.findall(r"```python\n(.*?)```", page, re.DOTALL)))
    assert (tmp_path / "checkpoints" / "step-00000300").is_dir()


@pytest.mark.parametrize("first", ["pass", "from mpi4py import MPI"])
def test_an_uncaught_exception_on_one_rank_ends_the_job(first):
    script = f"""
{first}
import lockstep
world = lockstep.World()
if world.rank == 0:
    raise KeyError("only here")
world.broadcast(b"")
"""
    done = run(2, "-c", script)
    assert done.returncode != 0
    assert "KeyError: 'only here'" in done.stderr


@pytest.mark.parametrize("variable", ["WORLD_SIZE", "PMI_SIZE"])
def test_a_launcher_whose_processes_would_be_alone_is_refused(variable):
    done = run(0, "-c", "import lockstep; lockstep.World()", **{variable: "2"})
    assert done.returncode != 0
    assert "mpirun -np RANKS python" in done.stderr


@pytest.mark.parametrize("first", ["from mpi4py import MPI", "lockstep.World()"])
def test_beside_mpi4py_whichever_starts_mpi(first):
    script = f"""
import lockstep
{first}
from mpi4py import MPI
rank = MPI.COMM_WORLD.rank
world = lockstep.World(MPI.COMM_WORLD.Split(rank // 2))
seen = MPI.COMM_WORLD.gather((world.rank, world.size, world.broadcast(bytes([65 + rank]))))
assert rank > 0 or seen == [(0, 2, b"A"), (1, 2, b"A"), (0, 1, b"C")], seen
"""
    succeed(3, "-c", script)


def test_a_wait_releases_the_gil_and_forked_workers_do_no_harm(tmp_path):
    """Rank 1 steps only once another thread of rank 0 has run, while rank 0 is in its step."""
    script = f"""
import pathlib, sys, threading, time, torch, lockstep.torch
weight = torch.nn.Parameter(torch.ones(3))
optimizer = lockstep.torch.ShardedAdamW([weight], world=lockstep.World(timeout=30))
signal = pathlib.Path({str(tmp_path / "signal")!r})
for batch in torch.utils.data.DataLoader(torch.ones(1, 3), num_workers=1):
    (weight * batch).sum().backward()
if optimizer.world.rank == 0:
    threading.Timer(0.5, signal.touch).start()
while optimizer.world.rank == 1 and not signal.exists():
    time.sleep(0.01)
optimizer.step()
assert weight[0] < 1
"""
    succeed(2, "-c", script)
