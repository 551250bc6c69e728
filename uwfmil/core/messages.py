"""Text for people: messages and progress on standard error, and how numbers are written."""

import math
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import NamedTuple

LOG_PROGRESS_SECONDS = 20  # between lines of progress in a log

ShowProgress = Callable[[int, str], None]  # takes the count that is done, and a detail

METRIC_TITLES = {
    "qwk": "QWK",
    "auroc": "AUROC",
    "aupr": "AUPR",
    "ppv": "PPV",
    "npv": "NPV",
    "tp": "TP",
    "fp": "FP",
    "fn": "FN",
    "tn": "TN",
    "f1": "F1",
    "mae": "MAE",
    "rmse": "RMSE",
    "r2": "R²",
    "pearson": "Pearson's r",
    "c_index": "C-index",
}


class Finding(NamedTuple):
    """The result of one check by `uwfmil doctor`, which prints it as a line."""

    works: bool
    subject: str
    text: str


def say(text: str) -> None:
    print(text, file=sys.stderr, flush=True)


class Pace:
    """The rate of some work since this was made, and the time that the rest will take."""

    def __init__(self, total: int, start: int = 0) -> None:
        self.total = total
        self.start = start  # the count that was done before
        self.start_time = time.monotonic()

    def text(self, done: int) -> str:
        """Such as "12 a second, about 3 min left". Empty until there is a rate to tell."""
        seconds = time.monotonic() - self.start_time
        if done <= self.start or seconds < 1:
            return ""
        rate = (done - self.start) / seconds
        return f"{rate_text(rate)}, about {duration_text((self.total - done) / rate)} left"


def rate_text(per_second: float) -> str:
    if per_second >= 1:
        return f"{_two_figures(per_second)} a second"
    if 60 * per_second >= 1:
        return f"{_two_figures(60 * per_second)} a minute"
    return f"{_two_figures(3600 * per_second)} an hour"


def duration_text(seconds: float) -> str:
    if seconds < 90:
        return f"{seconds:.0f} s"
    if seconds < 90 * 60:
        return f"{seconds / 60:.0f} min"
    return f"{hours_text(seconds / 3600)} h"


@contextmanager
def progress(title: str, total: int, start: int = 0, *, shown: bool = True) -> Iterator[ShowProgress]:
    """Yields `show(done, detail)`, which draws a bar in a terminal, and writes an occasional line in a log.

    An empty detail stands for the rate and the time left.
    """
    if not shown:
        yield lambda done, detail: None
        return
    pace = Pace(total, start)
    display = _progress_bar if sys.stderr.isatty() else _progress_lines
    with display(title, total) as show:
        show(start, "")
        yield lambda done, detail: show(done, detail or pace.text(done))


@contextmanager
def _progress_bar(title: str, total: int) -> Iterator[ShowProgress]:
    from rich import progress as bars
    from rich.console import Console

    with bars.Progress(
        bars.TextColumn("{task.description}", markup=False),
        bars.BarColumn(bar_width=20),
        bars.MofNCompleteColumn(),
        bars.TextColumn("{task.fields[detail]}", markup=False),
        console=Console(stderr=True),
        transient=True,
    ) as bar:
        task = bar.add_task(title, total=total, detail="")
        yield lambda done, detail: bar.update(task, completed=done, detail=detail)


@contextmanager
def _progress_lines(title: str, total: int) -> Iterator[ShowProgress]:
    last_time = time.monotonic()

    def show(done: int, detail: str) -> None:
        nonlocal last_time
        if time.monotonic() - last_time > LOG_PROGRESS_SECONDS:
            last_time = time.monotonic()
            say(f"{title} {done:,}/{total:,} {detail}")

    yield show


def counted(number: int, noun: str) -> str:
    """Such as "1 task" or "1,200 tasks"."""
    if number == 1:
        return f"1 {noun}"
    return f"{number:,} {noun}s"


def metric_title(metric: str) -> str:
    return METRIC_TITLES.get(metric, metric.capitalize())


def mean_text(mean: float, std: float, n: int, planned: int, *, count: bool = False) -> str:
    """A cell of a results table, over `n` runs. It gives `n` if some planned runs are missing, or if `count` is set."""
    if n == 0:
        text = "–"
    elif n == 1:
        text = f"{mean:.3f}"
    else:
        text = f"{mean:.3f} ± {std:.3f}"
    if count or n < planned:
        text += f" ({n} of {planned})"
    return text


def score_text(value: float) -> str:
    """With a true minus sign: a spreadsheet takes text that starts with a hyphen for a formula."""
    if math.isnan(value):
        return "undefined"
    return f"{value:.3f}".replace("-", "−")


def interval_text(low: float, high: float) -> str:
    if math.isnan(low):
        return ""
    return f"{score_text(low)} to {score_text(high)}"


def estimate_text(value: float, low: float, high: float) -> str:
    """Such as "0.912 (0.874 to 0.943)"."""
    interval = interval_text(low, high)
    if not interval:
        return score_text(value)
    return f"{score_text(value)} ({interval})"


def count_text(count: float) -> str:
    """A mean over seeds need not be whole."""
    return f"{count:,.1f}".removesuffix(".0")


def hours_text(hours: float) -> str:
    return _two_figures(hours)


def _two_figures(value: float) -> str:
    """Or more, for a value over 99."""
    if value >= 10:
        return f"{value:,.0f}"
    return f"{value:.2g}"


def share_text(share: float) -> str:
    return f"{100 * share:g}%"
