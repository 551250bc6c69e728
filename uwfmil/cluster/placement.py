"""Which job each task was last given to, and whether that job is still in the queue."""

import time
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from uwfmil.cluster import scheduler
from uwfmil.cluster.claim import holder
from uwfmil.cluster.graph import Task
from uwfmil.cluster.ledger import Job, Ledger
from uwfmil.cluster.scheduler import NoAnswer, QueueEntry
from uwfmil.core.files import Json
from uwfmil.core.messages import say

MAX_ENDING_SECONDS = 180  # sites give a cancelled job 30 to 120
ENDING_POLL_SECONDS = 2


class Placement(NamedTuple):
    """A task's latest submission: a job, the element of it that runs the task, and that element's line in squeue."""

    job: Job
    element: int
    entry: QueueEntry | None = None

    @property
    def id(self) -> str:
        """Slurm's id of the element. Empty for a local run, and for a job that sbatch never accepted."""
        return self.entry.id if self.entry else self.job.element_id(self.element)

    @property
    def slurm_state(self) -> str:
        """Empty once Slurm has forgotten the job."""
        return self.entry.state if self.entry else ""

    @property
    def is_alive(self) -> bool:
        return self.entry is not None and self.entry.is_alive

    @property
    def is_pending(self) -> bool:
        return self.slurm_state == "PENDING"

    def log(self, ledger: Ledger, task: Task) -> Path:
        if self.job.backend == "slurm":
            return ledger.slurm_log(self.id)
        return ledger.local_log(task)


def local_job_name(claim_id: str) -> str:
    return f"local-{claim_id}"


def recorded_placements(ledger: Ledger) -> dict[str, Placement]:
    """By task key, from the ledger alone."""
    placed: dict[str, Placement] = {}
    for job in ledger.jobs():  # oldest first, so that a later one replaces it
        for element, keys in enumerate(job.elements):
            placed |= dict.fromkeys(keys, Placement(job, element))
    return placed


def placements(ledger: Ledger, keys: Collection[str] | None = None) -> dict[str, Placement]:
    """By task key, for all tasks or for these, with what squeue says of each."""
    recorded = recorded_placements(ledger)
    if keys is not None:
        recorded = {key: placement for key, placement in recorded.items() if key in keys}
    jobs = {placement.job.name: placement.job for placement in recorded.values()}
    entries = queue_entries([job for job in jobs.values() if ledger.owns(job)])
    # A local run is alive for as long as it holds the folder's claim.
    claim_id = holder(ledger.folder)
    if claim_id:
        entries[local_job_name(claim_id), 0] = QueueEntry(name="", id="", state="RUNNING", reason="")
    return {
        key: Placement(job, element, entries.get((job.name, element))) for key, (job, element, _) in recorded.items()
    }


def settled_placements(ledger: Ledger, keys: Collection[str] | None = None) -> dict[str, Placement]:
    """`placements`, once no job is ending. Such a job may be cancelled or about to be requeued: only waiting tells."""
    deadline = time.monotonic() + MAX_ENDING_SECONDS
    has_said = False
    while True:
        placed = placements(ledger, keys)
        done = ledger.keys("done")
        ending = [key for key, placement in placed.items() if placement.slurm_state == "COMPLETING" and key not in done]
        if not ending or time.monotonic() > deadline:
            break
        if not has_said:
            say("Waiting for earlier jobs that are still ending.")
            has_said = True
        time.sleep(ENDING_POLL_SECONDS)
    for key in ending:  # those that have taken too long count as gone
        placed[key] = placed[key]._replace(entry=None)
    return placed


def queue_entries(jobs: Collection[Job]) -> dict[tuple[str, int], QueueEntry]:
    """The lines of squeue for these jobs, by job name and element. It cancels any of them that can never start."""
    slurm_jobs = [job for job in jobs if job.backend == "slurm"]
    entries: dict[tuple[str, int], QueueEntry] = {}
    for cluster in {job.cluster for job in slurm_jobs}:
        ids_by_name = {job.name: job.id for job in slurm_jobs if job.cluster == cluster}
        ours = {}
        oldest_first = sorted(scheduler.queue(ids_by_name, cluster), key=lambda entry: int(entry.job_id))
        for entry in oldest_first:
            # Another study's job can have the same name. The id tells them apart, where ours was recorded.
            if ids_by_name.get(entry.name) in ("", entry.job_id):
                ours[entry.name, entry.element] = entry
        with suppress(NoAnswer):  # they may be a colleague's, which we may not cancel
            scheduler.cancel([entry.id for entry in ours.values() if entry.is_stuck], cluster)
        entries |= ours
    return entries


def current_failure(ledger: Ledger, key: str, placement: Placement | None) -> Json:
    """The task's record of failure. Empty if a newer attempt is on its way: a requeued job, or another job."""
    record = ledger.read("failed", key)
    if placement and placement.is_alive and (placement.is_pending or record.get("job") != placement.job.name):
        return {}
    return record
