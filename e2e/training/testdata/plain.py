"""The loop of loader.py with no code for checkpoints or signals. It prints the files that its arguments name."""
import os
import sys
from pathlib import Path

import torch
import torch.distributed as dist
from common import finish_step, inputs, report, targets
from torch.utils.data import DataLoader, Subset, TensorDataset

ranked = "TORCHELASTIC_RUN_ID" in os.environ
if ranked:
    dist.init_process_group("gloo")
rank, ranks = (dist.get_rank(), dist.get_world_size()) if ranked else (0, 1)
if rank == 0:
    print("started with", torch.__file__, flush=True)
model = torch.nn.Linear(8, 1)
wrapped = torch.nn.parallel.DistributedDataParallel(model) if ranked else model
optimizer = torch.optim.SGD(model.parameters(), lr=0.001)

mine = Subset(TensorDataset(inputs, targets), range(rank, len(inputs), ranks))
for step, (x, y) in enumerate(DataLoader(mine, batch_size=4 // ranks, num_workers=2), 1):
    optimizer.zero_grad()
    torch.nn.functional.mse_loss(wrapped(x), y).backward()
    optimizer.step()
    if rank == 0:
        finish_step(step)
if rank == 0:
    report(model)
    print(*(Path(name).read_text() for name in sys.argv[1:]))
if ranked:
    dist.destroy_process_group()
