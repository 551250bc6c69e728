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
from uwfmil.core.messages import counted, progress, say
from uwfmil.workflows.outputs import find_ledger
from uwfmil.workflows.stages import STEPS


@dataclass(frozen=True)
class Launch:
    slurm: bool = False
    wait: bool = False
    dry_run: bool = False
    profile: Path | None = None
    device: str = "auto"
    workers: int | None = None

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
        if self.device == "cpu":
            return "cpu"
        if not (has_gpu := bool(gpu_names())) and self.device == "cuda":
            raise no_gpu_error()
        return "cuda" if has_gpu else "cpu"


def start(
    out: Path,
    ledger: Ledger,
    plan: Plan,
    launch: Launch,
    pool: Pool,
    before: Callable[[list[Task]], None],
) -> bool:
    """Whether the work has run to its end, as against being shown or queued."""
    if launch.dry_run:
        print(_preview(ledger, plan, launch))
        return False
    if not launch.slurm:
        if not run_locally(ledger, plan, pool, before):
            say("Everything is already done.")
        _require_ours(ledger.current()[0], plan, out)
        return True
    from uwfmil.cluster.submit import submit

    if job_ids := submit(ledger, plan, launch.cluster(), before):
        print("\n".join(job_ids), flush=True)
    _require_ours(ledger.current()[0], plan, out)
    if not ledger.current()[1]:
        say("Everything is already done.")
        return True
    folder = shlex.quote(str(out))
    if not launch.wait:
        say(f"You can log out. Follow it with: uwfmil status {folder}")
        return False
    try:
        _wait(ledger, plan, out)
    except KeyboardInterrupt:
        raise KeyboardInterrupt(
            f"The jobs are still running; see `uwfmil status {folder}`, or `uwfmil cancel {folder}`."
        ) from None
    return True


def _preview(ledger: Ledger, plan: Plan, launch: Launch) -> str:
    to_do = unfinished_tasks(ledger, plan, ledger.keys("done"))
    left, jobs, scripts = {task.key for task in to_do}, [[task] for task in to_do], []
    if launch.slurm:
        from uwfmil.cluster.submit import previewed

        batches = previewed(ledger, plan, launch.cluster())
        jobs, scripts = [job for batch in batches for job in batch.elements], [f"\n{b.script()}" for b in batches]
    lines = [f"{'to do' if task.key in left else 'done ':5}  {task.id}" for task in plan.tasks]
    gpu_jobs = sum(job[0].needs.gpu for job in jobs)
    lines.append(f"{counted(gpu_jobs, 'GPU job')}.")
    done = len(plan.tasks) - len(left)
    lines.append(f"{counted(len(plan.tasks), 'task')}: {done:,} done, {len(left):,} to do. Nothing was started.")
    return "\n".join([*lines, *scripts])


def _require_ours(current: Plan, plan: Plan, out: Path) -> None:
    if current.tasks[-1].key != plan.tasks[-1].key:
        raise WorkError(
            f"Another study has since been started in {out}, and its results are not this one's; "
            "run this command again, with another --out to have both."
        )


def _wait(ledger: Ledger, plan: Plan, out: Path) -> None:
    with progress("Tasks", len(plan.tasks)) as show:
        for status in poll(ledger):
            _require_ours(status.plan, plan, out)
            counts = status.counts()
            show(counts["done"], ", ".join(f"{n:,} {state}" for state, n in counts.items() if n and state != "done"))


def raise_if_failed(out: Path) -> None:
    """Raises the first cause of failure, if there is one."""
    status = read_status(find_ledger(out))
    if not (failures := status.failures):
        if status.active:
            raise WorkError(f"Some tasks have not ended; see `uwfmil status {shlex.quote(str(out))}`.")
        return
    first = failures[0]
    if first.cause == BAD_INPUT:
        raise InputError(first.message)
    detail = f"{first.cause}: {first.message}" if first.message else first.cause
    raise WorkError(
        f"{first.task.id} failed ({detail.rstrip('.')}). {counted(len(failures), 'task')} did not finish; "
        f"see `uwfmil status {shlex.quote(str(out))}`."
    )
