"""The flag that signal handlers set and long tasks poll, so work stops only where it can resume."""

import signal
from dataclasses import dataclass, field

from uwfmil.core.errors import Interrupted


@dataclass
class Stop:
    signals: set[int] = field(default_factory=set)

    def listen(self) -> "Stop":
        for number in (signal.SIGUSR2, signal.SIGTERM):
            signal.signal(number, lambda received, _: self.signals.add(received))
        return self

    def request(self) -> None:
        self.signals.add(signal.SIGTERM)

    @property
    def requested(self) -> bool:
        return bool(self.signals)

    @property
    def time_is_up(self) -> bool:
        """Slurm warns of the time limit with USR2. Cancelling and preemption send SIGTERM."""
        return self.signals == {signal.SIGUSR2}

    def check(self) -> None:
        if self.requested:
            raise Interrupted
