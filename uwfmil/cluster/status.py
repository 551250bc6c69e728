"""The state of each task: from the ledger, one call of squeue, and sacct only to explain a silent end."""

import re
import time
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from uwfmil.cluster import scheduler
from uwfmil.cluster.claim import holder
from uwfmil.cluster.graph import Plan, Task
from uwfmil.cluster.ledger import Ledger
from uwfmil.cluster.placement import Placement, current_failure, placements, recorded_placements
from uwfmil.core.files import Json

STATES = ("done", "running", "pending", "failed", "unknown")
BLOCKED = "blocked"  # the cause of a task that never started, because one that it waits for has failed

# The pause between polls grows: a short job is soon seen to end, and a long one spares the scheduler.
MIN_POLL_SECONDS = 2
MAX_POLL_SECONDS = 30

CAUSES_BY_SLURM_STATE = {
    "OUT_OF_MEMORY": "out of memory",
    "TIMEOUT": "time limit",
    "DEADLINE": "time limit",
    "NODE_FAIL": "node lost",
    "BOOT_FAIL": "node lost",
    "PREEMPTED": "preempted",
    "CANCELLED": "cancelled",
}
CAUSES_BY_LOG_PATTERN = {  # the first that matches
    r"oom[-_]kill|Out Of Memory|Exceeded job memory": "out of memory",
    r"DUE TO TIME LIMIT": "time limit",
    r"DUE TO NODE FAILURE": "node lost",
    r"DUE TO PREEMPTION": "preempted",
    r"No space left on device|quota exceeded": "disk full",
    r"JOB \d+ ON \S+ CANCELLED AT": "cancelled",
    r"task \d+: Killed": "killed",
    r"Traceback \(most recent": "exception",
}


class TaskStatus(NamedTuple):
    """What is known of one task."""

    task: Task
    state: str  # one of STATES
    cause: str = ""  # of a failure
    message: str = ""
    job: str = ""  # Slurm's id of its element
    log: str = ""

    def to_json(self) -> Json:
        return {
            "id": self.task.id,
            "stage": self.task.stage,
            "state": self.state,
            "cause": self.cause,
            "message": self.message,
            "job": self.job,
            "log": self.log,
        }


class Status(NamedTuple):
    """What is known of each task of a folder's current plan."""

    plan: Plan
    tasks: list[TaskStatus]

    def counts(self, stage: str | None = None) -> dict[str, int]:
        """How many tasks are in each state, of all stages or of one."""
        counts = Counter(each.state for each in self.tasks if stage is None or each.task.stage == stage)
        return {state: counts[state] for state in STATES}

    @property
    def active(self) -> bool:
        return any(each.state in ("running", "pending", "unknown") for each in self.tasks)

    @property
    def failures(self) -> list[TaskStatus]:
        """Those that were only blocked come last."""
        failed = [each for each in self.tasks if each.state == "failed"]
        return sorted(failed, key=lambda each: each.cause == BLOCKED)

    def stages(self) -> list[str]:
        return list(dict.fromkeys(task.stage for task in self.plan.tasks))

    def to_json(self) -> Json:
        tasks = [each.to_json() for each in self.tasks]
        return {
            **self.counts(),
            "stages": {stage: self.counts(stage) for stage in self.stages()},
            "failures": [task for task in tasks if task["state"] == "failed"],
            "tasks": tasks,
        }


def read_status(ledger: Ledger) -> Status:
    plan, to_do = ledger.current()
    is_claimed = holder(ledger.folder) is not None
    try:
        placed = placements(ledger, to_do - ledger.keys("done"))
        has_answer = True
    except scheduler.NoAnswer:
        placed = {}
        has_answer = False
    # Read after the queue, so that a task which ends in between is seen as done and not as lost.
    done = ledger.keys("done")
    started = ledger.keys("started")
    failed = ledger.keys("failed")

    def status_of(task: Task) -> TaskStatus:
        if task.key in done or task.key not in to_do:
            return TaskStatus(task, "done")
        placement = placed.get(task.key)
        failure = current_failure(ledger, task.key, placement) if task.key in failed else None
        if failure:
            job = placement.id if placement else ""
            return TaskStatus(task, "failed", failure["cause"], failure["message"], job, failure["log"])
        if not has_answer:
            return TaskStatus(task, "unknown", message="squeue gave no answer")
        if placement and placement.is_alive:
            return _status_in_queue(ledger, task, placement, task.key in started)
        if is_claimed:
            return TaskStatus(task, "pending", message="being submitted")
        if placement is None or (placement.job.backend == "slurm" and not placement.id):
            return TaskStatus(task, "failed", "not submitted")
        # Its job has gone, and it recorded nothing. `_with_causes` finds out why.
        return TaskStatus(task, "failed", job=placement.id, log=str(placement.log(ledger, task)))

    statuses = [status_of(task) for task in plan.tasks]
    return Status(plan, _with_causes(statuses, placed, started))


def _status_in_queue(ledger: Ledger, task: Task, placement: Placement, has_started: bool) -> TaskStatus:
    status = TaskStatus(task, "pending", job=placement.id, log=str(placement.log(ledger, task)))
    if placement.entry and placement.is_pending:
        return status._replace(message=placement.entry.reason)
    if has_started:
        return status._replace(state="running")
    return status  # its job is running, and has yet to reach this task


def _with_causes(statuses: list[TaskStatus], placed: dict[str, Placement], started: set[str]) -> list[TaskStatus]:
    """Gives a cause to each task that ended without recording one."""
    silent = [each for each in statuses if each.state == "failed" and not each.cause and each.job]
    cluster = placed[silent[0].task.key].job.cluster if silent else ""
    final_states = scheduler.final_states({scheduler.job_id_of(each.job) for each in silent}, cluster)

    explained = []
    culprits: dict[str, str] = {}  # for each group with a failure, the name of the task that began it
    for status in statuses:
        task = status.task
        if status.state == "failed":
            culprit = next((culprits[group] for group in task.after if group in culprits), None)
            culprits.setdefault(task.group, culprit or task.id)
            is_blocked = culprit and task.key not in started and not task.runs_after_failure
            if not status.cause and is_blocked:
                status = status._replace(cause=BLOCKED, message=f"{culprit} did not finish", log="")
            elif not status.cause:
                status = _diagnosed(status, placed[task.key], final_states.get(status.job, ""))
        explained.append(status)
    return explained


def _diagnosed(status: TaskStatus, placement: Placement, sacct_state: str) -> TaskStatus:
    """Takes the cause from sacct, or else from squeue, or else from the job's log."""
    log = Path(status.log)
    if not log.exists():
        status = status._replace(log="")
    if placement.job.backend == "local":
        return status._replace(cause="cancelled", message="the local run was stopped, or its record was lost")

    for slurm_state in (sacct_state, placement.slurm_state):
        if slurm_state in CAUSES_BY_SLURM_STATE:
            return status._replace(cause=CAUSES_BY_SLURM_STATE[slurm_state])
    if not (status.log or sacct_state or placement.slurm_state):
        return status._replace(cause="cancelled", message="it left the queue without starting")

    # A requeued job appends to its log, and only the last attempt explains the end.
    last_attempt = log_tail(log).rpartition("Starting with JobEnvironment")[2]
    for pattern, cause in CAUSES_BY_LOG_PATTERN.items():
        if re.search(pattern, last_attempt):
            return status._replace(cause=cause)
    message = "it recorded nothing; check its log, and that the disk is not full"
    return status._replace(cause="no result", message=message)


def latest_logs(ledger: Ledger, plan: Plan) -> dict[str, Path]:
    """By task key, the log of each task's latest submission. It may not exist yet."""
    placed = recorded_placements(ledger)
    return {task.key: placed[task.key].log(ledger, task) for task in plan.tasks if task.key in placed}


def log_tail(log: Path, max_bytes: int = 20_000) -> str:
    if not log.is_file():
        return ""
    with log.open("rb") as file:
        file.seek(max(0, log.stat().st_size - max_bytes))
        return file.read().decode(errors="replace")


def is_active(folder: Path) -> bool:
    """Whether the plan in this state folder has tasks that may still run."""
    ledger = Ledger(folder)
    return ledger.exists() and read_status(ledger).active


def poll(ledger: Ledger) -> Iterator[Status]:
    """Yields the status again and again, until no task can still run."""
    start_time = time.monotonic()
    had_ended = False
    while True:
        status = read_status(ledger)
        yield status
        # A failure is believed the second time: a shared file system can be slow to show a result.
        if not status.active and (had_ended or not status.failures):
            return
        had_ended = not status.active
        elapsed = time.monotonic() - start_time
        time.sleep(min(MIN_POLL_SECONDS + elapsed / 30, MAX_POLL_SECONDS))
