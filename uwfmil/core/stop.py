"""Stopping on a signal, at a point from which the work can resume."""

import signal
from dataclasses import dataclass, field

from uwfmil.core.errors import Interrupted


@dataclass
class Stop:
    """A flag that signal handlers set. A long task checks it wherever it could save and resume."""

    signals: set[int] = field(default_factory=set)  # those received so far

    def listen(self) -> "Stop":
        """Makes SIGUSR2 and SIGTERM set the flag, and no longer end this process."""
        for number in (signal.SIGUSR2, signal.SIGTERM):
            signal.signal(number, lambda received, _frame: self.signals.add(received))
        return self

    def request(self) -> None:
        self.signals.add(signal.SIGTERM)

    @property
    def requested(self) -> bool:
        return bool(self.signals)

    @property
    def time_is_up(self) -> bool:
        """Slurm warns of the time limit with SIGUSR2. Cancelling and preemption send SIGTERM."""
        return self.signals == {signal.SIGUSR2}

    def check(self) -> None:
        if self.requested:
            raise Interrupted
