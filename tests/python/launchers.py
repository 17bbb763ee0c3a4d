"""Starts a Python program on this host: alone, under mpirun or under torchrun."""

import os
import subprocess
import sys
from pathlib import Path

TORCHRUN = [sys.executable, "-m", "torch.distributed.run", "--local-addr", "127.0.0.1"]
TORCHRUN += ["--rdzv-backend", "c10d", "--rdzv-endpoint", "127.0.0.1:0", "--no-python"]


def mpirun(ranks):
    return ["mpirun", "--oversubscribe", "--bind-to", "none", "-np", ranks]


def torchrun(ranks, *options):
    return [*TORCHRUN, *options, "--nproc-per-node", ranks]


ALONE = []


def run(launcher, *arguments, **environment):
    return subprocess.run(
        [str(word) for word in (*launcher, sys.executable, *arguments)],
        env=os.environ | {"CUDA_VISIBLE_DEVICES": "", "OMP_NUM_THREADS": "1"} | environment,
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
        timeout=300,
    )


def succeed(launcher, *arguments, **environment):
    done = run(launcher, *arguments, **environment)
    assert done.returncode == 0, done.stderr
    return done.stdout


def lockstep(ranks, *arguments, status=0):
    """The program. Returns what it printed: on stdout, or if it is to fail on stderr."""
    program = Path(sys.executable).with_name("lockstep")
    done = subprocess.run(
        [str(word) for word in (*(mpirun(ranks) if ranks > 1 else ALONE), program, *arguments)],
        env=os.environ | {"CUDA_VISIBLE_DEVICES": "", "OMP_NUM_THREADS": "1"},
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
        timeout=300,
    )
    assert done.returncode == status, done.stderr
    return done.stderr if status else done.stdout
