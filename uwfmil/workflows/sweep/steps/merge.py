"""Gathers whatever runs have finished into the tables and the report."""

from collections.abc import Callable, Iterable
from pathlib import Path

from uwfmil.cluster.graph import Plan, Task
from uwfmil.cluster.ledger import Ledger
from uwfmil.cluster.meter import gpu_hours
from uwfmil.cluster.step import Context, Needs, Outcome, Step
from uwfmil.cohort.covariates.variants import NO_ENCODER, image_variant
from uwfmil.core.arrays import is_whole
from uwfmil.core.errors import InputError, WorkError, listed
from uwfmil.core.files import read_json_if_there, write_json
from uwfmil.core.iterables import grouped
from uwfmil.core.keys import key_of
from uwfmil.core.messages import counted
from uwfmil.core.spreadsheet import read_csv
from uwfmil.core.version import code_version
from uwfmil.encoders.weights import Weights
from uwfmil.method import Method
from uwfmil.report.results.collected import ArmResults, SweepResults, TargetResults
from uwfmil.report.results.selection import counted_once, selected_arms
from uwfmil.report.settings import Clinical, Report
from uwfmil.workflows.outputs import find_ledger
from uwfmil.workflows.sweep.folder import SweepFolder
from uwfmil.workflows.sweep.published import PublishedFiles
from uwfmil.workflows.sweep.report_maps import ReportMaps
from uwfmil.workflows.sweep.steps.covariates import CovariateStep
from uwfmil.workflows.sweep.steps.head import HeadStep
from uwfmil.workflows.sweep.steps.split import SplitStep

MERGE_RECORD = "merged.json"  # which plan the tables describe, and which of its runs they lack
RUN_STAGES = (HeadStep.stage, CovariateStep.stage)  # each of their tasks is a row of results.csv
MERGED_STAGES = (SplitStep.stage, *RUN_STAGES)


class MergeStep(Step):
    """A sweep's last step. It writes the tables and the report, even if some runs have failed."""

    stage = "merge"
    default_needs = Needs("main", memory_gb=12)
    runs_after_failure = True

    runs: str  # a hash of the keys of all that it merges
    report: Report
    base_variant: str
    clinical: Clinical = Clinical()
    candidates: list[str] = []  # the variants that a grid made
    draw: bool  # the report, as well as the tables

    def key(self) -> str:
        return key_of(self.stage, self.runs, self.table_settings(), self.draw, code_version())

    def table_settings(self) -> tuple[object, ...]:
        """What the tables depend on, besides the runs. Stored merge records leave out what is at its default."""
        if self.clinical == Clinical() and not self.candidates:
            return (self.report,)
        return (self.report, self.clinical, self.candidates)

    def run(self, context: Context) -> Outcome:
        require_current(self, context)
        sweep = PlannedSweep(context.ledger, context.plan, self)
        return Outcome(published=sweep.merge(self.draw, context.on_results))


def require_current(last_step: Step, context: Context) -> None:
    """A job of an earlier submission must not publish over the results of a later one."""
    current, _ = context.ledger.current()
    if current.tasks[-1].key != last_step.key():
        raise WorkError(
            f"The study has been submitted again with other settings, and a new {last_step.stage} replaces this one."
        )


class PlannedSweep:
    """A sweep's folder together with its plan, from which the finished runs are read and merged."""

    def __init__(self, ledger: Ledger, plan: Plan, merge_step: MergeStep) -> None:
        self.ledger = ledger
        self.plan = plan
        self.merge_step = merge_step
        self.folder = SweepFolder(ledger)
        self._published = PublishedFiles(self.folder.out)
        self._record = ledger.folder / MERGE_RECORD
        merged = [task.key for task in plan.tasks if task.stage in MERGED_STAGES]
        self._tables_key = key_of(merged, *merge_step.table_settings())

    @classmethod
    def open(cls, out: Path) -> "PlannedSweep":
        ledger = find_ledger(out)
        plan, _ = ledger.current()
        if not plan.ends_with(MergeStep):
            raise InputError(f"{out} is not a sweep; give the folder that `uwfmil sweep --out` named.")
        ((_, merge_step),) = plan.steps(MergeStep)
        return cls(ledger, plan, merge_step)

    def missing_from_tables(self) -> list[str] | None:
        """The runs that the tables lack. None where there are no tables, or they are of another plan."""
        record = read_json_if_there(self._record)
        if record.get("key") != self._tables_key or not (self.folder.out / "summary.csv").exists():
            return None
        return record["missing"]

    def data_notes(self) -> list[str]:
        """What the pixel checks found."""
        notes = []
        for task, step in self.plan.steps(SplitStep):
            notes += [f"{step.dataset}: {note}" for note in self.ledger.result(task.key).get("notes", [])]
        return notes

    def merge(self, draw: bool, on_tables: Callable[[], None] = lambda: None) -> list[Path]:
        """Returns the files that it wrote. If runs are missing, it writes all that it can and then raises.

        `on_tables` is called between writing the tables and drawing the report.
        """
        self._published.require_replaceable(with_report=draw)
        results = self.collect()
        missing_before = self.missing_from_tables()
        self._require_no_loss(results, missing_before)
        if missing_before != results.missing:
            self._published.remove_report()  # it must never lie beside tables that it does not describe

        written = self.write_tables(results)
        write_json(self._record, {"key": self._tables_key, "missing": results.missing})
        written.append(self._record)
        on_tables()
        if draw and any(target.finished for target in results.datasets):
            written.append(self._published.write_report(results))
        if results.missing:
            raise WorkError(f"The tables lack {len(results.missing):,} of the runs: {listed(results.missing, 8)}.")
        return written

    def write_tables(self, results: SweepResults) -> list[Path]:
        return self._published.write_tables(results)

    def collect(self) -> SweepResults:
        """Reads the outputs of every run that has finished."""
        heads = self._heads()
        targets = self._targets(self._map_source(heads))
        arms: dict[tuple[object, ...], ArmResults] = {}
        missing = []
        runs: list[tuple[Task, HeadStep | CovariateStep]] = [*heads, *self.plan.steps(CovariateStep)]
        for task, head in runs:
            arm_key = (head.dataset, head.target, head.encoder, head.variant, head.fraction)
            if arm_key not in arms:
                arms[arm_key] = self._empty_arm(head)
            arm = arms[arm_key]
            arm.planned += 1

            target = targets.get((head.dataset, head.target))
            result = self.ledger.result(task.key)
            # The tables need a run's outputs alone, and not its model.
            if target and result and is_whole(self.folder.out / result["outputs"]):
                outputs = self.folder.out / result["outputs"]
                arm.runs.append(target.read_run(head.seed, head.fold, head.fraction, result["model"], outputs))
            else:
                missing.append(task.id.removeprefix("head/"))
        _require_one_set_of_weights(arms.values())

        for target_key, target in targets.items():
            own_arms = [arm for arm_key, arm in arms.items() if arm_key[:2] == target_key]
            target.every_arm = sorted(own_arms, key=lambda arm: not arm.is_base)
            target.every_arm = [counted_once(arm) for arm in (*target.every_arm, *selected_arms(target))]
        hours = gpu_hours(self.ledger)
        return SweepResults(list(targets.values()), missing, self.merge_step.report, self.plan.code, hours)

    def _map_source(self, heads: list[tuple[Task, HeadStep]]) -> ReportMaps | None:
        if not (heads and self.merge_step.report.maps):
            return None
        _, any_head = heads[0]
        return ReportMaps(self.folder, self.folder.out / any_head.features.cache)

    def _targets(self, map_source: ReportMaps | None) -> dict[tuple[str, str], TargetResults]:
        """By data set and target, for each data set that has passed its checks. They have no runs yet."""
        targets = {}
        for task, step in self.plan.steps(SplitStep):
            if not self.ledger.is_intact(task):
                continue
            audit, facts = self.folder.split(task.key)
            for name, cohort in self.folder.cohort(step.cohort).by_target.items():
                targets[step.dataset, name] = TargetResults(
                    dataset=step.dataset,
                    target_name=name,
                    cohort=cohort,
                    shared_audit=audit,
                    facts=facts,
                    every_arm=[],
                    resamples=self.merge_step.report.resamples,
                    clinical=self.merge_step.clinical,
                    map_source=map_source,
                )
        return targets

    def _heads(self) -> list[tuple[Task, HeadStep]]:
        """In an order that does not depend on which of them had a GPU."""
        heads = sorted(self.plan.steps(HeadStep), key=lambda pair: pair[1].arm_number)
        ordered = []
        for family in grouped((head.family(), (task, head)) for task, head in heads).values():
            ordered += family
        return ordered

    def _empty_arm(self, head: HeadStep | CovariateStep) -> ArmResults:
        features = head.features
        return ArmResults(
            encoder=head.encoder,
            variant=head.variant,
            method=features.method if features else Method(),
            weights=features.weights if features else Weights(name=NO_ENCODER, library=""),
            is_base=head.variant == self.merge_step.base_variant,
            planned=0,
            runs=[],
            fraction=head.fraction,
            is_candidate=image_variant(head.variant) in self.merge_step.candidates,
        )

    def _require_no_loss(self, results: SweepResults, missing_before: list[str] | None) -> None:
        """Tables that are there are worth more than emptier ones."""
        if not results.datasets:
            raise WorkError("No data set has passed its checks, so there is nothing to merge.")
        table = self.folder.out / "results.csv"
        has_runs = len(results.missing) < sum(task.stage in RUN_STAGES for task in self.plan.tasks)
        if not has_runs and table.exists() and read_csv(table):
            raise WorkError(
                "No run of this study has its outputs, so the tables are left as they are; see `uwfmil status`."
            )
        if missing_before is None:
            return
        lost = set(results.missing) - set(missing_before)
        if lost:
            raise WorkError(
                f"The outputs of {counted(len(lost), 'run')} have been lost since the last merge, "
                "so the tables are left as they are; run the sweep again to make them."
            )


def _require_one_set_of_weights(arms: Iterable[ArmResults]) -> None:
    used: dict[str, set[str]] = {}
    for arm in arms:
        hashes = used.setdefault(arm.encoder, set())
        hashes.update(run.about["weights"] for run in arm.runs if arm.uses_images)
        if len(hashes) > 1:
            raise WorkError(
                f"{arm.encoder} was trained again during this sweep, so its runs are mixed; run the sweep again."
            )
