"""Messages and progress, on standard error."""

import math
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import NamedTuple

PLAIN_LINE_SECONDS = 20


class Finding(NamedTuple):
    """A line of `uwfmil doctor`."""

    works: bool
    subject: str
    text: str


def say(text: str) -> None:
    print(text, file=sys.stderr, flush=True)


@contextmanager
def progress(title: str, total: int, start: int = 0, *, shown: bool = True) -> Iterator[Callable[[int, str], None]]:
    """Yields `show(done, detail)`: a bar in a terminal, an occasional plain line in a log."""
    if not (shown and sys.stderr.isatty()):
        yield _plain_lines(title, total) if shown else lambda *_: None
        return
    from rich import progress as bars
    from rich.console import Console

    with bars.Progress(
        bars.TextColumn("{task.description}", markup=False),
        bars.BarColumn(bar_width=20),
        bars.MofNCompleteColumn(),
        bars.TimeRemainingColumn(),
        bars.TextColumn("{task.fields[detail]}", markup=False),
        console=Console(stderr=True),
        transient=True,
    ) as bar:
        task = bar.add_task(title, total=total, completed=start, detail="")
        yield lambda done, detail: bar.update(task, completed=done, detail=detail)


def _plain_lines(title: str, total: int) -> Callable[[int, str], None]:
    last = time.monotonic()

    def show(done: int, detail: str) -> None:
        nonlocal last
        if time.monotonic() - last > PLAIN_LINE_SECONDS:
            last = time.monotonic()
            say(f"{title} {done:,}/{total:,} {detail}")

    return show


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


METRIC_TITLES = {"qwk": "QWK", "auroc": "AUROC", "aupr": "AUPR", "f1": "F1", "mae": "MAE", "rmse": "RMSE", "r2": "R²"}
METRIC_TITLES |= {"pearson": "Pearson's r"}


def metric_title(metric: str) -> str:
    return METRIC_TITLES.get(metric, metric.capitalize())


def mean_text(mean: float, std: float, n: int, planned: int, *, count: bool = False) -> str:
    """A cell of a results table. It says how many runs it rests on if any are lacking, or if asked to `count`."""
    value = "–" if not n else f"{mean:.3f}" if n == 1 else f"{mean:.3f} ± {std:.3f}"
    return f"{value} ({n} of {planned})" if count or n < planned else value


def interval_text(low: float, high: float) -> str:
    """With true minus signs: a spreadsheet takes text that starts with a hyphen for a formula."""
    return "" if math.isnan(low) else f"{low:.3f} to {high:.3f}".replace("-", "−")


def score_text(value: float) -> str:
    return "undefined" if math.isnan(value) else f"{value:.3f}".replace("-", "−")


def hours_text(hours: float) -> str:
    return f"{hours:,.0f}" if hours >= 10 else f"{hours:.2g}"


def share_text(share: float) -> str:
    return f"{100 * share:g}%"
