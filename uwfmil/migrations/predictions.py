"""Recognises what `predict` wrote in the releases that kept no record of their files."""

import csv
import re
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path

from PIL import Image

from uwfmil.core.spreadsheet import unguarded

SCORES_HEADER = ["metric", "value", "low", "high", "images"]
TABLE_HEADER = re.compile(
    r"image\n predicted\n (p_.*\n)* (label\n)? seen_in_training\n rejected\n"
    r"(unfamiliar\n)? (referable\n referable_probability\n)?",
    re.VERBOSE,
)
HEATMAP_SIDE = 768  # of the longer side of each view
LEGEND_HEIGHT = 64


def is_predictions_table(path: Path, known_labels: Mapping[str, Collection[str]]) -> bool:
    """Whether it has predict's columns and no others, and no label but those that the input gives each image."""
    header, rows = _read(path)
    if not TABLE_HEADER.fullmatch("".join(f"{name}\n" for name in header)):
        return False
    for cells in rows:
        if len(cells) != len(header):
            return False
        row = dict(zip(header, cells, strict=True))
        label = row.get("label")
        if label and label not in known_labels.get(row["image"], ()):
            return False
        if row["seen_in_training"] not in ("", "yes") or row.get("unfamiliar", "") not in ("", "yes", "no"):
            return False
        if row["predicted"] and row["rejected"]:
            return False
    return True


def is_scores_table(path: Path, columns: Sequence[str]) -> bool:
    """`columns` are today's."""
    header, rows = _read(path)
    is_ours = header in (SCORES_HEADER, [*SCORES_HEADER, "seen_in_training"], list(columns))
    return is_ours and all(len(cells) == len(header) for cells in rows)


def is_heatmap(path: Path) -> bool:
    """One or two views side by side, over a legend, with none of the metadata that an image editor adds."""
    try:
        with Image.open(path) as picture:
            width, height = picture.size
            is_plain = picture.format == "PNG" and picture.mode == "RGB" and not picture.info
    except (OSError, Image.DecompressionBombError):
        return False
    return is_plain and (height == HEATMAP_SIDE + LEGEND_HEIGHT or width in (HEATMAP_SIDE, 2 * HEATMAP_SIDE))


def _read(path: Path) -> tuple[list[str], list[list[str]]]:
    """The header and the other rows. Both are empty for what is not a CSV file in UTF-8."""
    try:
        with path.open(newline="", encoding="utf-8") as file:
            lines = [list(map(unguarded, cells)) for cells in csv.reader(file)]
    except (UnicodeDecodeError, csv.Error):
        return [], []
    if not lines:
        return [], []
    return lines[0], lines[1:]
