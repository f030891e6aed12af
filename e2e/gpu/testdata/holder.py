"""Takes GPU memory at once, and keeps it without computing until a file appears."""

from __future__ import annotations

import argparse
import time
from pathlib import Path

import torch


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--bytes", type=int, required=True)
    parser.add_argument("--until", type=Path, required=True)
    parser.add_argument("--after", type=float, default=0, help="seconds between finding a GPU and using it")
    args = parser.parse_args()

    if not torch.cuda.is_available():
        raise SystemExit("there is no GPU")
    time.sleep(args.after)
    memory = torch.zeros(args.bytes, dtype=torch.uint8, device="cuda")
    torch.cuda.synchronize()
    print("holding", flush=True)
    while not args.until.exists():
        time.sleep(0.1)
    print("done", memory.numel(), flush=True)


if __name__ == "__main__":
    main()
