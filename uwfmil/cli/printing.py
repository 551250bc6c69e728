"""Plain tables on standard output."""

from collections.abc import Sequence
from pathlib import Path

from uwfmil.core.messages import interval_text, mean_text, metric_title, score_text, share_text
from uwfmil.core.spreadsheet import read_csv

SHOWN_METRICS = 3  # the rest would not fit a terminal; summary.csv has them all


def text_table(header: Sequence[str], rows: Sequence[Sequence[object]], labels: int = 1) -> str:
    from rich import box, console, table, text

    def cell(value: object) -> text.Text:  # not a str, which rich would read as markup
        return text.Text("".join(sign if sign.isprintable() else "?" for sign in str(value)))

    columns = [table.Column(cell(name), justify="left" if i < labels else "right") for i, name in enumerate(header)]
    grid = table.Table(*columns, box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
    for row in rows:
        grid.add_row(*map(cell, row))
    with (screen := console.Console(width=10_000, color_system=None)).capture() as shown:
        screen.print(grid)
    return shown.get().rstrip("\n")


def summary_tables(path: Path) -> str:
    datasets: dict[str, dict[tuple[str, str], dict[str, str]]] = {}
    summary = read_csv(path)
    count = any(row["n"] != row["planned"] for row in summary)
    for row in summary:
        mean, std = (float(row[name] or "nan") for name in ("mean", "std"))
        text = mean_text(mean, std, int(row["n"]), int(row["planned"]), count=count)
        title = f"{row['dataset']}, {row['target']}" if row.get("target") else row["dataset"]
        datasets.setdefault(title, {}).setdefault((row["encoder"], variant_text(row)), {})[row["metric"]] = text
    tables = []
    for name, arms in datasets.items():
        metrics = list(next(iter(arms.values())))[:SHOWN_METRICS]
        rows = [[*arm, *(cells[metric] for metric in metrics)] for arm, cells in arms.items()]
        tables.append(f"\n{name}\n" + text_table(["Encoder", "Variant", *map(metric_title, metrics)], rows, labels=2))
    return "\n".join(tables) + "\n"


def variant_text(row: dict[str, str]) -> str:
    fraction = float(row.get("label_fraction") or 1)
    return f"{row['variant']}, {share_text(fraction)} of labels" if fraction < 1 else row["variant"]


def clinical_table(rows: Sequence[dict[str, str]]) -> str:
    """By image. clinical.csv has the rest."""
    lines: dict[tuple[str, ...], list[str]] = {}
    for row in rows:
        if row["level"] == "image" and row["metric"] in ("sensitivity", "specificity"):
            value, low, high = (float(row[name] or "nan") for name in ("value", "low", "high"))
            data = ", ".join(filter(None, (row["dataset"], row.get("target"))))
            cells = lines.setdefault((data, row["encoder"], variant_text(row), row["question"]), [])
            cells += [score_text(value), interval_text(low, high)]
    header = ["Data", "Encoder", "Variant", "Positive", "Sensitivity", "95% interval", "Specificity", "95% interval"]
    return text_table(header, [[*names, *cells] for names, cells in lines.items()], labels=4) + "\n"
