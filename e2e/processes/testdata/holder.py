"""Holds what real jobs do, uses all of it at each step, and saves nothing. It ends once a file named `finish` appears.

Its argument is the port of a server outside, which echoes. With a second it takes that many steps, without pauses.
"""

from __future__ import annotations

import fcntl
import hashlib
import itertools
import mmap
import os
import socket
import sqlite3
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

Step = Callable[[bytes], bytes]


def take(line: socket.socket, size: int) -> bytes:
    data = line.recv(size, socket.MSG_WAITALL)
    assert len(data) == size
    return data


def connection() -> Step:
    """A server for both families, and a client that is always more ahead of it than a receiver's buffer holds."""
    both = socket.has_dualstack_ipv6()
    server = socket.create_server(("", 0), family=socket.AF_INET6 if both else socket.AF_INET, dualstack_ipv6=both)
    address = ("127.0.0.1", server.getsockname()[1])
    client = socket.create_connection(address)
    client.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    accepted, _ = server.accept()
    client.sendall(hashlib.shake_128(b"ahead").digest(1 << 20))
    ends = accepted.getsockname(), accepted.getpeername()

    def step(data: bytes) -> bytes:
        client.sendall(data * 512)
        with socket.create_connection(address), server.accept()[0]:
            assert ends == (accepted.getsockname(), accepted.getpeername())
        assert client.getsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY)
        return take(accepted, len(data) * 512)

    return step


def passed_descriptor() -> Step:
    """A named socket, in which a descriptor is always on its way."""
    server, client = socket.socket(socket.AF_UNIX), socket.socket(socket.AF_UNIX)
    server.bind(tempfile.mkdtemp() + "/socket")
    server.listen()
    client.connect(server.getsockname())
    accepted, _ = server.accept()

    def send(data: bytes) -> None:
        with tempfile.TemporaryFile(dir="/dev/shm", buffering=0) as file:
            file.write(data)
            socket.send_fds(client, [b"."], [file.fileno()])

    def step(data: bytes) -> bytes:
        fd = socket.recv_fds(accepted, 1, 1)[1][0]
        before = os.pread(fd, len(data), 0)
        os.close(fd)
        send(data)
        with socket.socket(socket.AF_UNIX) as caller:
            caller.connect(server.getsockname())
            server.accept()[0].close()
        return before

    send(b"first")
    return step


def database(mode: str) -> Step:
    """A connection that another thread has made, and that is in a transaction between steps."""
    db = ThreadPoolExecutor().submit(sqlite3.connect, mode + ".db", check_same_thread=False).result()
    db.execute("pragma journal_mode=" + mode)
    db.execute("pragma synchronous=off")
    db.execute("create table if not exists steps (data)")

    def step(data: bytes) -> bytes:
        db.commit()
        db.execute("insert into steps values (?)", (data,))
        reader = sqlite3.connect(mode + ".db")
        count = reader.execute("select count(*) from steps").fetchone()
        reader.close()
        return str(count).encode()

    return step


def open_file(directory: str | Path) -> Step:
    """One file that is appended to, and one that is mapped and rewritten."""
    Path(directory, "holder").mkdir(exist_ok=True)
    log = open(Path(directory, "holder/log"), "w+b", buffering=0)
    with open(Path(directory, "holder/mapped"), "w+b") as file:
        file.truncate(32)
        mapped = mmap.mmap(file.fileno(), 32)

    def step(data: bytes) -> bytes:
        log.write(data)
        before, mapped[:] = Path(directory, "holder/mapped").read_bytes(), data
        return before + Path(log.name).read_bytes()

    return step


def outside(port: int) -> Step:
    lines = [socket.create_connection(("127.0.0.1", port))]

    def step(data: bytes) -> bytes:
        try:
            lines[-1].sendall(data)
            return take(lines[-1], len(data))
        except ConnectionError:
            print("reconnects", flush=True)
            lines.append(socket.create_connection(("127.0.0.1", port)))
            return step(data)

    return step


def check_locked() -> None:
    for attempt in "fcntl.flock(open('whole'), 6)", "fcntl.lockf(open('range', 'a'), 6)", "db.execute('begin immediate')":
        script = "import fcntl, sqlite3; db = sqlite3.connect('delete.db', timeout=0); " + attempt
        said = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=False).stderr
        assert "BlockingIOError" in said or "database is locked" in said, attempt


def main() -> None:
    print("started", flush=True)
    whole, part = open("whole", "w"), open("range", "w")
    fcntl.flock(whole, fcntl.LOCK_EX)
    fcntl.lockf(part, fcntl.LOCK_EX)
    with socket.create_server(("127.0.0.1", 0)) as server, socket.create_connection(server.getsockname()) as sender:
        unread, _ = server.accept()
        sender.sendall(b"last words")
    uses = [connection(), passed_descriptor(), database("delete"), database("wal"), outside(int(sys.argv[1]))]
    shm = tempfile.TemporaryDirectory(dir="/dev/shm")
    uses += [open_file(directory) for directory in (Path.home(), tempfile.gettempdir(), shm.name)]

    state = bytes(32)
    for step in itertools.count(1):
        state = hashlib.sha256(b"".join(use(state) for use in uses)).digest()
        print("step", step, flush=True)
        if sys.argv[2:] == [str(step)] or Path("finish").exists():
            break
        time.sleep(0 if sys.argv[2:] else 0.05)
    check_locked()
    print("ended", step, state.hex(), unread.makefile("rb").read(), flush=True)


main()
