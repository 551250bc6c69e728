"""Lets one command at a time start work in a folder. It is a plain file, since flock is unsafe on NFS."""

import os
import secrets
import socket
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from uwfmil.core.files import write_once
from uwfmil.core.messages import say

BEAT_SECONDS = 5
STALE_SECONDS = 180  # well past NFS's attribute cache


def _here() -> str:
    """Process ids mean something only on one host, in one container."""
    namespace = Path("/proc/self/ns/pid")
    return f"{socket.gethostname()}/{namespace.stat().st_ino if namespace.exists() else 0}"


def _is_alive(path: Path, owner: str) -> bool:
    _, place, pid = owner.split()
    try:
        if place == _here():
            with suppress(PermissionError):  # someone else's, and so alive
                os.kill(int(pid), 0)
            status = Path(f"/proc/{pid}/stat")
            if status.exists() and status.read_text().rpartition(") ")[2][0] == "Z":
                return False
        return time.time() - path.stat().st_mtime < STALE_SECONDS
    except (ProcessLookupError, FileNotFoundError):
        return False


def holder(folder: Path) -> str | None:
    """The token of the living holder."""
    with suppress(FileNotFoundError):
        if (owner := (folder / "claim").read_text()) and _is_alive(folder / "claim", owner):
            return owner.split()[0]
    return None


def _acquire(path: Path, mine: str) -> None:
    waiting = False
    while True:
        with suppress(FileNotFoundError):  # released while we looked
            if (owner := write_once(path, mine)) == mine:
                return
            if _is_alive(path, owner):
                if not waiting:
                    _, place, pid = owner.split()
                    say(f"Waiting for another uwfmil in this folder (process {pid} on {place.partition('/')[0]}).")
                waiting = True
            # Of those who find one claim dead, only the first may remove it.
            elif write_once(path.with_name(f"claim-{owner.split()[0]}"), mine) == mine and path.read_text() == owner:
                path.unlink()
                continue
        time.sleep(0.3)


@contextmanager
def claimed(folder: Path) -> Iterator[str]:
    token, path, released = secrets.token_hex(6), folder / "claim", threading.Event()
    _acquire(path, f"{token} {_here()} {os.getpid()}")

    def beat() -> None:
        while not released.wait(BEAT_SECONDS):
            with suppress(OSError):
                os.utime(path)

    threading.Thread(target=beat, daemon=True).start()
    try:
        yield token
    finally:
        released.set()
        with suppress(FileNotFoundError):
            if path.read_text().startswith(token):
                path.unlink()
