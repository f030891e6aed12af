"""Fits the slope that a data set names. It is slow until it has been stopped once, and has resumed."""
import itertools
import os
import signal
import sys
import time

import torch

print("torch is in", torch.__file__, flush=True)
with open(os.path.join(sys.argv[1], "slope")) as data:
    wanted = float(data.read())
resumed = os.path.exists("state.pt")
slope = torch.load("state.pt") if resumed else torch.zeros(1, requires_grad=True)
optimizer = torch.optim.SGD([slope], lr=0.05)
asked: list[int] = []
signal.signal(signal.SIGTERM, lambda number, _: asked.append(number))

for step in range(200) if resumed else itertools.count():
    optimizer.zero_grad()
    ((slope - wanted) ** 2).backward()
    optimizer.step()
    if asked:
        torch.save(slope, "state.pt")
        raise SystemExit(143)
    if not resumed:
        print("step", step, flush=True)
        time.sleep(0.1)
print(f"resumed, and found the slope {slope.item():.2f}")
