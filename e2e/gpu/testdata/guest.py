"""Churns 9 GiB on a card and prints a digest of it. It knows nothing of sublet."""

from __future__ import annotations

import argparse
import hashlib
import os
from pathlib import Path

import torch

SIDE = 4096


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    length = parser.add_mutually_exclusive_group(required=True)
    length.add_argument("--steps", type=int)
    length.add_argument("--until", type=Path, help="end soon after this file appears")
    parser.add_argument("--slabs", type=int, default=144, help="of 64 MiB each")
    args = parser.parse_args()
    count: int = args.slabs
    steps: int | None = args.steps

    os.environ["CUBLAS_WORKSPACE_CONFIG"] = ":4096:8"
    torch.use_deterministic_algorithms(True)
    torch.manual_seed(1)
    slabs = torch.empty(count, SIDE, SIDE, device="cuda")
    for i in range(count):
        slabs[i].normal_()
    weights = torch.randn(SIDE, SIDE, device="cuda") / SIDE**0.5
    x = torch.zeros(SIDE, SIDE, device="cuda")

    step = 0
    while steps is None or step < steps:
        # Every step leaves its mark in a slab, so none can be lost or repeated unseen.
        slab = slabs[step % count]
        x = torch.sin(x @ weights + slab)
        slab.add_(x)
        torch.cuda.synchronize()
        step += 1
        if step == count:
            print("working", flush=True)
        if steps is None and args.until.exists():
            steps = step + 2 * count

    # The usual way from a tensor to bytes is through NumPy, which may not be installed.
    digest = hashlib.sha256()
    buffer = bytearray(4 * SIDE * SIDE)
    on_host = torch.frombuffer(buffer, dtype=torch.float32)
    for i in range(count):
        on_host.copy_(slabs[i].flatten())
        digest.update(buffer)
    print("result", step, digest.hexdigest(), flush=True)


if __name__ == "__main__":
    main()
