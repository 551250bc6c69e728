"""The commands that run a study, and report on it."""

import sys
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Option

from uwfmil.cli.options import (
    CohortFlags,
    DataFlag,
    Device,
    Folder,
    LaunchFlags,
    Out,
    StudyFile,
    StudyFlags,
    Workers,
    count_option,
)
from uwfmil.cli.printing import clinical_table, gain_table, grader_tables, summary_tables, variant_text
from uwfmil.core.errors import WorkError, listed
from uwfmil.core.messages import say
from uwfmil.core.spreadsheet import read_csv

if TYPE_CHECKING:
    from uwfmil.workflows.sweep.steps.merge import PlannedSweep


def sweep(
    data_flags: CohortFlags,
    study_flags: StudyFlags,
    launch_flags: LaunchFlags,
    study: StudyFile = None,
    data: DataFlag = None,
    seeds: Annotated[int | None, count_option("Seeds 0 to N - 1 (default: 3).", limit=1000)] = None,
    cache: Annotated[Path | None, Option(metavar="DIR", help="For images and features (default: OUT/cache).")] = None,
    no_report: Annotated[bool, Option("--no-report", help="Write the tables alone.")] = False,
    device: Device = "auto",
    out: Out = Path("runs/sweep"),
    workers: Workers = None,
) -> None:
    """Train and compare a head for each encoder, seed and fold.

    uwfmil sweep --data labels.csv --encoder vit-b-dinov3 --encoder resnet50
    """
    from uwfmil.workflows.launch import raise_if_failed
    from uwfmil.workflows.sweep.definition import resolve_study
    from uwfmil.workflows.sweep.start import run_sweep

    resolved = resolve_study(study, data_flags.settings(data), study_flags.overrides(seeds))
    printer = _ResultsPrinter(out)
    launch = replace(launch_flags.launch(device, workers), on_results=printer.show_scores)
    has_ended = run_sweep(resolved, out, cache, launch, with_report=not no_report)
    if has_ended:
        printer.finish()
        raise_if_failed(out)


def report(folder: Folder = Path("runs/sweep")) -> None:
    """Merge a sweep again, and draw its report.

    uwfmil report runs/sweep
    """
    from uwfmil.workflows.sweep.steps.merge import PlannedSweep

    planned = PlannedSweep.open(folder)
    printer = _ResultsPrinter(folder)
    try:
        written = planned.merge(draw=True, on_tables=printer.show_scores)
    except WorkError:  # with runs missing, there are still tables to show
        printer.finish()
        raise
    planned.ledger.finish(planned.plan.tasks[-1], [], written, {})
    printer.finish()


class _ResultsPrinter:
    """Prints a sweep's scores once, as soon as its tables are written, and at the end says where everything is."""

    def __init__(self, out: Path) -> None:
        self.out = out
        self.has_shown_scores = False

    def show_scores(self) -> None:
        if self.has_shown_scores:
            return
        planned = self._planned()
        if planned.missing_from_tables() is None:
            return
        self.has_shown_scores = True
        for note in planned.data_notes():
            say(note)
        print(gain_table(self.out / "comparisons.csv") + summary_tables(self.out / "summary.csv"))
        clinical = planned.merge_step.clinical
        if clinical.aim or clinical.referable:
            _show_operating_points(self.out / "clinical.csv")
        _show_graders(self.out / "grader-comparisons.csv")
        sys.stdout.flush()  # or a log would get them only after the report

    def finish(self) -> None:
        planned = self._planned()
        missing = planned.missing_from_tables()
        if missing is None:
            for note in planned.data_notes():
                say(note)
            return
        self.show_scores()
        page = self.out / "report.html"
        if page.exists():
            say(f"The tables are in {self.out}, and the report is {page}")
        else:
            say(f"The tables are in {self.out}.")
        if missing:
            say(f"Missing from them: {listed(missing, 8)}.")

    def _planned(self) -> "PlannedSweep":
        from uwfmil.workflows.sweep.steps.merge import PlannedSweep

        return PlannedSweep.open(self.out)


def _show_graders(table: Path) -> None:
    rows = read_csv(table) if table.exists() else []  # an earlier release's merge wrote none
    if rows:
        print(grader_tables(rows))


def _show_operating_points(table: Path) -> None:
    rows = [row for row in read_csv(table) if row["group"] == "all"]
    if not rows:
        return
    print(clinical_table(rows))
    with_notes = [row for row in rows if row["note"]]
    if with_notes:
        row = with_notes[0]
        which = f"{row['encoder']} ({variant_text(row)}), by {row['level']}"
        say(f"Warning: for {which}, {row['note']}. The note column of clinical.csv has every such case.")
