"""Multiplies matrices for eight seconds, and then prints when each product was done."""

from __future__ import annotations

import json
import time

import torch

SIDE = 4096
SECONDS = 8


def main() -> None:
    # Copying runs no kernel, so the first product is the first one.
    a = torch.randn(SIDE, SIDE).cuda()
    product = torch.empty_like(a)
    done: list[float] = []
    while not done or done[-1] - done[0] < SECONDS:
        torch.mm(a, a, out=product)
        torch.cuda.synchronize()
        done.append(time.time())
    print("done", json.dumps(done), flush=True)


if __name__ == "__main__":
    main()
