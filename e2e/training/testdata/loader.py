"""A plain loop with two DataLoader workers. On SIGTERM it takes a few more batches, saves and exits."""
import os
import signal

import torch
import torch.distributed as dist
from common import finish_step, inputs, report, targets
from torch.utils.data import DataLoader, Subset, TensorDataset

ranked = "TORCHELASTIC_RUN_ID" in os.environ
if ranked:
    dist.init_process_group("gloo")
rank, ranks = (dist.get_rank(), dist.get_world_size()) if ranked else (0, 1)
model = torch.nn.Linear(8, 1)
step, stopping = 0, torch.zeros(1)
if os.path.exists("state.pt"):
    step, weights = torch.load("state.pt")
    model.load_state_dict(weights)
wrapped = torch.nn.parallel.DistributedDataParallel(model) if ranked else model
optimizer = torch.optim.SGD(model.parameters(), lr=0.001)
asked: list[int] = []
signal.signal(signal.SIGTERM, lambda number, _: asked.append(number))

rest = Subset(TensorDataset(inputs, targets), range(step * 4 + rank, len(inputs), ranks))
for x, y in DataLoader(rest, batch_size=4 // ranks, num_workers=2):
    optimizer.zero_grad()
    torch.nn.functional.mse_loss(wrapped(x), y).backward()
    optimizer.step()
    step += 1
    if rank == 0:
        finish_step(step)
    stopping[0] = len(asked)
    if ranked:
        dist.all_reduce(stopping)
    if step % 6 == 0:
        if rank == 0:
            torch.save((step, model.state_dict()), "state.pt")
        if ranked:
            dist.barrier()
        if stopping.item():
            raise SystemExit(143)
if rank == 0:
    report(model)
if ranked:
    dist.destroy_process_group()
