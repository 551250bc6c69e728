"""How things are timed, and how a result is shown."""

import importlib
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple, TypeVar

import psutil

Result = TypeVar("Result")


class Setup(NamedTuple):
    data: Path
    scratch: Path
    device: str

    def images(self) -> list[Path]:
        return sorted(self.data.glob("*.jpg"))


class Row(NamedTuple):
    name: str
    ours: float
    unit: str
    baseline: float | None = None
    check: str = ""
    agrees: bool = True

    def markdown(self) -> str:
        def shown(value: float) -> str:
            return f"{value:,.0f} {self.unit}" if value >= 100 else f"{value:.3g} {self.unit}"

        theirs, ratio = (shown(self.baseline), f"{self.baseline / self.ours:.2f}×") if self.baseline else ("", "")
        return (
            f"| {self.name} | {theirs} | {shown(self.ours)} | {ratio} | "
            f"{self.check}{'' if self.agrees else ' DISAGREES'} |"
        )


def run_one(name: str, data: Path, device: str) -> bool:
    """Prints each row as it is measured, and returns whether they all agree with their baselines."""
    agreed = True
    with tempfile.TemporaryDirectory() as scratch:
        for row in importlib.import_module(f"benchmarks.{name}").measure(Setup(data, Path(scratch), device)):
            print(row.markdown(), flush=True)
            agreed &= row.agrees
    return agreed


def timed(work: Callable[[], Result], repeats: int = 3) -> tuple[float, Result]:
    """The median seconds after one run to warm up, and what the work returned."""
    times = []
    for _ in range(repeats + 1):
        start = time.perf_counter()
        result = work()
        if (torch := sys.modules.get("torch")) and torch.cuda.is_initialized():
            torch.cuda.synchronize()
        times.append(time.perf_counter() - start)
    return statistics.median(times[1:]), result


def seconds(work: Callable[[], object], repeats: int = 3) -> float:
    return timed(work, repeats)[0]


def command(*arguments: object, module: str = "uwfmil") -> tuple[float, float]:
    """Seconds, and the peak in GB of the memory of all its processes together (PSS, five times a second)."""
    start, peak = time.perf_counter(), 0
    with tempfile.TemporaryFile("w+") as log:
        process = psutil.Popen([sys.executable, "-m", module, *map(str, arguments)], stdout=log, stderr=log)
        while True:
            with suppress(psutil.TimeoutExpired, subprocess.TimeoutExpired):
                if process.wait(0.2):
                    log.seek(0)
                    raise RuntimeError(log.read())
                return time.perf_counter() - start, peak / 1e9
            with suppress(psutil.Error):
                peak = max(peak, sum(p.memory_full_info().pss for p in (process, *process.children(recursive=True))))
