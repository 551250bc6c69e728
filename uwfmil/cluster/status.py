"""Where each task stands: from our own records, one call of squeue, and sacct only to explain a silent end."""

import re
import time
from collections import Counter
from collections.abc import Collection, Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from uwfmil.cluster import scheduler
from uwfmil.cluster.claim import holder
from uwfmil.cluster.graph import Plan, Task
from uwfmil.cluster.ledger import Job, Ledger
from uwfmil.cluster.scheduler import NoAnswer, Queued
from uwfmil.core.files import Json
from uwfmil.core.messages import say

STATES = ("done", "running", "pending", "failed", "unknown")
BLOCKED = "blocked"
POLL_SECONDS = (2, 30)  # from the first poll to the last: a short job ends soon, and a long one spares the scheduler
LONGEST_ENDING = 180  # seconds; sites give a cancelled job 30 to 120
SLURM_CAUSES = {
    "OUT_OF_MEMORY": "out of memory",
    "TIMEOUT": "time limit",
    "DEADLINE": "time limit",
    "NODE_FAIL": "node lost",
    "BOOT_FAIL": "node lost",
    "PREEMPTED": "preempted",
    "CANCELLED": "cancelled",
}
LOG_CAUSES = {
    r"oom[-_]kill|Out Of Memory|Exceeded job memory": "out of memory",
    r"DUE TO TIME LIMIT": "time limit",
    r"DUE TO NODE FAILURE": "node lost",
    r"DUE TO PREEMPTION": "preempted",
    r"No space left on device|quota exceeded": "disk full",
    r"JOB \d+ ON \S+ CANCELLED AT": "cancelled",
    r"task \d+: Killed": "killed",
    r"Traceback \(most recent": "exception",
}


class Placement(NamedTuple):
    """A task's latest submission."""

    job: Job
    element: int
    queued: Queued | None

    @property
    def id(self) -> str:
        return self.queued.id if self.queued else self.job.element_id(self.element)

    @property
    def alive(self) -> bool:
        return self.queued is not None and self.queued.alive

    @property
    def pending(self) -> bool:
        return self.queued is not None and self.queued.state == "PENDING"


class TaskStatus(NamedTuple):
    task: Task
    state: str
    cause: str = ""
    message: str = ""
    job: str = ""
    log: str = ""

    def to_json(self) -> Json:
        told = {name: value for name, value in self._asdict().items() if name != "task"}
        return {"id": self.task.id, "stage": self.task.stage, **told}


class Status(NamedTuple):
    plan: Plan
    tasks: list[TaskStatus]

    def counts(self, stage: str | None = None) -> dict[str, int]:
        found = Counter(standing.state for standing in self.tasks if stage in (None, standing.task.stage))
        return {state: found[state] for state in STATES}

    @property
    def active(self) -> bool:
        return any(standing.state in ("running", "pending", "unknown") for standing in self.tasks)

    @property
    def failures(self) -> list[TaskStatus]:
        """Causes before their consequences."""
        failed = [standing for standing in self.tasks if standing.state == "failed"]
        return sorted(failed, key=lambda standing: standing.cause == BLOCKED)

    def stages(self) -> list[str]:
        return list(dict.fromkeys(task.stage for task in self.plan.tasks))

    def to_json(self) -> Json:
        tasks = [standing.to_json() for standing in self.tasks]
        return {
            **self.counts(),
            "stages": {stage: self.counts(stage) for stage in self.stages()},
            "failures": [task for task in tasks if task["state"] == "failed"],
            "tasks": tasks,
        }


def queued_elements(jobs: Collection[Job]) -> dict[tuple[str, int], Queued]:
    """By job name and array index. Another study's job of the same name has another id."""
    found: dict[tuple[str, int], Queued] = {}
    for cluster in {job.cluster for job in jobs}:
        ids = {job.name: job.id for job in jobs if job.backend == "slurm" and job.cluster == cluster}
        queue = sorted(scheduler.queue(ids, cluster), key=lambda queued: int(queued.array))
        ours = {(queued.name, queued.index): queued for queued in queue if ids.get(queued.name) in ("", queued.array)}
        with suppress(NoAnswer):  # they may be a colleague's to cancel
            scheduler.cancel([queued.id for queued in ours.values() if queued.is_stuck], cluster)
        found |= ours
    return found


def _latest_submissions(ledger: Ledger) -> dict[str, tuple[Job, int]]:
    return {key: (job, index) for job in ledger.jobs() for index, keys in enumerate(job.elements) for key in keys}


def placements(ledger: Ledger, keys: Collection[str] | None = None) -> dict[str, Placement]:
    latest = {key: at for key, at in _latest_submissions(ledger).items() if keys is None or key in keys}
    queue = queued_elements({job.name: job for job, _ in latest.values() if ledger.owns(job)}.values())
    if token := holder(ledger.folder):
        queue[f"local-{token}", 0] = Queued("", "", "RUNNING", "")
    return {key: Placement(job, index, queue.get((job.name, index))) for key, (job, index) in latest.items()}


def settled_placements(ledger: Ledger, keys: Collection[str] | None = None) -> dict[str, Placement]:
    """A job that is ending may be cancelled or about to be requeued, and only waiting tells which."""
    deadline, has_said = time.monotonic() + LONGEST_ENDING, False
    while True:
        placed, done = placements(ledger, keys), ledger.keys("done")
        ending = [
            key for key, at in placed.items() if at.queued and at.queued.state == "COMPLETING" and key not in done
        ]
        if not ending or time.monotonic() > deadline:
            return placed | {key: placed[key]._replace(queued=None) for key in ending}
        if not has_said:
            say("Waiting for earlier jobs that are still ending.")
        has_said = True
        time.sleep(POLL_SECONDS[0])


def failure_of(ledger: Ledger, key: str, place: Placement | None) -> Json:
    """Its recorded failure, unless a newer attempt is on its way: a requeued job, or another one."""
    record = ledger.read("failed", key)
    return {} if place and place.alive and (place.pending or record.get("job") != place.job.name) else record


def read_status(ledger: Ledger) -> Status:
    plan, to_do = ledger.current()
    submitting = holder(ledger.folder) is not None
    placed: dict[str, Placement] | None = None
    with suppress(NoAnswer):
        placed = placements(ledger, to_do - ledger.keys("done"))
    # Read after the queue, so that a task which ends in between is seen as done and not as lost.
    done, started, failed = (ledger.keys(kind) for kind in ("done", "started", "failed"))
    standings = []
    for task in plan.tasks:
        place = (placed or {}).get(task.key)
        if task.key in done or task.key not in to_do:
            standing = TaskStatus(task, "done")
        elif task.key in failed and (record := failure_of(ledger, task.key, place)):
            job = place.id if place else ""
            standing = TaskStatus(task, "failed", record["cause"], record["message"], job, record["log"])
        elif placed is None:
            standing = TaskStatus(task, "unknown", message="squeue gave no answer")
        else:
            standing = _unfinished(ledger, task, place, task.key in started, submitting)
        standings.append(standing)
    return Status(plan, _explained(standings, placed or {}, started))


def log_of(ledger: Ledger, task: Task, job: Job, element_id: str) -> Path:
    return ledger.slurm_log(element_id) if job.backend == "slurm" else ledger.local_log(task)


def latest_logs(ledger: Ledger, plan: Plan) -> dict[str, Path]:
    return {
        key: log_of(ledger, plan.by_key[key], job, job.element_id(index))
        for key, (job, index) in _latest_submissions(ledger).items()
        if key in plan.by_key
    }


def _unfinished(ledger: Ledger, task: Task, place: Placement | None, started: bool, submitting: bool) -> TaskStatus:
    if place and place.queued and place.alive:
        running = started and not place.pending
        reason = place.queued.reason if place.pending else ""
        log = str(log_of(ledger, task, place.job, place.id))
        return TaskStatus(task, "running" if running else "pending", message=reason, job=place.id, log=log)
    if submitting:
        return TaskStatus(task, "pending", message="being submitted")
    if place is None or (place.job.backend == "slurm" and not place.id):
        return TaskStatus(task, "failed", "not submitted")
    return TaskStatus(task, "failed", job=place.id, log=str(log_of(ledger, task, place.job, place.id)))


def _explained(standings: list[TaskStatus], placed: dict[str, Placement], started: set[str]) -> list[TaskStatus]:
    """Gives a cause to the tasks that ended without recording one."""
    silent = [s for s in standings if s.state == "failed" and not s.cause]
    cluster = next((placed[s.task.key].job.cluster for s in silent if s.job), "")
    accounts = scheduler.final_states({s.job.partition("_")[0] for s in silent if s.job}, cluster)
    broken: dict[str, str] = {}
    for index, standing in enumerate(standings):
        task = standing.task
        if standing.state != "failed":
            continue
        culprit = next((broken[group] for group in task.after if group in broken), None)
        if not standing.cause:
            if culprit and task.key not in started and not task.runs_after_failure:
                standings[index] = standing._replace(cause=BLOCKED, message=f"{culprit} did not finish", log="")
            else:
                standings[index] = _diagnosed(standing, placed[task.key], accounts.get(standing.job, ""))
        broken.setdefault(task.group, culprit or task.id)
    return standings


def _diagnosed(standing: TaskStatus, place: Placement, account: str) -> TaskStatus:
    log = Path(standing.log)
    if not log.exists():
        standing = standing._replace(log="")
    if place.job.backend == "local":
        return standing._replace(cause="cancelled", message="the local run was stopped, or its record was lost")
    state = account if account in SLURM_CAUSES or not place.queued else place.queued.state
    if state in SLURM_CAUSES:
        return standing._replace(cause=SLURM_CAUSES[state])
    if not standing.log and not state:
        return standing._replace(cause="cancelled", message="it left the queue without starting")
    # A requeued job appends to its log, and only the last attempt explains the end.
    ending = log_tail(log).rpartition("Starting with JobEnvironment")[2]
    cause = next((cause for pattern, cause in LOG_CAUSES.items() if re.search(pattern, ending)), None)
    silence = "it recorded nothing; check its log, and that the disk is not full"
    return standing._replace(cause=cause) if cause else standing._replace(cause="no result", message=silence)


def log_tail(log: Path, size: int = 20_000) -> str:
    if not log.is_file():
        return ""
    with log.open("rb") as file:
        file.seek(max(0, log.stat().st_size - size))
        return file.read().decode(errors="replace")


def is_active(folder: Path) -> bool:
    ledger = Ledger(folder)
    return ledger.exists() and read_status(ledger).active


def poll(ledger: Ledger) -> Iterator[Status]:
    """Until nothing is left to happen."""
    started, doubted = time.monotonic(), False
    while True:
        yield (status := read_status(ledger))
        # A failure is believed the second time: a shared file system can be slow to show a result.
        if not status.active and (doubted or not status.failures):
            return
        doubted = not status.active
        time.sleep(min(POLL_SECONDS[0] + (time.monotonic() - started) / 30, POLL_SECONDS[1]))
