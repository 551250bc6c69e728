"""Gathers whatever runs have finished into the tables and the report."""

import shutil
from pathlib import Path

from uwfmil.cluster.attempt import Outcome
from uwfmil.cluster.graph import Task
from uwfmil.cohort.folders import OUTPUT_MARK
from uwfmil.core.errors import WorkError, listed
from uwfmil.core.settings import Report
from uwfmil.report.collected import Arm, Collected, Data
from uwfmil.report.results import write_results
from uwfmil.study.frozen import Frozen


def collect(frozen: Frozen) -> Collected:
    ledger, shared = frozen.ledger, frozen.plan.shared
    settings, datasets, missing = Report(**shared["report"]), {}, []
    for task in (task for task in frozen.plan.tasks if task.stage == "split" and ledger.is_intact(task)):
        name = task.arguments["dataset"]
        datasets[name] = Data(name, frozen.cohort(name), *frozen.split(task.key), [], settings.resamples)
    arms: dict[tuple[str, ...], Arm] = {}
    for task in (task for task in frozen.plan.tasks if task.stage == "head"):
        dataset, encoder, variant, seed, fold = (
            task.arguments[key] for key in ("dataset", "encoder", "variant", "seed", "fold")
        )
        if (dataset, encoder, variant) not in arms:
            method, is_base = frozen.method(task.arguments["method"]), variant == shared["base_variant"]
            arms[dataset, encoder, variant] = Arm(encoder, variant, method, frozen.weights(encoder), is_base, 0, [])
        arm = arms[dataset, encoder, variant]
        arm.planned += 1
        if dataset in datasets and ledger.is_intact(task):
            result = ledger.read("done", task.key)["result"]
            arm.runs.append(datasets[dataset].read_run(seed, fold, result["model"], frozen.out / result["outputs"]))
        else:
            missing.append(task.id.removeprefix("head/"))
    for name, data in datasets.items():
        data.arms = sorted((arm for key, arm in arms.items() if key[0] == name), key=lambda arm: not arm.is_base)
    return Collected(list(datasets.values()), missing, settings, frozen.plan.code)


def merge(frozen: Frozen, draw: bool) -> list[Path]:
    """Raises, after writing all that it can, if runs are missing."""
    collected = collect(frozen)
    # With nothing to show, the tables of an earlier study are worth more than empty ones.
    if not collected.datasets:
        raise WorkError("No data set has passed its checks, so there is nothing to merge.")
    _remove_outdated_report(frozen, collected)
    written = write_results(collected, frozen.out)
    frozen.keep_merged(collected.missing)
    if draw and len(collected.missing) < sum(task.stage == "head" for task in frozen.plan.tasks):
        from uwfmil.report.page import write_report

        written.append(write_report(collected, frozen.out))
    if collected.missing:
        raise WorkError(f"The tables lack {len(collected.missing):,} of the runs: {listed(collected.missing, 8)}.")
    return written


def _remove_outdated_report(frozen: Frozen, collected: Collected) -> None:
    """A report must never stand beside tables that it does not describe."""
    if not frozen.is_merged() or frozen.merged()["missing"] != collected.missing:
        (frozen.out / "report.html").unlink(missing_ok=True)
        for folder in (frozen.out / name for name in ("tables", "figures", "attention")):
            if (folder / OUTPUT_MARK).exists():
                shutil.rmtree(folder)


def merge_task(frozen: Frozen, task: Task) -> Outcome:
    if frozen.ledger.current()[0].tasks[-1].key != task.key:
        raise WorkError("The study has been submitted again with other settings, and its new merge replaces this one.")
    return Outcome(published=merge(frozen, task.arguments["draw"]))
