"""What the trainers share. They are slow until a file named hurry appears, so that a test can disturb them."""
import os
import time

import torch

STEPS = 500
torch.manual_seed(0)
inputs = torch.randn(STEPS * 4, 8)
targets = inputs.sum(1, keepdim=True)


def finish_step(step: int) -> None:
    with open("metrics.csv", "a") as metrics:
        print(step, file=metrics)
    print("step", step, flush=True)
    if not os.path.exists("hurry"):
        time.sleep(0.25)


def report(model: torch.nn.Module) -> None:
    print("weights", [p.flatten().tolist() for p in model.parameters()], flush=True)
