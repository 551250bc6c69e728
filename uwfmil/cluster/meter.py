"""The GPU time that tasks have taken, with the attempts that failed, were preempted or were killed.

Each attempt keeps one empty file, whose name holds its figure, so that adding them up is one listing.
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
    def __init__(self, folder: Path, stage: str, gpus: int) -> None:
        self.stem, self.gpus, self.started = folder / f"{stage}-{secrets.token_hex(6)}", gpus, time.monotonic()
        self.path: Path | None = None
        self.ended = threading.Event()

    def run(self) -> None:
        while not self.ended.wait(TICK_SECONDS):
            self._record()
        self._record()

    def _record(self) -> None:
        path = Path(f"{self.stem}-{round((time.monotonic() - self.started) * self.gpus)}")
        with suppress(OSError):  # the count is not worth a task
            path.parent.mkdir(exist_ok=True)
            path.touch()
            if self.path and self.path != path:
                self.path.unlink(missing_ok=True)
            self.path = path


@contextmanager
def metered(ledger: Ledger, task: Task, rank: int) -> Iterator[None]:
    if rank or not task.needs.gpus:
        yield
        return
    meter = _Meter(ledger.folder / FOLDER, task.stage, task.needs.gpus)
    (thread := threading.Thread(target=meter.run, daemon=True)).start()
    try:
        yield
    finally:
        meter.ended.set()
        thread.join()


def gpu_hours(ledger: Ledger) -> dict[str, float]:
    """By stage, of every plan that has run in this folder."""
    attempts: dict[str, int] = {}
    for path in (ledger.folder / FOLDER).glob("*-*-*"):
        attempt, _, seconds = path.name.rpartition("-")
        if seconds.isdecimal():
            attempts[attempt] = max(int(seconds), attempts.get(attempt, 0))
    stages: Counter[str] = Counter()
    for attempt, spent in sorted(attempts.items()):
        stages[attempt.rpartition("-")[0]] += spent
    return {stage: spent / 3600 for stage, spent in stages.items()}
