"""Trains a small network to tell three spirals apart. It has no code for checkpoints or signals."""

import argparse
import json
from pathlib import Path

import torch
from torch import nn
from torch.utils.data import DataLoader, RandomSampler, TensorDataset

BATCH = 64


def spirals(count: int) -> TensorDataset:
    labels, radius = torch.randint(3, (count,)), torch.rand(count)
    angle = 9 * radius + labels * 2 * torch.pi / 3 + 0.3 * torch.randn(count)
    return TensorDataset(torch.stack([radius * angle.cos(), radius * angle.sin()], 1), labels)


def main() -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument("--steps", type=int, default=40_000)
    parser.add_argument("--lr", type=float, default=0.003)
    args = parser.parse_args()

    torch.manual_seed(0)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    train, test = spirals(20_000), spirals(2_000)
    model = nn.Sequential(nn.Linear(2, 64), nn.ReLU(), nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 3)).to(device)
    optimizer = torch.optim.Adam(model.parameters(), lr=args.lr)
    sampler = RandomSampler(train, num_samples=args.steps * BATCH)

    for step, (points, labels) in enumerate(DataLoader(train, BATCH, sampler=sampler, num_workers=1), 1):
        loss = nn.functional.cross_entropy(model(points.to(device)), labels.to(device))
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        if step % 100 == 0:
            print(f"loss {loss.item():.4f} at step {step}")

    points, labels = test.tensors
    accuracy = (model(points.to(device)).argmax(1).cpu() == labels).float().mean().item()
    torch.save(model.state_dict(), "model.pt")
    Path("metrics.json").write_text(json.dumps({"accuracy": accuracy}) + "\n")
    print(f"accuracy {accuracy:.3f}")


if __name__ == "__main__":
    main()
