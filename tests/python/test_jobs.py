"""The installed package in whole jobs: how they start, and how they end."""

import re
from pathlib import Path

import pytest
from launchers import ALONE, mpirun, run, succeed, torchrun

ROOT = Path(__file__).parents[2]
EXAMPLE = ROOT / "examples" / "pytorch" / "train.py"
LAUNCHERS = pytest.mark.parametrize("launcher", [mpirun, torchrun])


def test_the_example_learns_and_resumes_without_mpirun(tmp_path):
    first = succeed(mpirun(2), EXAMPLE, "--steps", 50, "--checkpoints", tmp_path)
    assert float(re.fullmatch(r"step 50: loss (\S+), .*\n", first)[1]) < 3.5
    assert re.fullmatch(
        r"step 52: .*\n", succeed(ALONE, EXAMPLE, "--steps", 52, "--checkpoints", tmp_path)
    )


def test_the_programs_of_the_first_release(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    release = ROOT / "tests" / "released" / "0.1.0"
    printed = succeed(mpirun(2), release / "pytorch_example.py", "--steps", 50)
    assert float(re.fullmatch(r"step 50: loss (\S+), .*\n", printed)[1]) < 3.5
    succeed(mpirun(2), release / "pytorch_snippets.py")
    assert (tmp_path / "checkpoints" / "step-00000300").is_dir()


def test_the_code_in_the_manual(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    page = (ROOT / "docs" / "pytorch.md").read_text()
    succeed(mpirun(2), "-c", "".join(re.findall(r"```python\n(.*?)```", page, re.DOTALL)))
    assert (tmp_path / "checkpoints" / "step-00000300").is_dir()


@pytest.mark.parametrize(
    ("launcher", "first"),
    [(mpirun, "pass"), (mpirun, "from mpi4py import MPI"), (torchrun, "pass")],
)
def test_an_uncaught_exception_on_one_rank_ends_the_job(launcher, first):
    script = f"""
{first}
import lockstep
world = lockstep.World()
if world.rank == 0:
    raise KeyError("only here")
world.broadcast(b"")
"""
    done = run(launcher(2), "-c", script)
    assert done.returncode != 0
    assert "KeyError: 'only here'" in done.stderr


@pytest.mark.parametrize("variable", ["WORLD_SIZE", "PMI_SIZE"])
def test_a_launcher_whose_processes_would_be_alone_is_refused(variable):
    done = run(ALONE, "-c", "import lockstep; lockstep.World()", **{variable: "2"})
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
    succeed(mpirun(3), "-c", script)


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
    succeed(mpirun(2), "-c", script)


@LAUNCHERS
def test_a_rank_that_stalls_is_named_after_the_time_out(launcher):
    script = """
import time, lockstep
world = lockstep.World(timeout=5)
if world.rank == 1:
    time.sleep(200)
world.barrier()
"""
    done = run(launcher(2), "-c", script)
    assert done.returncode != 0
    assert "of waiting for rank 1 in a barrier" in done.stderr


def test_workers_that_import_the_script_again(tmp_path):
    script = tmp_path / "train.py"
    script.write_text("""
import lockstep
from torch.utils.data import DataLoader, Dataset
world = lockstep.World()

class Ranks(Dataset):
    def __len__(self):
        return 1
    def __getitem__(self, _):
        return world.rank, world.size

if __name__ == "__main__":
    for context in ("spawn", "forkserver"):
        loader = DataLoader(Ranks(), num_workers=1, multiprocessing_context=context)
        assert [list(map(int, batch)) for batch in loader] == [[world.rank, 2]]
    assert world.sum(1) == 2
""")
    succeed(mpirun(2), script)


@LAUNCHERS
def test_beside_torch_distributed_and_with_ddp_left_on(launcher):
    script = """
import pytest, torch, lockstep.torch
world = lockstep.World()
world.init_torch_distributed()
world.init_torch_distributed()
torch.distributed.all_reduce(total := torch.tensor(world.rank + 1))
assert total == 3 and torch.distributed.get_rank() == world.rank

model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(2, 1))
optimizer = lockstep.torch.ShardedAdamW(model.parameters())
model(torch.ones(2) * world.rank).backward()
with pytest.raises(lockstep.UsageError, match="DistributedDataParallel"):
    optimizer.step()
optimizer.close()
"""
    succeed(launcher(2), "-c", script)


ORDERED = """
import hashlib, os, signal, sys, torch, lockstep.torch
world = lockstep.World(timeout=60)
torch.manual_seed(0)
model = torch.nn.Sequential(torch.nn.Linear(8, 99), torch.nn.Dropout(), torch.nn.Linear(99, 1))
optimizer = lockstep.torch.ShardedAdamW(
    model.named_parameters(), max_norm=0.1, world=world, reduction="ordered", micro_batches=5,
    zero=world.size - 1, moment_dtype=torch.bfloat16,
)
checkpoints = lockstep.torch.Checkpoints(optimizer, sys.argv[1])
resumed = checkpoints.resume()
for step in range(resumed.step if resumed else 0, 6):
    for number in range(world.rank, 5, world.size):
        torch.manual_seed(5 * step + number)
        model(torch.randn(4, 8)).square().mean().backward()
    if "KILL" in os.environ and not resumed and (step, world.rank) == (3, 1):
        os.kill(os.getpid(), signal.SIGKILL)
    optimizer.step()
    checkpoints.save(step + 1)
if world.rank == 0:
    weights = b"".join(parameter.detach().numpy().tobytes() for parameter in model.parameters())
    print(resumed and resumed.step, hashlib.sha256(weights).hexdigest())
"""


def test_the_same_bits_on_any_ranks_and_past_a_killed_worker(tmp_path):
    alone = succeed(ALONE, "-c", ORDERED, tmp_path / "1")
    assert succeed(mpirun(3), "-c", ORDERED, tmp_path / "3") == alone
    restarted = succeed(torchrun(2, "--max-restarts", 1), "-c", ORDERED, tmp_path / "2", KILL="1")
    assert restarted == alone.replace("None", "3")


@pytest.mark.parametrize("modules", ["lockstep, torch", "torch, lockstep"])
def test_either_order_of_import(modules):
    assert succeed(ALONE, "-c", f"import {modules}; print(lockstep.World().sum(torch.ones(())))")
