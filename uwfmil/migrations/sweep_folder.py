"""What releases 8465f5d and c35ff6e left in the folders of `sweep` and `export`.

They kept no record of the files that they wrote, so those are recognised by their content.
"""

import csv
import re
from collections.abc import Collection
from pathlib import Path

from uwfmil.core.files import file_name
from uwfmil.core.keys import HASH_MARK

_RUN = "dataset,encoder,variant,seed,fold,"
_TABLE_HEADERS = {
    "results.csv": _RUN + "model,qwk,auroc,",
    "predictions.csv": _RUN + "image,label,predicted",
    "validation.csv": _RUN + "image,label,predicted",
    "thresholds.csv": _RUN + "question,level,threshold,",
    "summary.csv": "dataset,encoder,variant,metric,mean,std,",
    "clinical.csv": "dataset,encoder,variant,level,group,metric,",
    "decision-curve.csv": "dataset,encoder,variant,question,probability,",
    "comparisons.csv": "dataset,metric,encoder_a,variant_a,",
    "rejected.csv": "dataset,image,reason",
    "subsets.csv": "dataset,seed,fold,image,split,label_fraction",
    "splits.csv": "dataset,fold,image,patient,split\n",
}
_REPORT_ENDING = b'<h2 id="record">Weights, settings and versions</h2>'
_REPORT_SUFFIXES = {"tables": (".csv", ".md", ".tex", ".txt"), "figures": (".png", ".pdf"), "attention": (".csv",)}
_CLOSING_TABLES = ("weights", "settings", "versions", "defaults", "compute")


def shared_model_folder(folder: str) -> str:
    """Where the releases kept these models: names that cleaned to the same file name shared one folder."""
    return re.sub(f"{HASH_MARK}[0-9a-f]+", "", folder)


def is_released_stamp(stamp: str) -> bool:
    """Their stamps had a file's size and time, and not its inode or change time."""
    return stamp.count(":") == 1


def is_released_table(path: Path) -> bool:
    header = _TABLE_HEADERS.get(path.name)
    return header is not None and _first_line(path).startswith(header)


def is_released_report(path: Path) -> bool:
    return path.name == "report.html" and path.is_file() and _REPORT_ENDING in path.read_bytes()


def released_report_stems(out: Path) -> set[str]:
    """How the names of the report's tables and figures begin: with a data set, and its target if it has several."""
    summary = out / "summary.csv"
    if not summary.is_file() or not is_released_table(summary):
        return set()
    stems = set()
    for row in _rows(summary):
        name = f"{row['dataset']}, {row['target']}" if row.get("target") else row["dataset"]
        stems.add(f"{file_name(name)}-")
    return stems


def is_released_report_part(path: Path, stems: Collection[str]) -> bool:
    """Whether a file in tables/, figures/ or attention/ is named as the releases named theirs."""
    if path.suffix not in _REPORT_SUFFIXES.get(path.parent.name, ()):
        return False
    is_closing_table = path.parent.name == "tables" and path.stem in _CLOSING_TABLES
    return is_closing_table or path.name.startswith(tuple(stems))


def released_export_files(folder: Path) -> set[str]:
    """The names of the files in a folder of exported bags. It is empty unless bags.csv is one that `export` wrote."""
    table = folder / "bags.csv"
    if not table.is_file() or not _first_line(table).startswith("file,image,"):
        return set()
    names = {row["file"] for row in _rows(table)}
    if not names or not all(name.endswith((".h5", ".pt")) for name in names):
        return set()
    return {table.name, *names}


def _first_line(path: Path) -> str:
    with path.open("rb") as file:
        return file.readline(1000).decode(errors="replace")


def _rows(path: Path) -> list[dict[str, str]]:
    with path.open(newline="", encoding="utf-8", errors="replace") as file:
        return list(csv.DictReader(file, restval=""))
