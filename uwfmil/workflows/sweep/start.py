"""Checks a study, plans it and starts it."""

from collections.abc import Callable
from functools import partial
from pathlib import Path

from uwfmil.cluster.graph import Plan, Task
from uwfmil.cluster.ledger import Ledger
from uwfmil.cluster.local import Pool
from uwfmil.cohort.cohort import Cohort
from uwfmil.core.files import require_space
from uwfmil.core.machine import cores, gpu_names
from uwfmil.core.messages import counted, say
from uwfmil.features.cache import named_cache
from uwfmil.workflows.launch import Launch, start
from uwfmil.workflows.outputs import ledger_for
from uwfmil.workflows.sweep.cache_users import register
from uwfmil.workflows.sweep.definition import ResolvedStudy
from uwfmil.workflows.sweep.earlier import keep_earlier_tables
from uwfmil.workflows.sweep.folder import SweepFolder
from uwfmil.workflows.sweep.plan import SweepPlanner
from uwfmil.workflows.sweep.preflight import check_cohorts, read_cohorts
from uwfmil.workflows.sweep.stamps import Stamps
from uwfmil.workflows.sweep.steps.encode import EncodeStep
from uwfmil.workflows.sweep.steps.head import HeadStep
from uwfmil.workflows.sweep.steps.merge import MERGED, MergeStep

MOST_CPU_WORKERS = 8  # each holds a copy of torch and of its run's features


def run_sweep(definition: ResolvedStudy, out: Path, cache: Path | None, launch: Launch, draw: bool) -> bool:
    """Whether it has run to its end, well or badly."""
    ledger = ledger_for(out, MergeStep)
    return start_planned(definition, read_cohorts(definition.datasets), ledger, cache, launch, draw, lambda plan: plan)


def start_planned(
    definition: ResolvedStudy,
    cohorts: dict[str, Cohort],
    ledger: Ledger,
    cache: Path | None,
    launch: Launch,
    draw: bool,
    finished: Callable[[Plan], Plan],
) -> bool:
    """`finished` makes the plan to run from the sweep's."""
    device, out, stamps = launch.checked_device(), ledger.folder.parent, Stamps(ledger.folder)
    cache = (named_cache(cache) or out / "cache").absolute()
    folds = check_cohorts(definition, cohorts)
    cohorts = stamps.traced(cohorts)
    planner = SweepPlanner(definition, cohorts, stamps, out.absolute(), cache, device)
    plan = finished(planner.plan(folds, draw))

    def before(to_do: list[Task]) -> None:
        needed = sum(planner.bytes[task.group] / len(plan.groups[task.group]) for task in to_do)
        require_space(cache, needed, "free some, or put the cache elsewhere with --cache")
        keep_earlier_tables(SweepFolder(ledger), cohorts, stamps)
        if any(task.stage == HeadStep.stage for task in to_do):
            ledger.folder.joinpath(MERGED).unlink(missing_ok=True)  # the tables no longer speak for this plan
        _restore_precisions(SweepFolder(ledger), plan)
        register(cache, out.absolute(), plan)
        stamps.save()
        for name, cohort in cohorts.items():
            SweepFolder(ledger).keep_cohort(planner.cohort_keys[name], cohort)
        if to_do:
            runs = sum(task.stage == HeadStep.stage for task in plan.tasks)
            say(f"{counted(runs, 'run')}; {len(to_do):,} of {counted(len(plan.tasks), 'task')} to do.")

    return start(out, ledger, plan, launch, _pool(launch, device), before)


def _restore_precisions(folder: SweepFolder, plan: Plan) -> None:
    """If the record of what `auto` meant is lost, the next worker must not choose anew."""
    done, restored = folder.ledger.keys("done"), set()
    for task, step in plan.steps(EncodeStep):
        token, is_auto = step.features.token, step.features.method.encode.precision == "auto"
        is_wanted = is_auto and token not in restored and task.key in done
        if is_wanted and (used := folder.ledger.result(task.key).get("precision")):
            folder.precision(token, partial(str, used))
            restored.add(token)


def _pool(launch: Launch, device: str) -> Pool:
    gpus = [] if launch.slurm or device == "cpu" else gpu_names()
    return Pool(launch.workers or len(gpus) or min(cores(), MOST_CPU_WORKERS), gpus, ["uwfmil.mil.run"])
