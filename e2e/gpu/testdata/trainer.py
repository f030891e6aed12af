"""Trains on a card with two DataLoader workers, and prints a digest of its weights. It has no code for checkpoints."""

from __future__ import annotations

import argparse
import hashlib
import os
from pathlib import Path

import torch
from torch.utils.data import DataLoader, TensorDataset

WIDTH = 4096
# With their gradients and PyTorch's own memory, these layers of 64 MiB make a dump of about 2.7 GB.
LAYERS = 12


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--epochs", type=int, default=1 << 30)
    parser.add_argument("--until", type=Path, help="end soon after this file appears")
    args = parser.parse_args()

    os.environ["CUBLAS_WORKSPACE_CONFIG"] = ":4096:8"
    torch.use_deterministic_algorithms(True)
    torch.manual_seed(1)
    loader = DataLoader(TensorDataset(torch.randn(256, WIDTH)), batch_size=16, num_workers=2, persistent_workers=True)
    # The workers are forked before CUDA is set up, so that they hold none of its devices.
    iter(loader)
    model = torch.nn.Sequential(*(torch.nn.Linear(WIDTH, WIDTH) for _ in range(LAYERS))).cuda()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)

    done = 0
    while done < args.epochs and not (args.until and args.until.exists()):
        for (batch,) in loader:
            x = batch.cuda()
            optimizer.zero_grad()
            torch.nn.functional.mse_loss(model(x), x).backward()
            optimizer.step()
        done += 1
        if done == 1:
            print("working", flush=True)

    digest = hashlib.sha256()
    for parameter in model.parameters():
        buffer = bytearray(4 * parameter.numel())
        torch.frombuffer(buffer, dtype=torch.float32).copy_(parameter.detach().flatten())
        digest.update(buffer)
    print("result", done, digest.hexdigest(), flush=True)


if __name__ == "__main__":
    main()
