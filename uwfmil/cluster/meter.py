"""The GPU time that tasks have taken, including attempts that failed, were preempted or were killed.

Each attempt keeps one empty file, named STAGE-ID-SECONDS, so that adding them up takes one listing of a folder.
"""

import secrets
import threading
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from uwfmil.cluster.graph import Task
from uwfmil.cluster.ledger import Ledger

FOLDER = "gpu-seconds"
TICK_SECONDS = 60  # all that a killed attempt can leave uncounted


class _Meter:
    """The clock of one attempt. It brings the attempt's file up to date at each tick, and at the end."""

    def __init__(self, folder: Path, stage: str, gpus: int) -> None:
        self.stem = folder / f"{stage}-{secrets.token_hex(6)}"
        self.gpus = gpus
        self.start_time = time.monotonic()
        self.path: Path | None = None
        self.ended = threading.Event()

    def run(self) -> None:
        while not self.ended.wait(TICK_SECONDS):
            self._record()
        self._record()

    def _record(self) -> None:
        gpu_seconds = round((time.monotonic() - self.start_time) * self.gpus)
        path = Path(f"{self.stem}-{gpu_seconds}")
        with suppress(OSError):  # no task should fail for the sake of this count
            path.parent.mkdir(exist_ok=True)
            path.touch()
            if self.path and self.path != path:
                self.path.unlink(missing_ok=True)
            self.path = path


@contextmanager
def metered(ledger: Ledger, task: Task, rank: int) -> Iterator[None]:
    """Counts the time inside the block. Rank 0 counts for all the task's GPUs."""
    if rank != 0 or not task.needs.gpus:
        yield
        return
    meter = _Meter(ledger.folder / FOLDER, task.stage, task.needs.gpus)
    thread = threading.Thread(target=meter.run, daemon=True)
    thread.start()
    try:
        yield
    finally:
        meter.ended.set()
        thread.join()


def gpu_hours(ledger: Ledger) -> dict[str, float]:
    """By stage, for every plan that has run in this folder."""
    seconds_by_attempt: dict[str, int] = {}
    for path in (ledger.folder / FOLDER).glob("*-*-*"):
        attempt, _, seconds = path.name.rpartition("-")
        if seconds.isdecimal():  # during a tick an attempt has two files, and the larger figure counts
            seconds_by_attempt[attempt] = max(int(seconds), seconds_by_attempt.get(attempt, 0))
    seconds_by_stage: Counter[str] = Counter()
    for attempt, spent in sorted(seconds_by_attempt.items()):
        stage = attempt.rpartition("-")[0]
        seconds_by_stage[stage] += spent
    return {stage: spent / 3600 for stage, spent in seconds_by_stage.items()}
