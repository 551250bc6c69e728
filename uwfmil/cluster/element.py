"""What runs inside a Slurm job: its tasks in turn, stopping where they can resume."""

import os
import signal
import time
from pathlib import Path

import submitit

from uwfmil.cluster.attempt import attempt, record_failure
from uwfmil.cluster.graph import Task
from uwfmil.cluster.ledger import Ledger
from uwfmil.cluster.step import Context
from uwfmil.core.errors import Interrupted
from uwfmil.core.machine import reuse_freed_memory
from uwfmil.core.messages import say
from uwfmil.core.stop import Stop

LONGEST_GRACE = 900  # seconds


def run_element(folder: str, plan_key: str, keys: list[str], job: str, max_requeues: int) -> None:
    """Queued jobs call this by name, so its name and arguments must stay as they are."""
    # submitit's own handlers ignore SIGTERM, which is all the warning that preemption gives.
    stop = Stop().listen()
    reuse_freed_memory()
    ledger, here = Ledger(Path(folder)), submitit.JobEnvironment()
    context = Context(ledger, ledger.plan(plan_key), stop, job, here.global_rank)
    log, succeeded = ledger.slurm_log(here.job_id, context.rank), True
    tasks = [context.plan.by_key[key] for key in keys]
    if tasks[0].needs.runs_in == "ranks":
        submitit.helpers.TorchDistributedEnvironment().export(set_cuda_visible_devices=False, overwrite=True)
    for index, task in enumerate(tasks):
        try:
            if not ledger.is_intact(task):  # a requeued job has already done some
                say(f"Running {task.id}")
                succeeded &= attempt(task, context, log)
            if index + 1 < len(tasks):
                stop.check()
        except Interrupted:
            left = [task for task in tasks[index:] if not ledger.is_intact(task)]
            _hand_back(left, context, here.job_id, max_requeues, log)
            # A rank that failed now would have srun kill the one that is still saving.
            succeeded = context.rank > 0
            break
    if not succeeded:
        raise SystemExit(1)


def _hand_back(left: list[Task], context: Context, job_id: str, max_requeues: int, log: Path) -> None:
    say("Stopped on a signal, with progress saved.")
    if not context.stop.time_is_up:
        # Slurm requeues a preempted job that it ends itself, but not one that exits during its grace time.
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        time.sleep(LONGEST_GRACE)
        return
    if int(os.environ.get("SLURM_RESTART_COUNT", 0)) < max_requeues:
        # The batch script does the requeueing, since a container has no scontrol.
        (context.ledger.logs / f"{job_id}.requeue").touch()
        return
    for task in left:
        record_failure(task, context, "time limit", "it ran out of requeues; run the command again to resume it", log)
