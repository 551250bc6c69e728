"""Turns a hang among ranks into a message. Each rank keeps a file that says where it is, and ends itself in time."""

import faulthandler
import os
import socket
import sys
import threading
import time
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

from uwfmil.core.errors import listed
from uwfmil.core.files import read_json_if_there, write_json
from uwfmil.core.iterables import grouped
from uwfmil.core.stop import Stop

TICK_SECONDS = 1
SILENT_SECONDS = 15  # without a tick, after which a rank counts as frozen. Ranks do not start at quite the same time
PACKAGE = Path(__file__).parents[2]


class Position(NamedTuple):
    """Where a rank was at its last tick."""

    rank: int
    host: str
    marks: int  # how many it has passed. Every rank passes the same ones, in the same order
    doing: str
    line: str  # of uwfmil, that it was running or waiting in
    seconds: float  # since it started

    @property
    def name(self) -> str:
        return f"rank {self.rank} on {self.host}"


class Watch:
    """One rank's watchdog, in a thread. A collective operation that waits does not hold other threads up."""

    def __init__(self, folder: Path, rank: int, seconds: float, stop: Stop) -> None:
        self.path = _position_file(folder, rank)
        self.rank = rank
        self.seconds = seconds
        self.stop = stop
        self.marks = 0
        self.doing = "starting"
        self.start_time = time.monotonic()
        self.watched_thread = threading.get_ident()
        self.ended = threading.Event()

    def mark(self, doing: str) -> None:
        self.marks += 1
        self.doing = doing

    def position(self) -> Position:
        frames = traceback.extract_stack(sys._current_frames()[self.watched_thread])
        ours = [frame for frame in frames if Path(frame.filename).is_relative_to(PACKAGE)]
        line = f"{Path(ours[-1].filename).name}:{ours[-1].lineno}" if ours else "no line of uwfmil"
        seconds = time.monotonic() - self.start_time
        return Position(self.rank, socket.gethostname(), self.marks, self.doing, line, seconds)

    @contextmanager
    def watching(self) -> Iterator[None]:
        # This timer needs no Python to run, so it also ends a rank that is stuck with the interpreter's lock.
        faulthandler.dump_traceback_later(self.seconds + 5, exit=True, file=sys.__stderr__ or sys.stderr)
        thread = threading.Thread(target=self._tick_until_ended, daemon=True)
        thread.start()
        try:
            yield
        finally:
            faulthandler.cancel_dump_traceback_later()
            self.ended.set()
            thread.join()

    def _tick_until_ended(self) -> None:
        while True:
            position = self.position()
            write_json(self.path, position._asdict())
            if position.seconds >= self.seconds or self.stop.requested:
                os._exit(1)  # an exception would not reach a thread that waits for the other ranks
            if self.ended.wait(TICK_SECONDS):
                return


def _position_file(folder: Path, rank: int) -> Path:
    return folder / f"rank-{rank}.json"


def read_positions(folder: Path, ranks: int) -> list[Position]:
    """Of the ranks that started."""
    records = [read_json_if_there(_position_file(folder, rank)) for rank in range(ranks)]
    return [Position(*(record[name] for name in Position._fields)) for record in records if record]


def describe_hang(positions: list[Position], ranks: int, seconds: float) -> str:
    """Names the ranks that held the others up. Empty if the time did not run out."""
    if not any(position.seconds >= seconds for position in positions):
        return ""
    return f"no end after {seconds:.0f} s: {_cause_of_hang(positions, ranks, seconds)}"


def _cause_of_hang(positions: list[Position], ranks: int, seconds: float) -> str:
    absent = sorted(set(range(ranks)) - {position.rank for position in positions})
    if absent:
        return f"{listed(f'rank {rank}' for rank in absent)} never started, or cannot write to this folder"

    frozen = [position for position in positions if position.seconds < seconds - SILENT_SECONDS]
    if frozen:
        return f"{_whereabouts(frozen, 'stopped answering while')}; check the health of that node and GPU"

    fewest_marks = min(position.marks for position in positions)
    behind = [position for position in positions if position.marks == fewest_marks]
    if len(behind) < ranks:
        return f"the others were waiting for {_whereabouts(behind, 'still')}"
    advice = "if they wait for each other, try again with NCCL_DEBUG=INFO, and see NCCL_SOCKET_IFNAME"
    return f"{_whereabouts(positions, 'still')}; {advice}"


def _whereabouts(positions: list[Position], verb: str) -> str:
    """The rarest place comes first, as the likeliest to be the cause."""
    places = grouped((f"{position.doing} ({position.line})", position.name) for position in positions)
    by_rarity = sorted(places.items(), key=lambda item: len(item[1]))
    return "; ".join(f"{listed(names, 4)}, {verb} {place}" for place, names in by_rarity)
