"""Each framework on two ranks with Lockstep, against the stock framework in one process."""

from pathlib import Path

import pytest
import torch
from launchers import ALONE, mpirun, run, succeed, torchrun

JOBS = Path(__file__).parent / "frameworks"


@pytest.fixture(scope="module", params=["accelerate", "lightning", "transformers"])
def stock(request, tmp_path_factory):
    job, folder = JOBS / f"{request.param}_job.py", tmp_path_factory.mktemp(request.param)
    succeed(ALONE, job, "stock", folder)
    return job, folder


@pytest.mark.parametrize("launcher", [mpirun, torchrun])
def test_it_ends_as_the_stock_framework_does(stock, launcher):
    job, folder = stock
    succeed(launcher(2), job, launcher.__name__, folder)
    ours, theirs = (
        torch.load(folder / name / "results.pt") for name in (launcher.__name__, "stock")
    )
    torch.testing.assert_close(ours, theirs, rtol=0, atol=1e-5)


def test_a_stock_framework_that_takes_itself_for_the_only_process():
    script = """
import accelerate, torch, lockstep.torch
model = torch.nn.Linear(2, 1)
optimizer = lockstep.torch.ShardedAdamW(model.parameters(), sharded=False)
model, optimizer = accelerate.Accelerator().prepare(model, optimizer)
model(torch.ones(2)).backward()
optimizer.step()
"""
    done = run(mpirun(2), "-c", script)
    assert done.returncode != 0
    assert "every rank has trained on the same data" in done.stderr
    assert "lockstep.accelerate.Accelerator" in done.stderr


def test_a_folder_that_the_accelerator_has_stored_loads():
    script = """
import sys, torch, lockstep.accelerate
model, accelerator = torch.nn.Linear(2, 1), lockstep.accelerate.Accelerator()
model, optimizer = accelerator.prepare(model, torch.optim.AdamW(model.parameters()))
accelerator.load_state(sys.argv[1])
optimizer.optimizer.consolidate_state_dict()
state = optimizer.optimizer.state_dict()["state"]
torch.testing.assert_close(model.weight, torch.tensor([[0.75, 0.75]]))
torch.testing.assert_close(state[0]["exp_avg"], torch.tensor([[0.1, 0.2]]))
assert state[0]["step"] == 1 and optimizer.param_groups[0]["lr"] == 0.25
"""
    succeed(ALONE, "-c", script, Path(__file__).parents[1] / "fixtures" / "accelerate-v1")
