"""Plain tables on standard output."""

from collections.abc import Sequence
from pathlib import Path

from uwfmil.core.messages import mean_text, metric_title
from uwfmil.core.spreadsheet import read_csv

SHOWN_METRICS = 3  # the rest would not fit a terminal; summary.csv has them all


def table(header: Sequence[str], rows: Sequence[Sequence[object]], labels: int = 1) -> str:
    cells = [["".join(c if c.isprintable() else "?" for c in str(cell)) for cell in row] for row in (header, *rows)]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    cells.insert(1, ["-" * width for width in widths])
    return "\n".join(
        "  ".join(cell.ljust(widths[i]) if i < labels else cell.rjust(widths[i]) for i, cell in enumerate(row)).rstrip()
        for row in cells
    )


def summary_tables(path: Path) -> str:
    datasets: dict[str, dict[tuple[str, str], dict[str, str]]] = {}
    summary = read_csv(path)
    count = any(row["n"] != row["planned"] for row in summary)
    for row in summary:
        mean, std = (float(row[name] or "nan") for name in ("mean", "std"))
        text = mean_text(mean, std, int(row["n"]), int(row["planned"]), count=count)
        datasets.setdefault(row["dataset"], {}).setdefault((row["encoder"], row["variant"]), {})[row["metric"]] = text
    tables = []
    for name, arms in datasets.items():
        metrics = list(next(iter(arms.values())))[:SHOWN_METRICS]
        rows = [[*arm, *(cells[metric] for metric in metrics)] for arm, cells in arms.items()]
        tables.append(f"\n{name}\n" + table(["Encoder", "Variant", *map(metric_title, metrics)], rows, labels=2))
    return "\n".join(tables) + "\n"
