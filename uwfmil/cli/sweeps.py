"""The commands that run a study, and report on it."""

from pathlib import Path
from typing import Annotated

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
from uwfmil.cli.printing import clinical_table, summary_tables, variant_text
from uwfmil.core.errors import listed
from uwfmil.core.messages import say
from uwfmil.core.spreadsheet import read_csv


def sweep(
    flags: CohortFlags,
    how: StudyFlags,
    where: LaunchFlags,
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

    definition = resolve_study(study, flags.settings(data), how.overrides(seeds))
    if run_sweep(definition, out, cache, where.launch(device, workers), not no_report):
        _show_results(out)
        raise_if_failed(out)


def report(folder: Folder = Path("runs/sweep")) -> None:
    """Merge a sweep again, and draw its report.

    uwfmil report runs/sweep
    """
    from uwfmil.workflows.sweep.steps.merge import PlannedSweep

    planned = PlannedSweep.open(folder)
    try:
        planned.ledger.finish(planned.plan.tasks[-1], [], planned.merge(draw=True), {})
    finally:
        _show_results(folder)


def _show_results(out: Path) -> None:
    from uwfmil.workflows.sweep.steps.merge import PlannedSweep

    planned = PlannedSweep.open(out)
    for note in planned.data_notes():
        say(note)
    if (missing := planned.missing_from_tables()) is not None:
        print(summary_tables(out / "summary.csv"))
        _show_operating_points(out, planned.last.clinical.aim is not None or bool(planned.last.clinical.referable))
        page = out / "report.html"
        say(f"The tables are in {out}" + (f", and the report is {page}" if page.exists() else "."))
        if missing:
            say(f"Missing from them: {listed(missing, 8)}.")


def _show_operating_points(out: Path, asked: bool) -> None:
    if asked and (rows := [row for row in read_csv(out / "clinical.csv") if row["group"] == "all"]):
        print(clinical_table(rows))
        if row := next((row for row in rows if row["note"]), None):
            which = f"{row['encoder']} ({variant_text(row)}), by {row['level']}"
            say(f"Warning: for {which}, {row['note']}. The note column of clinical.csv has every such case.")
