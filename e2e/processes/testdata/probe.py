"""Prints, again and again, what it may do. It is given a file and an abstract socket of its member's owner."""

from __future__ import annotations

import os
import socket
import sys
import time
from collections.abc import Callable
from pathlib import Path


def attempt(action: Callable[[], object]) -> str:
    try:
        action()
    except OSError:
        return "refused"
    return "done"


def connect() -> None:
    with socket.socket(socket.AF_UNIX) as line:
        line.connect("\0" + sys.argv[2])


def rename() -> None:
    Path("inner").mkdir(exist_ok=True)
    Path("moved").touch()
    Path("moved").rename("inner/moved")


while True:
    status = dict(line.split(":\t", 1) for line in Path("/proc/self/status").read_text().splitlines() if ":\t" in line)
    sys.stdout.write(
        f"step root={os.geteuid() == 0} capabilities={int(status['CapPrm'], 16)} no_new_privs={status['NoNewPrivs']} seccomp={status['Seccomp']} "
        f"file={attempt(Path(sys.argv[1]).read_text)} socket={attempt(connect)} first={attempt(lambda: os.readlink('/proc/1/fd/3'))} rename={attempt(rename)}\n"
    )
    time.sleep(0.1)
