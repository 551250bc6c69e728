"""A lock that lets one command at a time start work in a folder. It is a plain file, since flock is unsafe on NFS."""

import os
import secrets
import socket
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

from uwfmil.core.files import write_once
from uwfmil.core.messages import say

HEARTBEAT_SECONDS = 5
STALE_SECONDS = 180  # without a heartbeat. It is well past the age of NFS's attribute cache
RETRY_SECONDS = 0.3


class _Claim(NamedTuple):
    """The three words of a claim file."""

    id: str
    host: str
    pid: str


@contextmanager
def claimed(folder: Path) -> Iterator[str]:
    """Waits for the folder's lock, and holds it. Yields the claim's id."""
    path = folder / "claim"
    claim = _Claim(secrets.token_hex(6), _this_host(), str(os.getpid()))
    _acquire(path, " ".join(claim))
    released = threading.Event()

    def heartbeat() -> None:
        while not released.wait(HEARTBEAT_SECONDS):
            with suppress(OSError):
                os.utime(path)

    threading.Thread(target=heartbeat, daemon=True).start()
    try:
        yield claim.id
    finally:
        released.set()
        with suppress(FileNotFoundError):
            if path.read_text().startswith(claim.id):
                path.unlink()


def holder(folder: Path) -> str | None:
    """The id of the claim on the folder, if a living command holds one."""
    path = folder / "claim"
    try:
        text = path.read_text()
    except FileNotFoundError:
        return None
    if not text:
        return None
    claim = _Claim(*text.split())
    return claim.id if _is_alive(path, claim) else None


def _acquire(path: Path, our_text: str) -> None:
    has_said = False
    while True:
        with suppress(FileNotFoundError):  # it was released while we looked
            text = write_once(path, our_text)
            if text == our_text:
                return
            claim = _Claim(*text.split())
            if not _is_alive(path, claim):
                # Of those who find one claim dead, only the first may remove it.
                is_first = write_once(path.with_name(f"claim-{claim.id}"), our_text) == our_text
                if is_first and path.read_text() == text:
                    path.unlink()
                    continue
            elif not has_said:
                host_name = claim.host.partition("/")[0]
                say(f"Waiting for another uwfmil in this folder (process {claim.pid} on {host_name}).")
                has_said = True
        time.sleep(RETRY_SECONDS)


def _this_host() -> str:
    """The host's name and its namespace of process ids, since each container has ids of its own."""
    namespace = Path("/proc/self/ns/pid")
    namespace_id = namespace.stat().st_ino if namespace.exists() else 0
    return f"{socket.gethostname()}/{namespace_id}"


def _is_alive(path: Path, claim: _Claim) -> bool:
    """On another host, the heartbeat is all that there is to go by."""
    try:
        if claim.host == _this_host():
            with suppress(PermissionError):  # it is someone else's process, and so alive
                os.kill(int(claim.pid), 0)
            if _is_zombie(claim.pid):
                return False
        return time.time() - path.stat().st_mtime < STALE_SECONDS
    except (ProcessLookupError, FileNotFoundError):
        return False


def _is_zombie(pid: str) -> bool:
    stat_file = Path(f"/proc/{pid}/stat")  # "PID (NAME) STATE ..."
    return stat_file.exists() and stat_file.read_text().rpartition(") ")[2].startswith("Z")
