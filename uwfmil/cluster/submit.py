"""Submits what a plan still lacks, as arrays chained by dependencies, and never a task that is already queued."""

import math
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TypeVar

from uwfmil.cluster import scheduler
from uwfmil.cluster.batch import Sbatch
from uwfmil.cluster.claim import claimed
from uwfmil.cluster.environment import chosen_cluster, sbatch_variables
from uwfmil.cluster.executor import Refused
from uwfmil.cluster.graph import Plan, Task, by_group
from uwfmil.cluster.ledger import Ledger
from uwfmil.cluster.profile import Profile
from uwfmil.cluster.snapshot import take_snapshot
from uwfmil.cluster.status import Placement, failure_of, placements, queued_elements, settled_placements
from uwfmil.cluster.step import unfinished_tasks
from uwfmil.core.errors import InputError, WorkError, listed
from uwfmil.core.keys import key_of
from uwfmil.core.messages import counted, say

Item = TypeVar("Item")


class Submission:
    def __init__(self, ledger: Ledger, plan: Plan, profile: Profile, *, preview: bool = False) -> None:
        if any(sign in str(ledger.folder) for sign in "%\\") or not str(ledger.folder).isprintable():
            raise InputError(f"Slurm cannot write logs under {ledger.folder.parent}; choose an --out without % or \\.")
        self.ledger, self.plan, self.profile, self.preview = ledger, plan, profile, preview
        self.cluster = chosen_cluster(profile.sbatch)
        # The queue is read first: a task that ends after this is either done below, or was seen alive here.
        look = placements if preview else settled_placements
        placed: dict[str, Placement] = self._ask(lambda: look(ledger), {})
        self.alive = {key: place for key, place in placed.items() if place.alive}
        if others := {place.job.cluster for place in self.alive.values() if place.id} - {self.cluster}:
            name = others.pop() or "this node's cluster"
            raise InputError(f"This folder has jobs on {name}; submit there again, or `uwfmil cancel` them first.")
        done = ledger.keys("done")
        failed = {key for key in ledger.keys("failed") & self.alive.keys() if failure_of(ledger, key, self.alive[key])}
        # A packed job that has failed one task will end in failure, however well its other tasks go.
        self.doomed = {self.alive[key].id for key in failed}
        self.to_do = unfinished_tasks(ledger, plan, done)
        self.superseded = {p.id for key, p in self.alive.items() if key not in plan.by_key and key not in done}
        self.outdated = {p.id for p in self.alive.values() if p.job.code != plan.code and p.pending}
        ended = done | failed
        self.queued = {k: p for k, p in self.alive.items() if k not in ended and p.id not in self.outdated}
        self.fresh = [task for task in self.to_do if task.key not in self.queued]
        last = plan.tasks[-1]
        if self.fresh and last not in self.fresh and not self.queued[last.key].pending:
            self.fresh.append(last)  # the attempt that is running now will miss the new results
        self.ids: dict[str, list[str]] = {}  # by group: what its dependants wait for
        for task in self.to_do:
            if task.key in self.queued:
                self.ids.setdefault(task.group, []).append(self.queued[task.key].id)

    def batches(self, launch: Callable[[Sbatch], str]) -> Iterator[tuple[Sbatch, str]]:
        """`launch` returns the id that later batches depend on."""
        if not self.fresh:
            return
        groups, packing = by_group(self.fresh), self._packing()
        longest = self.profile.max_array_size or self._ask(lambda: scheduler.max_array_size(self.cluster), 1000)
        attempt = len(self.ledger.keys("jobs"))
        for group, tasks in groups.items():
            dependency = self._dependency(tasks[0])
            for elements in _cut(_cut(tasks, self._pack(tasks[0], packing)), longest):
                name = f"uwfmil-{tasks[0].stage}-{key_of(self.ledger.folder, elements[0][0].key, attempt)[:8]}"
                batch = Sbatch(self.ledger, self.plan, self.profile, name, elements, dependency, self.cluster)
                self.ids.setdefault(group, []).append(job_id := launch(batch))
                yield batch, job_id

    def _ask(self, question: Callable[[], Item], usual: Item) -> Item:
        try:
            return question()
        except scheduler.NoAnswer:
            if not self.preview:
                raise
            return usual  # a dry run is useful away from the cluster too

    def _pack(self, task: Task, least: int) -> int:
        return max(least, self.profile.resources(task.stage, task.needs).pack)

    def _packing(self) -> int:
        """The fewest tasks to an element that keep within the submit limit."""
        if not self.profile.max_submit:
            return 1
        room = self.profile.max_submit - self._ask(lambda: scheduler.own_job_count(self.cluster), 0)
        groups = by_group(self.fresh).values()
        for least in range(1, max(map(len, groups)) + 1):
            if sum(math.ceil(len(tasks) / self._pack(tasks[0], least)) for tasks in groups) <= room:
                return least
        raise InputError(
            f"This needs at least {len(groups)} jobs, and max_submit leaves room for {max(room, 0)}; "
            "wait for your other jobs, or submit fewer encoders at a time."
        )

    def _dependency(self, task: Task) -> str:
        ids = [job_id for group in task.after for job_id in self.ids.get(group, [])]
        if task.runs_after_failure:
            # An earlier one that is still running must not publish over this one.
            ids += [p.id for p in self.alive.values() if f"-{task.stage}-" in p.job.name and not p.pending]
        if task.awaited_folder:
            ids += [
                place.id for place in placements(Ledger(Path(task.awaited_folder))).values() if place.alive and place.id
            ]
        lenient = set(ids) if task.awaited_folder or task.runs_after_failure else self.doomed
        kinds = {"afterok": [i for i in ids if i not in lenient], "afterany": [i for i in ids if i in lenient]}
        return ",".join(":".join([kind, *dict.fromkeys(found)]) for kind, found in kinds.items() if found)

    def redirect(self) -> None:
        """Points waiting jobs at the new attempts: on the failed ones, Slurm would cancel them."""
        renewed = {task.group for task in self.fresh}
        waiting = {
            place.id.partition("_")[0]: task
            for task in self.to_do
            if (place := self.queued.get(task.key)) and place.pending and renewed.intersection(task.after)
        }
        for job_id, task in waiting.items():
            try:
                scheduler.set_dependency(job_id, self._dependency(task), self.cluster)
            except scheduler.NoAnswer:
                say(f"Job {job_id} could not be told to wait for the new jobs; run this again when they have ended.")


def _cut(items: list[Item], size: int) -> list[list[Item]]:
    return [items[start : start + size] for start in range(0, len(items), size)]


def previewed(ledger: Ledger, plan: Plan, profile: Profile) -> list[Sbatch]:
    """Exactly what `submit` would send, with job names where the ids would be."""
    submission = Submission(ledger, plan, profile, preview=True)
    return [batch for batch, _ in submission.batches(lambda batch: batch.name)]


def submit(ledger: Ledger, plan: Plan, profile: Profile, before: Callable[[list[Task]], None]) -> list[str]:
    """Returns the new job ids. `before` sees the tasks that are left, and may refuse them."""
    scheduler.require_slurm()
    with claimed(ledger.folder):
        submission = Submission(ledger, plan, profile)
        before(submission.to_do)
        scheduler.cancel(submission.outdated, submission.cluster)  # they have not started, so the new code can run
        if submission.fresh:
            take_snapshot(ledger.folder, plan.code)
            _tell_of_variables(profile, submission.fresh)
        ledger.make_current(plan, submission.to_do)
        ledger.forget(submission.fresh)
        job_ids = []
        try:
            for batch, job_id in submission.batches(lambda batch: batch.submit().id):
                job_ids.append(job_id)
                tasks = counted(sum(map(len, batch.elements)), "task")
                say(f"Submitted job {job_id}: {batch.elements[0][0].group}, {tasks}.")
        except Refused as reason:
            if not job_ids:
                raise InputError(f"sbatch refused the job ({reason}); check the cluster profile.") from None
            raise WorkError(
                f"sbatch refused a job ({reason}) after accepting {len(job_ids)}, which go ahead; "
                "run the same command again to submit the rest, with max_submit in the profile if this is a limit."
            ) from None
        submission.redirect()
    if waiting := len(submission.to_do) - len(submission.fresh):
        say(f"Already queued or running: {counted(waiting, 'task')}. For other resources, `uwfmil cancel` first.")
    if stale := submission.superseded - submission.outdated:
        say(f"Jobs from earlier settings are still queued ({listed(sorted(stale))}); scancel any that are not wanted.")
    return job_ids


def _tell_of_variables(profile: Profile, tasks: list[Task]) -> None:
    each = [sbatch_variables(profile.sbatch_options(*kind)) for kind in {(task.stage, task.needs) for task in tasks}]
    if kept := sorted({name for passed, _ in each for name in passed}):
        say(f"sbatch also takes {listed(kept, 20)} from your environment.")
    if ignored := sorted({name for _, names in each for name in names}):
        say(f"Ignoring {listed(ignored, 20)} where the profile or uwfmil sets the same; use the profile.")


def cancel_jobs(ledger: Ledger) -> int:
    """Every job of this folder, under whichever settings. Returns the number of elements."""
    jobs = {job.name: job for job in ledger.jobs() if ledger.owns(job)}
    alive = [queued for queued in queued_elements(jobs.values()).values() if queued.alive]
    for cluster in {jobs[queued.name].cluster for queued in alive}:
        arrays = {queued.array for queued in alive if jobs[queued.name].cluster == cluster}
        # Last first, or a tolerant task would start as soon as those before it were cancelled.
        scheduler.cancel(sorted(arrays, key=int, reverse=True), cluster)
    return len(alive)
