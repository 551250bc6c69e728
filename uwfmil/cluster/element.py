"""What one element of a Slurm job array runs: its tasks in turn, stopping on a signal where they can resume."""

import os
import signal
import sys
import time
from pathlib import Path

import submitit

from uwfmil.cluster.attempt import attempt, record_failure
from uwfmil.cluster.graph import Task
from uwfmil.cluster.ledger import Ledger
from uwfmil.cluster.step import Context
from uwfmil.core.errors import Interrupted
from uwfmil.core.machine import collect_garbage_less_often, reuse_freed_memory
from uwfmil.core.messages import say
from uwfmil.core.stop import Stop

MAX_GRACE_SECONDS = 900


def run_element(folder: str, plan_key: str, keys: list[str], job: str, max_requeues: int) -> None:
    """The entry point of every job. Each rank of a distributed task runs it too."""
    # This replaces submitit's handlers. They ignore SIGTERM, which is all the warning that preemption gives.
    stop = Stop().listen()
    reuse_freed_memory()
    collect_garbage_less_often()
    ledger = Ledger(Path(folder))
    slurm = submitit.JobEnvironment()
    context = Context(ledger, ledger.plan(plan_key), stop, job, slurm.global_rank)
    log = ledger.slurm_log(slurm.job_id, context.rank)
    tasks = [context.plan.by_key[key] for key in keys]
    is_distributed = tasks[0].needs.runs_in == "ranks"
    if is_distributed:
        submitit.helpers.TorchDistributedEnvironment().export(set_cuda_visible_devices=False, overwrite=True)

    try:
        succeeded = _run_in_turn(tasks, context, log)
    except Interrupted:
        _hand_back(tasks, context, slurm.job_id, max_requeues, log)
        # The other ranks end well: a failure would make srun kill rank 0 while it was still saving.
        if context.rank == 0:
            raise SystemExit(1) from None
        return

    if succeeded:
        return
    if is_distributed:
        # A failed rank's clean-up could wait on the other ranks until the time limit, holding their GPUs.
        sys.stdout.flush()
        sys.stderr.flush()
        os._exit(1)
    raise SystemExit(1)


def _run_in_turn(tasks: list[Task], context: Context, log: Path) -> bool:
    """Returns whether all succeeded. One that fails does not stop the rest."""
    all_succeeded = True
    for task in tasks:
        if not context.ledger.is_intact(task):  # a requeued job has already done some
            say(f"Running {task.id}")
            all_succeeded &= attempt(task, context, log)
        if task is not tasks[-1]:
            context.stop.check()
    return all_succeeded


def _hand_back(tasks: list[Task], context: Context, job_id: str, max_requeues: int, log: Path) -> None:
    """Ends a job that a signal has stopped, in the way that gets it requeued."""
    say("Stopped on a signal, with progress saved.")
    if not context.stop.time_is_up:
        # Slurm requeues a preempted job that it ends itself, but not one that exits during its grace time.
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        time.sleep(MAX_GRACE_SECONDS)
        return
    if int(os.environ.get("SLURM_RESTART_COUNT", 0)) < max_requeues:
        # The batch script does the requeueing, since a container has no scontrol.
        (context.ledger.logs / f"{job_id}.requeue").touch()
        return
    message = "it ran out of requeues; run the command again to resume it"
    for task in tasks:
        has_ended = context.ledger.is_intact(task) or context.ledger.read("failed", task.key)
        if not has_ended:
            record_failure(task, context, "time limit", message, log)
