"""Checks a study, plans it and starts it."""

from collections import Counter
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from pathlib import Path

from uwfmil.cluster.graph import Plan, Task
from uwfmil.cluster.ledger import Ledger
from uwfmil.cluster.local import Pool
from uwfmil.cohort.cohort import Cohort
from uwfmil.core.errors import InputError
from uwfmil.core.files import require_space
from uwfmil.core.machine import cores, gpu_names
from uwfmil.core.messages import counted, say
from uwfmil.features.cache import named_cache
from uwfmil.mil.saved.locations import MODELS
from uwfmil.report.projection.launch import compiling_meanwhile
from uwfmil.workflows.launch import Launch, start
from uwfmil.workflows.outputs import ledger_for
from uwfmil.workflows.sweep.cache_users import register
from uwfmil.workflows.sweep.definition import ResolvedStudy, require_within_limit
from uwfmil.workflows.sweep.earlier import keep_earlier_tables
from uwfmil.workflows.sweep.folder import SweepFolder
from uwfmil.workflows.sweep.plan import SweepPlanner
from uwfmil.workflows.sweep.preflight import check_clinical, check_cohort, count_folds, count_runs, read_cohorts
from uwfmil.workflows.sweep.published import PublishedFiles
from uwfmil.workflows.sweep.stamps import ImageStamps
from uwfmil.workflows.sweep.steps.encode import EncodeStep
from uwfmil.workflows.sweep.steps.merge import MERGE_RECORD, RUN_STAGES, MergeStep

MAX_CPU_WORKERS = 8  # each holds a copy of torch and of its run's features


def run_sweep(study: ResolvedStudy, out: Path, cache: Path | None, launch: Launch, with_report: bool) -> bool:
    """Returns whether it has run to its end, well or badly, as against being shown or queued."""
    ledger = ledger_for(out, MergeStep)
    return start_planned(study, read_cohorts(study.datasets), ledger, cache, launch, with_report)


def start_planned(
    study: ResolvedStudy,
    cohorts: dict[str, Cohort],
    ledger: Ledger,
    cache: Path | None,
    launch: Launch,
    with_report: bool,
    adapt: Callable[[Plan], Plan] | None = None,
) -> bool:
    """`adapt` makes another command's plan from the sweep's."""
    folder = SweepFolder(ledger)
    cache_folder = (named_cache(cache) or folder.out / "cache").absolute()
    device = launch.checked_device()

    require_within_limit(count_runs(study.arms, cohorts, len(study.label_fractions)))
    PublishedFiles(folder.out).require_replaceable(with_report=with_report)
    _require_no_file_at(folder.out / MODELS, "--out")
    _require_no_file_at(cache_folder, "--cache")
    check_clinical(study.clinical, cohorts.values())
    for name in dict.fromkeys(arm.dataset for arm in study.arms):
        check_cohort(name, cohorts[name], study.images)

    stamps = ImageStamps(ledger.folder)
    cohorts = stamps.trace(cohorts)
    planner = SweepPlanner(study, cohorts, stamps, folder.out, cache_folder, device)
    plan = planner.plan(with_report=with_report)
    if adapt:
        plan = adapt(plan)

    background = ExitStack()

    def before_start(to_do: list[Task]) -> None:
        """Runs once the folder is claimed, and never in a dry run."""
        needed = sum(planner.cache_bytes[task.group] / len(plan.groups[task.group]) for task in to_do)
        require_space(cache_folder, needed, "free some, or put the cache elsewhere with --cache")
        keep_earlier_tables(folder, cohorts, stamps)
        if any(task.stage in RUN_STAGES for task in to_do):
            (ledger.folder / MERGE_RECORD).unlink(missing_ok=True)  # the tables no longer describe this plan
        _restore_precisions(folder, plan)
        register(cache_folder, folder.out, plan)
        stamps.save()
        for dataset in planner.datasets.values():
            folder.write_cohort(dataset.cohort_key, dataset.cohort)
        if to_do:
            runs = sum(task.stage in RUN_STAGES for task in plan.tasks)
            say(f"{counted(runs, 'run')}; {len(to_do):,} of {counted(len(plan.tasks), 'task')} to do.")
        if to_do and with_report and not launch.slurm:
            background.enter_context(compiling_meanwhile(_points_in_umap(study, cohorts)))

    with background:
        return start(folder.out, ledger, plan, launch, _pool(launch, device), before_start)


def _points_in_umap(study: ResolvedStudy, cohorts: dict[str, Cohort]) -> int:
    """About as many as the largest of the report's pictures will have. Each shows one test fold of each arm."""
    arms = Counter(arm.dataset for arm in study.arms)
    return max(count * len(cohorts[name].examples) // count_folds(cohorts[name]) for name, count in arms.items())


def _require_no_file_at(folder: Path, flag: str) -> None:
    if folder.is_file():
        raise InputError(f"{folder} is a file, where a folder is needed; move it, or choose another {flag}.")


def _restore_precisions(folder: SweepFolder, plan: Plan) -> None:
    """If the record of what `auto` meant is lost, a finished task still knows, and no worker must choose anew."""
    done = folder.ledger.keys("done")
    restored = set()
    for task, step in plan.steps(EncodeStep):
        weights_id = step.features.weights_id
        if step.features.method.encode.precision != "auto" or weights_id in restored or task.key not in done:
            continue
        used = folder.ledger.result(task.key).get("precision")
        if used:
            folder.precision(weights_id, partial(str, used))
            restored.add(weights_id)


def _pool(launch: Launch, device: str) -> Pool:
    gpus = []
    if device == "cuda" and not launch.slurm:
        gpus = gpu_names()
    workers = launch.workers or len(gpus) or min(cores(), MAX_CPU_WORKERS)
    return Pool(workers, gpus, ["uwfmil.mil.run"])
