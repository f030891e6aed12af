"""Descends a bowl with the learning rate that it is given, and writes down how far it got."""

import json
import sys
from pathlib import Path


def loss_after(rate: float, steps: int) -> float:
    x = 10.0
    for _ in range(steps):
        x -= rate * 2 * x
    return x * x


if __name__ == "__main__":
    result = {"rate": float(sys.argv[1]), "loss": loss_after(float(sys.argv[1]), 20)}
    Path("metrics.json").write_text(json.dumps(result) + "\n")
    print(result)
