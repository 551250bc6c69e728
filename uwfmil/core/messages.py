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


@contextmanager
def progress(title: str, total: int, start: int = 0, *, shown: bool = True) -> Iterator[ShowProgress]:
    """Yields `show(done, detail)`, which draws a bar in a terminal, and writes an occasional line in a log."""
    if not shown:
        yield lambda done, detail: None
        return
    if not sys.stderr.isatty():
        yield _progress_lines(title, total)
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


def _progress_lines(title: str, total: int) -> ShowProgress:
    last_time = time.monotonic()

    def show(done: int, detail: str) -> None:
        nonlocal last_time
        if time.monotonic() - last_time > LOG_PROGRESS_SECONDS:
            last_time = time.monotonic()
            say(f"{title} {done:,}/{total:,} {detail}")

    return show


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
    if hours >= 10:
        return f"{hours:,.0f}"
    return f"{hours:.2g}"


def share_text(share: float) -> str:
    return f"{100 * share:g}%"
