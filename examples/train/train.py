"""Fits a line by gradient descent. It saves now and then and on SIGTERM, and resumes from what it finds."""

import argparse
import json
import os
import random
import signal
import sys
import time
from dataclasses import asdict, dataclass
from pathlib import Path

CHECKPOINT = Path("checkpoint.json")


@dataclass
class State:
    step: int = 0
    slope: float = 0.0
    offset: float = 0.0


def save(state: State, why: str) -> None:
    # Renamed into place, so that a snapshot never sees half of it.
    partial = CHECKPOINT.with_suffix(".partial")
    partial.write_text(json.dumps({"state": asdict(state), "why": why}))
    partial.replace(CHECKPOINT)


def load() -> State:
    member = os.environ.get("SUBLET_MEMBER", "this machine")
    if not CHECKPOINT.exists():
        print(f"starting on {member}")
        return State()
    saved = json.loads(CHECKPOINT.read_text())
    state = State(**saved["state"])
    print(f"resuming on {member} from step {state.step}, saved {saved['why']}")
    return state


def learn(state: State) -> None:
    # Seeded by the step, so the result does not depend on where it was stopped.
    noise = random.Random(state.step)
    x = noise.uniform(-1, 1)
    error = state.slope * x + state.offset - (3 * x + 1 + noise.gauss(0, 0.1))
    state.slope -= 0.05 * error * x
    state.offset -= 0.05 * error
    state.step += 1


def main() -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument("--steps", type=int, default=600)
    parser.add_argument("--step-seconds", type=float, default=0.05)
    args = parser.parse_args()
    signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGTERM})

    state = load()
    while state.step < args.steps:
        learn(state)
        time.sleep(args.step_seconds)
        if signal.SIGTERM in signal.sigpending():
            save(state, "when asked to stop")
            print(f"stopping at step {state.step}")
            sys.exit(1)
        if state.step % 20 == 0:
            save(state, "along the way")
            print(f"step {state.step}")
    Path("model.json").write_text(json.dumps(asdict(state)) + "\n")
    print(f"done: y = {state.slope:.4f} x + {state.offset:.4f}")


if __name__ == "__main__":
    main()
