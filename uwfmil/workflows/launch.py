"""Starts a plan here or on Slurm, or only shows it, and says how it ended."""

import shlex
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from uwfmil.cluster.attempt import BAD_INPUT
from uwfmil.cluster.graph import Plan, Task
from uwfmil.cluster.ledger import Ledger
from uwfmil.cluster.local import Pool, run_locally
from uwfmil.cluster.profile import Profile, load_profile
from uwfmil.cluster.scheduler import require_slurm
from uwfmil.cluster.status import poll, read_status
from uwfmil.cluster.step import unfinished_tasks
from uwfmil.core.errors import InputError, WorkError
from uwfmil.core.machine import gpu_names, no_gpu_error
from uwfmil.core.messages import Pace, counted, progress, say
from uwfmil.workflows.outputs import find_ledger
from uwfmil.workflows.stages import STEPS

ALREADY_DONE = "Everything is already done."


@dataclass(frozen=True)
class Launch:
    """Where and how a command's plan is run: the flags that sweep, train, predict, pretrain and shard share."""

    slurm: bool = False
    wait: bool = False
    dry_run: bool = False
    profile: Path | None = None
    device: str = "auto"
    workers: int | None = None
    on_results: Callable[[], None] = lambda: None  # called, perhaps often, when the main results may be there

    def cluster(self) -> Profile:
        return load_profile(self.profile, STEPS)

    def checked_device(self) -> str:
        """`cpu` or `cuda`. A Slurm job that holds a GPU must use it, so there `auto` is what the profile asks for."""
        if self.device not in ("auto", "cpu", "cuda"):
            raise InputError(f"{self.device} is not a device; use auto, cpu or cuda.")
        if self.slurm:
            profile = self.cluster()
            if not self.dry_run:
                require_slurm()
            return profile.device if self.device == "auto" else self.device
        if self.profile:
            raise InputError("--profile describes a cluster; add --slurm, or leave it out.")
        if self.device != "cpu" and gpu_names():
            return "cuda"
        if self.device == "cuda":
            raise no_gpu_error()
        return "cpu"


def start(
    out: Path,
    ledger: Ledger,
    plan: Plan,
    launch: Launch,
    pool: Pool,
    before: Callable[[list[Task]], None],
) -> bool:
    """Returns whether the work has ended, well or not. False if it was only shown or queued.

    `before` is called with the unfinished tasks once the folder is locked, and may refuse them by raising.
    """
    if launch.dry_run:
        print(_preview(ledger, plan, launch))
        return False

    if not launch.slurm:
        task_count = run_locally(ledger, plan, pool, before, launch.on_results)
        _require_same_study(ledger.current()[0], plan, out)
        if task_count == 0:
            say(ALREADY_DONE)
        return True

    from uwfmil.cluster.submit import submit  # imports submitit, which a local run can do without

    for job_id in submit(ledger, plan, launch.cluster(), before):
        print(job_id, flush=True)
    current_plan, to_do = ledger.current()
    _require_same_study(current_plan, plan, out)
    if not to_do:
        say(ALREADY_DONE)
        return True
    if not launch.wait:
        say(f"You can log out. Follow it with: uwfmil status {shlex.quote(str(out))}")
        return False
    _wait(ledger, plan, out, launch.on_results)
    return True


def _preview(ledger: Ledger, plan: Plan, launch: Launch) -> str:
    """What --dry-run prints."""
    to_do = unfinished_tasks(ledger, plan, ledger.keys("done"))
    gpu_jobs = sum(task.needs.gpu for task in to_do)
    scripts = []
    if launch.slurm:
        from uwfmil.cluster.submit import preview_batches

        batches = preview_batches(ledger, plan, launch.cluster())
        gpu_jobs = sum(len(batch.elements) for batch in batches if batch.first_task.needs.gpu)
        scripts = [f"\n{batch.script()}" for batch in batches]

    keys_to_do = {task.key for task in to_do}
    lines = []
    for task in plan.tasks:
        state = "to do" if task.key in keys_to_do else "done"
        lines.append(f"{state:5}  {task.id}")
    lines.append(f"{counted(gpu_jobs, 'GPU job')}.")
    done = len(plan.tasks) - len(to_do)
    lines.append(f"{counted(len(plan.tasks), 'task')}: {done:,} done, {len(to_do):,} to do. Nothing was started.")
    return "\n".join([*lines, *scripts])


def _require_same_study(current: Plan, ours: Plan, out: Path) -> None:
    if current.tasks[-1].key != ours.tasks[-1].key:
        raise WorkError(
            f"Another study has since been started in {out}, and its results are not this one's; "
            "run this command again, with another --out to have both."
        )


def _wait(ledger: Ledger, plan: Plan, out: Path, on_results: Callable[[], None]) -> None:
    pace = None
    try:
        with progress("Tasks", len(plan.tasks)) as show:
            for status in poll(ledger):
                _require_same_study(status.plan, plan, out)
                counts = status.counts()
                done = counts.pop("done")
                pace = pace or Pace(len(plan.tasks), start=done)
                states = [f"{count:,} {state}" for state, count in counts.items() if count]
                show(done, ", ".join(filter(None, [*states, pace.text(done)])))
                if done == len(plan.tasks) - 1:
                    on_results()
    except KeyboardInterrupt:
        folder = shlex.quote(str(out))
        raise KeyboardInterrupt(
            f"The jobs are still running; see `uwfmil status {folder}`, or `uwfmil cancel {folder}`."
        ) from None


def raise_if_failed(out: Path) -> None:
    """For a plan that has ended. It raises the first cause of failure, if there is one."""
    status = read_status(find_ledger(out))
    advice = f"see `uwfmil status {shlex.quote(str(out))}`."
    failures = status.failures
    if not failures:
        if status.active:
            raise WorkError(f"Some tasks have not ended; {advice}")
        return
    first = failures[0]
    if first.cause == BAD_INPUT:
        raise InputError(first.message)
    detail = first.cause
    if first.message:
        detail += f": {first.message.rstrip('.')}"
    raise WorkError(f"{first.task.id} failed ({detail}). {counted(len(failures), 'task')} did not finish; {advice}")
