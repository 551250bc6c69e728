"""Gathers whatever runs have finished into the tables and the report."""

import shutil
from collections.abc import Iterable, Iterator
from pathlib import Path

from uwfmil.cluster.graph import Plan, Task
from uwfmil.cluster.ledger import Ledger
from uwfmil.cluster.meter import gpu_hours
from uwfmil.cluster.step import Context, Needs, Outcome, Step
from uwfmil.cohort.folders import OUTPUT_MARK
from uwfmil.core.arrays import is_whole
from uwfmil.core.errors import InputError, WorkError, listed
from uwfmil.core.files import read_json_if_there, write_json
from uwfmil.core.iterables import grouped
from uwfmil.core.keys import key_of
from uwfmil.core.messages import counted
from uwfmil.core.spreadsheet import read_csv
from uwfmil.core.version import code_version
from uwfmil.report.results.collected import ArmResults, SweepResults, TargetResults
from uwfmil.report.results.selection import counted_once, selected_arms
from uwfmil.report.settings import Clinical, Report
from uwfmil.report.tables.csv_files import write_results
from uwfmil.workflows.outputs import find_ledger
from uwfmil.workflows.sweep.folder import SweepFolder
from uwfmil.workflows.sweep.steps.head import HeadStep
from uwfmil.workflows.sweep.steps.split import SplitStep

MERGED = "merged.json"
REPORT_FOLDERS = ("tables", "figures", "attention")


class MergeStep(Step):
    stage = "merge"
    default_needs = Needs("main", memory_gb=12)
    runs_after_failure = True

    runs: str  # a hash of the keys of all that it merges
    report: Report
    base_variant: str
    clinical: Clinical = Clinical()
    candidates: list[str] = []  # the variants that a grid made
    draw: bool

    def key(self) -> str:
        return key_of(self.stage, self.runs, self.table_settings(), self.draw, code_version())

    def table_settings(self) -> tuple[object, ...]:
        """What the tables depend on, besides the runs."""
        is_plain = self.clinical == Clinical() and not self.candidates
        return (self.report,) if is_plain else (self.report, self.clinical, self.candidates)

    def run(self, context: Context) -> Outcome:
        require_current(self, context)
        return Outcome(published=PlannedSweep(context.ledger, context.plan, self).merge(self.draw))


def require_current(last: Step, context: Context) -> None:
    if context.ledger.current()[0].tasks[-1].key != last.key():
        raise WorkError(
            f"The study has been submitted again with other settings, and a new {last.stage} replaces this one."
        )


class PlannedSweep:
    def __init__(self, ledger: Ledger, plan: Plan, last: MergeStep) -> None:
        self.ledger, self.plan, self.folder, self.last = ledger, plan, SweepFolder(ledger), last
        merged = [task.key for task in plan.tasks if task.stage in (SplitStep.stage, HeadStep.stage)]
        self._key, self._record = key_of(merged, *last.table_settings()), ledger.folder / MERGED

    @classmethod
    def open(cls, out: Path) -> "PlannedSweep":
        ledger = find_ledger(out)
        if not (plan := ledger.current()[0]).ends_with(MergeStep):
            raise InputError(f"{out} is not a sweep; give the folder that `uwfmil sweep --out` named.")
        return cls(ledger, plan, plan.steps(MergeStep)[0][1])

    def missing_from_tables(self) -> list[str] | None:
        """None where there are no tables, or they are of another plan."""
        record = read_json_if_there(self._record)
        is_ours = record.get("key") == self._key and (self.folder.out / "summary.csv").exists()
        return record["missing"] if is_ours else None

    def data_notes(self) -> list[str]:
        """What the pixel checks found."""
        return [
            f"{step.dataset}: {note}"
            for task, step in self.plan.steps(SplitStep)
            for note in self.ledger.result(task.key).get("notes", [])
        ]

    def _data(self) -> Iterator[TargetResults]:
        for task, step in self.plan.steps(SplitStep):
            if self.ledger.is_intact(task):
                whole, (audit, facts) = self.folder.cohort(step.cohort), self.folder.split(task.key)
                for target, cohort in whole.by_target.items():
                    yield TargetResults(
                        dataset=step.dataset,
                        target_name=target,
                        cohort=cohort,
                        shared_audit=audit,
                        facts=facts,
                        every_arm=[],
                        resamples=self.last.report.resamples,
                        clinical=self.last.clinical,
                    )

    def _heads(self) -> list[tuple[Task, HeadStep]]:
        """In an order that does not depend on which of them had a GPU."""
        heads = sorted(self.plan.steps(HeadStep), key=lambda pair: pair[1].place)
        families = grouped((head.family(), (task, head)) for task, head in heads)
        return [pair for family in families.values() for pair in family]

    def collect(self) -> SweepResults:
        datasets, missing = {(data.dataset, data.target_name): data for data in self._data()}, []
        arms: dict[tuple[object, ...], ArmResults] = {}
        for task, head in self._heads():
            key = head.dataset, head.target, head.encoder, head.variant, head.fraction
            arm = arms.setdefault(key, self._empty_arm(head))
            arm.planned += 1
            data, result = datasets.get((head.dataset, head.target)), self.ledger.result(task.key)
            # The tables need its outputs alone, and not its model.
            if data and result and is_whole(outputs := self.folder.out / result["outputs"]):
                arm.runs.append(data.read_run(head.seed, head.fold, head.fraction, result["model"], outputs))
            else:
                missing.append(task.id.removeprefix("head/"))
        _require_one_set_of_weights(arms.values())
        for names, data in datasets.items():
            own = (arm for key, arm in arms.items() if key[:2] == names)
            data.every_arm = sorted(own, key=lambda arm: not arm.is_base)
            data.every_arm = [counted_once(arm) for arm in (*data.every_arm, *selected_arms(data))]
        return SweepResults(list(datasets.values()), missing, self.last.report, self.plan.code, gpu_hours(self.ledger))

    def _empty_arm(self, head: HeadStep) -> ArmResults:
        return ArmResults(
            encoder=head.encoder,
            variant=head.variant,
            method=head.features.method,
            weights=head.features.weights,
            is_base=head.variant == self.last.base_variant,
            planned=0,
            runs=[],
            fraction=head.fraction,
            is_candidate=head.variant in self.last.candidates,
        )

    def merge(self, draw: bool) -> list[Path]:
        """Raises, after writing all that it can, if runs are missing."""
        collected, out = self.collect(), self.folder.out
        # With nothing to show, the tables of an earlier study are worth more than empty ones.
        if not collected.datasets:
            raise WorkError("No data set has passed its checks, so there is nothing to merge.")
        has_runs = any(arm.runs for data in collected.datasets for arm in data.every_arm)
        if not has_runs and (out / "results.csv").exists() and read_csv(out / "results.csv"):
            raise WorkError(
                "No run of this study has its outputs, so the tables are left as they are; see `uwfmil status`."
            )
        if (before := self.missing_from_tables()) is not None and (lost := set(collected.missing) - set(before)):
            remedy = "so the tables are left as they are; run the sweep again to make them"
            raise WorkError(
                f"The outputs of {counted(len(lost), 'run')} have been lost since the last merge, {remedy}."
            )
        if before != collected.missing:
            _remove_report(out)
        written = write_results(collected, out)
        write_json(self._record, {"key": self._key, "missing": collected.missing})
        written.append(self._record)
        if draw and any(data.finished for data in collected.datasets):
            from uwfmil.report.page.write import write_report

            written.append(write_report(collected, out))
        if collected.missing:
            raise WorkError(f"The tables lack {len(collected.missing):,} of the runs: {listed(collected.missing, 8)}.")
        return written


def _require_one_set_of_weights(arms: Iterable[ArmResults]) -> None:
    used: dict[str, set[str]] = {}
    for arm in arms:
        used.setdefault(arm.encoder, set()).update(run.about["weights"] for run in arm.runs)
    if mixed := [name for name, hashes in used.items() if len(hashes) > 1]:
        raise WorkError(f"{mixed[0]} was trained again during this sweep, so its runs are mixed; run the sweep again.")


def _remove_report(out: Path) -> None:
    """A report must never stand beside tables that it does not describe."""
    (out / "report.html").unlink(missing_ok=True)
    for folder in (out / name for name in REPORT_FOLDERS):
        if (folder / OUTPUT_MARK).exists():
            shutil.rmtree(folder)
