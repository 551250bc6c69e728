"""`uwfmil sweep` and `uwfmil report`."""

import os
from pathlib import Path

from uwfmil.cluster.graph import Task
from uwfmil.cluster.local import Pool
from uwfmil.core.errors import InputError
from uwfmil.core.files import require_space
from uwfmil.core.machine import cores, gpu_names
from uwfmil.core.messages import counted, say
from uwfmil.study.definition import Definition
from uwfmil.study.frozen import Frozen
from uwfmil.study.launch import Launch, find_ledger, ledger_for, start
from uwfmil.study.preflight import check_cohorts, pin_encoder, read_cohorts
from uwfmil.study.stamps import Stamps
from uwfmil.study.sweep_plan import MODULE, SweepPlanner

MOST_CPU_WORKERS = 8  # each holds a copy of torch and of its run's features


def sweep(definition: Definition, out: Path, cache: Path | None, launch: Launch, draw: bool) -> bool:
    """Whether it has run to its end, well or badly."""
    device, ledger = launch.checked_device(), ledger_for(out, MODULE)
    cache = Path(cache or os.environ.get("UWFMIL_CACHE") or out / "cache").absolute()
    cohorts = read_cohorts(definition.study)
    folds = check_cohorts(definition, cohorts)
    pins = {name: pin_encoder(wanted, cache) for name, wanted in definition.encoders.items()}
    stamps = Stamps(ledger.folder)
    planner = SweepPlanner(definition, cohorts, pins, stamps, out.absolute(), cache)
    plan = planner.plan(folds, device, draw)

    def before(to_do: list[Task]) -> None:
        needed = sum(planner.needs[task.group] / len(plan.groups[task.group]) for task in to_do)
        require_space(cache, needed, "free some, or put the cache elsewhere with --cache")
        stamps.save()
        for name, cohort in cohorts.items():
            Frozen(ledger, plan).keep_cohort(name, cohort)
        if to_do:
            runs = sum(task.stage == "head" for task in plan.tasks)
            say(f"{counted(runs, 'run')}; {len(to_do):,} of {counted(len(plan.tasks), 'task')} to do.")

    return start(out, ledger, plan, launch, _pool(launch, device), before)


def _pool(launch: Launch, device: str) -> Pool:
    gpus = [] if launch.slurm or device == "cpu" else gpu_names()
    return Pool(launch.workers or len(gpus) or min(cores(), MOST_CPU_WORKERS), gpus, ["uwfmil.study.device_tasks"])


def open_sweep(folder: Path) -> Frozen:
    ledger = find_ledger(folder)
    if (plan := ledger.current()[0]).module != MODULE:
        raise InputError(f"{folder} is not a sweep; give the folder that `uwfmil sweep --out` named.")
    return Frozen(ledger, plan)


def data_notes(frozen: Frozen) -> list[str]:
    """What the pixel checks found."""
    return [
        f"{task.arguments['dataset']}: {note}"
        for task in frozen.plan.tasks
        if task.stage == "split"
        for note in frozen.ledger.read("done", task.key).get("result", {}).get("notes", [])
    ]


def report(folder: Path) -> None:
    from uwfmil.study.merge import merge

    frozen = open_sweep(folder)
    frozen.ledger.finish(frozen.plan.tasks[-1], [], merge(frozen, draw=True), {})
