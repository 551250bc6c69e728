"""The tables that `predict` writes: its predictions and its scores. Neither replaces a file that is not its own."""

from collections.abc import Iterator
from pathlib import Path

from uwfmil.cohort.entries import Listing
from uwfmil.cohort.settings import Dataset
from uwfmil.core.errors import InputError
from uwfmil.core.files import Json
from uwfmil.core.ownership import OwnFiles
from uwfmil.core.spreadsheet import write_csv
from uwfmil.migrations.predictions import is_predictions_table, is_scores_table
from uwfmil.report.results.promises import estimate_of
from uwfmil.report.results.site import Site
from uwfmil.targets.base import Target
from uwfmil.workflows.predict.inputs import Truth
from uwfmil.workflows.predict.table import PredictionTable

SCORE_COLUMNS = (
    *("metric", "value", "low", "high", "images", "seen_in_training"),
    *("question", "level", "group", "cases", "positives", "card", "card_low", "card_high", "aim", "met"),
)


class TableFiles:
    """NAME.csv and NAME-scores.csv. Making one checks that both may be written."""

    def __init__(self, out: Path, listing: Listing, spec: Dataset, truth: Truth, target: Target) -> None:
        if out.is_dir() or out.suffix.lower() != ".csv":
            raise InputError(f"{out} is not a CSV file's name; give --out one like predictions.csv.")
        self.table = out
        self.scores = out.with_name(f"{out.stem}-scores.csv")
        written = [self.table, self.scores] if truth.labels else [self.table]
        for path in written:
            if path.exists() and path.samefile(listing.source):
                raise InputError(f"{path} is the table of images itself; give --out another name.")

        def recognise(path: Path) -> bool:
            if path == self.scores:
                return is_scores_table(path, SCORE_COLUMNS)
            return is_predictions_table(path, _labels_in_input(listing, spec, truth, target))

        self.own = OwnFiles(out.parent, recognise)
        self.own.require_replaceable(path.name for path in written)
        # Other commands record their files too, and a sweep's predictions.csv is not ours to replace.
        for path in written:
            if self.own.owns(path.name) and not self._has_our_header(path):
                raise InputError(f"{path} is another command's, and would be replaced; choose another --out.")

    def _has_our_header(self, path: Path) -> bool:
        start = b"metric,value," if path == self.scores else b"image,predicted,"
        with path.open("rb") as file:
            return file.read(len(start)) == start

    def write(self, table: PredictionTable, site: Site) -> list[Path]:
        """Returns the files that it wrote."""
        with self.own.writing() as drafts:
            write_csv(drafts / self.table.name, table.columns, table.rows)
            if site.figures:
                write_csv(drafts / self.scores.name, SCORE_COLUMNS, _score_rows(site))
        # An earlier table's scores must not be left beside this one.
        if not site.figures and self.own.owns(self.scores.name) and self._has_our_header(self.scores):
            self.scores.unlink()
        return [self.table, self.scores] if site.figures else [self.table]


def _score_rows(site: Site) -> Iterator[Json]:
    about = {"images": len(site.scored_rows), "seen_in_training": "yes" if site.is_scored_on_seen else ""}
    for figure in site.figures:
        row = figure._asdict() | figure.estimate._asdict() | about
        row["card"], row["card_low"], row["card_high"], _ = estimate_of(figure.promised)
        row["met"] = figure.verdict.value
        # So that a program which looks up the target's own AUROC by name never gets a question's.
        if figure.question and figure.metric in site.card.target.metrics:
            row["metric"] = f"question_{figure.metric}"
        yield row


def _labels_in_input(listing: Listing, spec: Dataset, truth: Truth, target: Target) -> dict[str, set[str]]:
    """By image, as a table shows them. Replacing a table that has only these loses no label."""
    found: dict[str, set[str]] = {entry.name: set() for entry in listing.entries}
    label_column = spec.relabelled([entry.label for entry in listing.entries])
    for index, (entry, text) in enumerate(zip(listing.entries, label_column, strict=True)):
        labels = [truth.labels.get(index), target.parse(text) if text else None]
        found[entry.name] |= {str(target.cell(label)) for label in labels if label is not None}
    return found
