"""Computes with two threads, a child and some open files, and saves nothing. It ends soon after a file named `finish` appears."""

from __future__ import annotations

import hashlib
import multiprocessing
import os
import sys
import tempfile
import threading
import time
from multiprocessing.connection import Connection
from pathlib import Path


def stir(state: bytes) -> bytes:
    for _ in range(200):
        state = hashlib.sha256(state).digest()
    return state


def child(line: Connection) -> None:
    state = b"child"
    while piece := line.recv_bytes():
        state = stir(state + piece)
        line.send_bytes(state)


def main() -> None:
    steps = int(sys.argv[1]) if len(sys.argv) > 1 else None
    pause = 0.02 if steps is None else 0
    print("started", flush=True)
    identity = (os.getpid(), os.getcwd(), Path.home())
    context = multiprocessing.get_context("spawn")
    ours, theirs = context.Pipe()
    lock = context.Lock()
    helper = context.Process(target=child, args=(theirs,))
    helper.start()

    states = [b"first", b"second"]
    turn = threading.Barrier(3)

    def worker(index: int) -> None:
        while True:
            turn.wait()
            states[index] = stir(states[index])
            turn.wait()

    for index in range(2):
        threading.Thread(target=worker, args=(index,), daemon=True).start()

    step, clock = 0, time.monotonic()
    with open(__file__, "rb", buffering=0) as source, open("result", "wb") as result, tempfile.TemporaryFile() as nameless, tempfile.NamedTemporaryFile() as named:
        while step != steps and not Path("finish").exists():
            turn.wait()
            turn.wait()
            with lock:
                ours.send_bytes(b"".join(states) + source.read(1))
                answer = ours.recv_bytes()
            for file in (result, nameless, named):
                file.write(answer * 16)
            step += 1
            print("step", step, flush=True)
            before, clock = clock, time.monotonic()
            assert clock >= before and identity == (os.getpid(), os.getcwd(), Path.home())
            time.sleep(pause)
        named.flush()
        nameless.seek(0)
        result.write(hashlib.sha256(nameless.read() + Path(named.name).read_bytes()).digest())
    ours.send_bytes(b"")
    helper.join()
    print("ended", step, helper.exitcode, flush=True)


if __name__ == "__main__":
    main()
