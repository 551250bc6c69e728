"""Plain tables on standard output."""

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from uwfmil.cohort.covariates.variants import ALONE, is_joint
from uwfmil.core.iterables import grouped
from uwfmil.core.messages import (
    count_text,
    estimate_text,
    interval_text,
    mean_text,
    metric_title,
    score_text,
    share_text,
)
from uwfmil.core.spreadsheet import read_csv

if TYPE_CHECKING:
    from uwfmil.workflows.predict.summary import Summary

MAX_METRICS = 3  # more would not fit a terminal; summary.csv has them all
COUNTS = ("tp", "fp", "fn", "tn")
CLINICAL_METRICS = ("auroc", "sensitivity", "specificity", *COUNTS)

CsvRow = dict[str, str]


def text_table(header: Sequence[str], rows: Sequence[Sequence[object]], labels: int = 1) -> str:
    """The first `labels` columns are aligned left, and the rest, which are numbers, right."""
    from rich import box
    from rich.console import Console
    from rich.table import Table
    from rich.text import Text

    def cell(value: object) -> Text:
        """Not a str, which rich would read as markup."""
        return Text(_printable(str(value)))

    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
    for index, name in enumerate(header):
        table.add_column(cell(name), justify="left" if index < labels else "right")
    for row in rows:
        table.add_row(*map(cell, row))
    console = Console(width=10_000, color_system=None)  # so wide that nothing wraps
    with console.capture() as capture:
        console.print(table)
    return capture.get().rstrip("\n")


def summary_tables(path: Path) -> str:
    """summary.csv, as a table for each data set and target."""
    summary = read_csv(path)
    is_incomplete = any(row["n"] != row["planned"] for row in summary)
    rows_by_data = grouped((_data_text(row), row) for row in summary)
    tables = [f"\n{title}\n{_summary_table(rows, is_incomplete)}" for title, rows in rows_by_data.items()]
    return "\n".join(tables) + "\n"


def _summary_table(summary: list[CsvRow], show_counts: bool) -> str:
    cells_by_arm: dict[tuple[str, str], dict[str, str]] = {}
    for row in summary:
        cells = cells_by_arm.setdefault((row["encoder"], variant_text(row)), {})
        mean = _number(row["mean"])
        std = _number(row["std"])
        cells[row["metric"]] = mean_text(mean, std, int(row["n"]), int(row["planned"]), count=show_counts)

    metrics = list(dict.fromkeys(row["metric"] for row in summary))[:MAX_METRICS]
    lines = []
    for arm, cells in cells_by_arm.items():
        lines.append([*arm, *(cells[metric] for metric in metrics)])
    return text_table(["Encoder", "Variant", *map(metric_title, metrics)], lines, labels=2)


def clinical_table(rows: Sequence[CsvRow]) -> str:
    """Each question's AUROC, sensitivity, specificity and counts, from the rows of clinical.csv.

    There is a table for each data set and question, at the first of its levels.
    """
    tables = []
    for (data, question), own in grouped(((_data_text(row), row["question"]), row) for row in rows).items():
        level = own[0]["level"]
        lines = []
        by_arm = grouped(((row["encoder"], variant_text(row)), row) for row in own if row["level"] == level)
        for arm, figures in by_arm.items():
            by_metric = {row["metric"]: row for row in figures}
            lines.append([*arm, *(_figure_text(by_metric.get(metric)) for metric in CLINICAL_METRICS)])
        table = text_table(["Encoder", "Variant", *map(metric_title, CLINICAL_METRICS)], lines, labels=2)
        tables.append(f"{_printable(f'{data}: {question}')}, by {level}, with 95% intervals\n{table}\n")
    return "\n".join(tables)


def grader_tables(rows: Sequence[CsvRow]) -> str:
    """The main rows of grader-comparisons.csv: the target's first metric, and sensitivity and specificity."""
    tables = []
    for data, own in grouped((_data_text(row), row) for row in rows).items():
        level = own[0]["level"]
        lines = []
        for row in own:
            if row["level"] != level or row["metric"] not in (own[0]["metric"], "sensitivity", "specificity"):
                continue
            figure = " for ".join(filter(None, (metric_title(row["metric"]), row["question"])))
            values = [score_text(_number(row[column])) for column in ("model_value", "grader_value")]
            difference = estimate_text(*(_number(row[column]) for column in ("difference", "low", "high")))
            lines.append([row["encoder"], row["variant"], row["grader"], figure, row["cases"], *values, difference])
        header = ["Encoder", "Variant", "Grader", "Figure", "Read by both", "The model's", "The grader's", "Difference"]
        table = text_table(header, lines, labels=4)
        tables.append(f"{_printable(data)}: beside a grader, by {level}, with paired 95% intervals\n{table}\n")
    return "\n".join(tables)


def _figure_text(row: CsvRow | None) -> str:
    if row is None:
        return ""
    if row["metric"] in COUNTS:
        return count_text(_number(row["value"]))
    return estimate_text(_number(row["value"]), _number(row["low"]), _number(row["high"]))


def site_text(summary: "Summary") -> str:
    """What `predict` prints: the site's figures beside the card's, and then what they come to."""
    parts = [text_table(table.header, table.rows, table.labels) for table in summary.tables]
    parts.append("\n".join(map(_printable, summary.sentences)))
    return "\n".join(f"{part}\n" for part in parts if part)


def _printable(text: str) -> str:
    """Control characters could steer the terminal."""
    return "".join(character if character.isprintable() else "?" for character in text)


def gain_table(path: Path) -> str:
    """What the images add to the covariates, from comparisons.csv. It is empty for a study with no covariates."""
    lines = []
    for row in read_csv(path):
        for joint, alone, sign in (("a", "b", 1), ("b", "a", -1)):  # the better of a pair is a
            if row[f"variant_{alone}"] != ALONE or not is_joint(row[f"variant_{joint}"]):
                continue
            names = [_data_text(row), row[f"encoder_{joint}"], row[f"variant_{joint}"], metric_title(row["metric"])]
            low, high = sorted(sign * _number(row[end]) for end in ("low", "high"))
            lines.append([*names, score_text(sign * _number(row["difference"])), interval_text(low, high)])
    if not lines:
        return ""
    table = text_table(["Data", "Encoder", "Variant", "Score", "Gain", "95% interval"], lines, labels=4)
    return f"\nWhat the images add to the covariates alone, on the same test patients\n{table}\n"


def variant_text(row: CsvRow) -> str:
    fraction = float(row.get("label_fraction") or 1)
    if fraction < 1:
        return f"{row['variant']}, {share_text(fraction)} of labels"
    return row["variant"]


def _data_text(row: CsvRow) -> str:
    if row.get("target"):
        return f"{row['dataset']}, {row['target']}"
    return row["dataset"]


def _number(cell: str) -> float:
    """An empty cell is a value that is undefined."""
    return float(cell or "nan")
