"""The commands that run a study, and report on it."""

from pathlib import Path
from typing import Annotated, Literal

from typer import Argument, Option

from uwfmil.cli.options import (
    CohortFlags,
    Device,
    Folder,
    LaunchFlags,
    Out,
    Workers,
    count_option,
    name_option,
    pairs,
    set_option,
)
from uwfmil.cli.printing import summary_tables
from uwfmil.core.errors import listed
from uwfmil.core.messages import say


def sweep(
    flags: CohortFlags,
    where: LaunchFlags,
    study: Annotated[Path | None, Argument(metavar="STUDY", help="A study file (default: uwfmil.toml).")] = None,
    data: Annotated[str | None, Option("--data", metavar="DATA", help="A table, or class folders.")] = None,
    encoder: Annotated[list[str] | None, name_option("A preset, timm:NAME, hf:REPO, file or run. Repeatable.")] = None,
    weights: Annotated[list[str] | None, Option(metavar="ENCODER=PATH", help="A copy on disk. Repeatable.")] = None,
    seeds: Annotated[int | None, count_option("Seeds 0 to N - 1 (default: 3).")] = None,
    recipe: Annotated[Literal["paper", "strong"] | None, Option(help="The head's settings (default: paper).")] = None,
    cache: Annotated[Path | None, Option(metavar="DIR", help="For images and features (default: OUT/cache).")] = None,
    no_report: Annotated[bool, Option("--no-report", help="Write the tables alone.")] = False,
    device: Device = "auto",
    changes: Annotated[list[str] | None, set_option("head.epochs=50")] = None,
    out: Out = Path("runs/sweep"),
    workers: Workers = None,
) -> None:
    """Train and compare a head for each encoder, seed and fold.

    uwfmil sweep --data labels.csv --encoder vit-b-dinov3 --encoder resnet50
    """
    from uwfmil.core.config import merged, parse_assignments
    from uwfmil.workflows.launch import conclude
    from uwfmil.workflows.sweep.definition import define
    from uwfmil.workflows.sweep.start import run_sweep

    own = {"encoders": encoder, "recipe": recipe, "weights": pairs(weights, "--weights"), "seeds": [*range(seeds or 0)]}
    flagged = {f"sweep.{name}": value for name, value in own.items() if value}
    overrides = merged(parse_assignments(changes or ()), flagged)
    if run_sweep(
        define(study, flags.settings(data), overrides), out, cache, where.launch(device, workers), not no_report
    ):
        _show_results(out)
        conclude(out)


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
        page = out / "report.html"
        say(f"The tables are in {out}" + (f", and the report is {page}" if page.exists() else "."))
        if missing:
            say(f"Missing from them: {listed(missing, 8)}.")
