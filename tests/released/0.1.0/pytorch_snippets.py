import torch

import lockstep
from lockstep.torch import ShardedAdamW

world = lockstep.World()                      # The ranks of mpirun, each with its own GPU if any
torch.set_num_threads(world.threads)
model = torch.nn.Linear(8, 1).to(world.device)
optimizer = ShardedAdamW(model.named_parameters(), lr=0.03, max_norm=1.0, world=world)

torch.manual_seed(world.rank)                 # Each rank has its own data
for step in range(300):
    rows = torch.randn(32, 8, device=world.device)
    loss = (model(rows)[:, 0] - rows.sum(1)).square().mean()
    optimizer.zero_grad()
    loss.backward()                           # Gradients leave as they are finished
    optimizer.step()                          # Average, check, clip, update, gather
assert optimizer.report.grad_norm < 1
from lockstep.torch import Checkpoints

checkpoints = Checkpoints(optimizer, "checkpoints")
if resumed := checkpoints.resume():           # On any number of ranks
    print(resumed.step, resumed.extra)
checkpoints.save(resumed.step + 300 if resumed else 300, extra={"epoch": 1})
optimizer.consolidate_state_dict()            # On all ranks
if world.rank == 0:
    torch.optim.AdamW(model.parameters()).load_state_dict(optimizer.state_dict())

optimizer.load_state_dict(torch.optim.AdamW(model.parameters()).state_dict())   # On all ranks
