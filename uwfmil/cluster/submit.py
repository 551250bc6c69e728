"""Submits a plan's unfinished tasks as job arrays chained by dependencies, and never a task that is already queued."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TypeVar

from uwfmil.cluster import scheduler
from uwfmil.cluster.batch import Sbatch, take_snapshot
from uwfmil.cluster.claim import claimed
from uwfmil.cluster.environment import chosen_cluster, sbatch_variables
from uwfmil.cluster.executor import SbatchRefused
from uwfmil.cluster.graph import Plan, Task, by_group
from uwfmil.cluster.ledger import Ledger
from uwfmil.cluster.placement import Placement, current_failure, placements, queue_entries, settled_placements
from uwfmil.cluster.profile import Profile
from uwfmil.cluster.step import unfinished_tasks
from uwfmil.core.errors import InputError, WorkError, listed
from uwfmil.core.iterables import chunks, grouped
from uwfmil.core.keys import key_of
from uwfmil.core.messages import counted, say

Answer = TypeVar("Answer")


def submit(ledger: Ledger, plan: Plan, profile: Profile, before: Callable[[list[Task]], None]) -> list[str]:
    """Returns the ids of the new jobs. `before` sees the unfinished tasks first, and may refuse them by raising."""
    scheduler.require_slurm()
    with claimed(ledger.folder):
        submission = Submission(ledger, plan, profile)
        before(submission.to_do)
        scheduler.cancel(submission.outdated_ids, submission.cluster)
        if submission.to_submit:
            take_snapshot(ledger, plan.code)
            _say_which_variables_apply(profile, submission.to_submit)
        ledger.make_current(plan, submission.to_do)
        ledger.forget(submission.to_submit)
        job_ids = _submit_batches(submission)
        submission.redirect_waiting_jobs()

    already_queued = len(submission.to_do) - len(submission.to_submit)
    if already_queued:
        tasks = counted(already_queued, "task")
        say(f"Already queued or running: {tasks}. For other resources, `uwfmil cancel` first.")
    superseded_ids = sorted(submission.superseded_ids - submission.outdated_ids)
    if superseded_ids:
        say(f"Jobs from earlier settings are still queued ({listed(superseded_ids)}); scancel any that are not wanted.")
    return job_ids


def preview_batches(ledger: Ledger, plan: Plan, profile: Profile) -> list[Sbatch]:
    """Exactly what `submit` would send, with job names where the ids would be."""
    submission = Submission(ledger, plan, profile, is_preview=True)
    return [batch for batch, _ in submission.batches(lambda batch: batch.name)]


def cancel_jobs(ledger: Ledger) -> int:
    """Cancels every job of this folder, of whichever plan. Returns how many array elements that was."""
    jobs = {job.name: job for job in ledger.jobs() if ledger.owns(job)}
    alive = [entry for entry in queue_entries(jobs.values()).values() if entry.is_alive]
    ids_by_cluster = grouped((jobs[entry.name].cluster, entry.job_id) for entry in alive)
    for cluster, job_ids in ids_by_cluster.items():
        # The newest first, or a task that runs after failures would start when those before it were cancelled.
        scheduler.cancel(sorted(set(job_ids), key=int, reverse=True), cluster)
    return len(alive)


class Submission:
    """The jobs that a plan still needs, worked out from the ledger and from what is in the queue.

    Every id here is Slurm's, of a job or of one element.
    """

    def __init__(self, ledger: Ledger, plan: Plan, profile: Profile, *, is_preview: bool = False) -> None:
        _require_usable_path(ledger.folder)
        self.ledger = ledger
        self.plan = plan
        self.profile = profile
        self.is_preview = is_preview
        self.cluster = chosen_cluster(profile.sbatch)

        # The queue is read first: a task that ends after this is either done below, or was seen alive here.
        self.alive = self._living_placements()
        done = ledger.keys("done")
        failed = {key for key in ledger.keys("failed") & self.alive.keys() if self._has_failed(key)}
        self.to_do = unfinished_tasks(ledger, plan, done)

        # Elements that pack several tasks and have failed one. They will end in failure, however the rest go.
        self.failing_ids = {self.alive[key].id for key in failed}
        self.superseded_ids: set[str] = set()  # working on tasks that this plan does not have
        self.outdated_ids: set[str] = set()  # not yet started, and of another version of uwfmil: to be replaced
        self.queued: dict[str, Placement] = {}  # by key: the tasks that a living job will still run
        for key, placement in self.alive.items():
            if key not in plan.by_key and key not in done:
                self.superseded_ids.add(placement.id)
            if placement.is_pending and placement.job.code != plan.code:
                self.outdated_ids.add(placement.id)
            elif key not in done and key not in failed:
                self.queued[key] = placement

        self.to_submit = [task for task in self.to_do if task.key not in self.queued]
        last = plan.tasks[-1]
        if self.to_submit and last.key in self.queued and not self.queued[last.key].is_pending:
            self.to_submit.append(last)  # the attempt that is running now will miss the new results

        # What a task must wait for, to come after a group. `batches` adds the new jobs.
        self.ids_by_group: dict[str, list[str]] = defaultdict(list)
        for task in self.to_do:
            if task.key in self.queued:
                self.ids_by_group[task.group].append(self.queued[task.key].id)

    def _living_placements(self) -> dict[str, Placement]:
        look_up = placements if self.is_preview else settled_placements
        placed: dict[str, Placement] = self._ask_slurm(lambda: look_up(self.ledger), if_no_answer={})
        alive = {key: placement for key, placement in placed.items() if placement.is_alive}
        for placement in alive.values():
            if placement.id and placement.job.cluster != self.cluster:
                name = placement.job.cluster or "this node's cluster"
                raise InputError(f"This folder has jobs on {name}; submit there again, or `uwfmil cancel` them first.")
        return alive

    def _has_failed(self, key: str) -> bool:
        return bool(current_failure(self.ledger, key, self.alive[key]))

    def _ask_slurm(self, question: Callable[[], Answer], if_no_answer: Answer) -> Answer:
        """Only a preview goes on without an answer, so that a dry run works away from the cluster too."""
        try:
            return question()
        except scheduler.NoAnswer:
            if not self.is_preview:
                raise
            return if_no_answer

    def batches(self, launch: Callable[[Sbatch], str]) -> Iterator[tuple[Sbatch, str]]:
        """Makes and launches each batch in turn. `launch` returns the job's id, which later batches depend on."""
        if not self.to_submit:
            return
        min_pack = self._min_pack()
        max_array_size = self._max_array_size()
        earlier_jobs = len(self.ledger.keys("jobs"))  # in each name, so that a retry gets a new one
        for group, tasks in by_group(self.to_submit).items():
            dependency = self._dependency(tasks[0])
            all_elements = chunks(tasks, self._pack(tasks[0], min_pack))
            for elements in chunks(all_elements, max_array_size):
                first = elements[0][0]
                name = f"uwfmil-{first.stage}-{key_of(self.ledger.folder, first.key, earlier_jobs)[:8]}"
                batch = Sbatch(self.ledger, self.plan, self.profile, name, elements, dependency, self.cluster)
                job_id = launch(batch)
                self.ids_by_group[group].append(job_id)
                yield batch, job_id

    def _max_array_size(self) -> int:
        if self.profile.max_array_size:
            return self.profile.max_array_size
        return self._ask_slurm(lambda: scheduler.max_array_size(self.cluster), scheduler.DEFAULT_ARRAY_SIZE)

    def _pack(self, task: Task, min_pack: int) -> int:
        """How many tasks of this one's group go in an element."""
        return max(min_pack, self.profile.resources(task.stage, task.needs).pack)

    def _min_pack(self) -> int:
        """The fewest tasks to an element that keep the number of jobs within max_submit."""
        if not self.profile.max_submit:
            return 1
        queued_jobs = self._ask_slurm(lambda: scheduler.own_job_count(self.cluster), if_no_answer=0)
        room = self.profile.max_submit - queued_jobs
        groups = by_group(self.to_submit).values()
        largest_group = max(len(tasks) for tasks in groups)
        for min_pack in range(1, largest_group + 1):
            jobs = sum(math.ceil(len(tasks) / self._pack(tasks[0], min_pack)) for tasks in groups)
            if jobs <= room:
                return min_pack
        raise InputError(
            f"This needs at least {len(groups)} jobs, and max_submit leaves room for {max(room, 0)}; "
            "wait for your other jobs, or submit fewer encoders at a time."
        )

    def _dependency(self, task: Task) -> str:
        """What a task waits for, as sbatch's --dependency takes it."""
        ids = []
        for group in task.after:
            ids += self.ids_by_group[group]
        if task.runs_after_failure:
            # An earlier attempt that is still running must not publish its results over this one's.
            running = [placement for placement in self.alive.values() if not placement.is_pending]
            ids += [placement.id for placement in running if f"-{task.stage}-" in placement.job.name]
        if task.awaited_folder:
            awaited = placements(Ledger(Path(task.awaited_folder))).values()
            ids += [placement.id for placement in awaited if placement.is_alive and placement.id]

        ids_by_condition: dict[str, list[str]] = {"afterok": [], "afterany": []}
        for job_id in dict.fromkeys(ids):
            may_fail = task.runs_after_failure or task.awaited_folder or job_id in self.failing_ids
            ids_by_condition["afterany" if may_fail else "afterok"].append(job_id)
        return ",".join(":".join([condition, *found]) for condition, found in ids_by_condition.items() if found)

    def redirect_waiting_jobs(self) -> None:
        """Makes pending jobs wait for the new attempts. Left waiting for the failed ones, they would be cancelled."""
        resubmitted_groups = {task.group for task in self.to_submit}
        waiting: dict[str, Task] = {}
        for task in self.to_do:
            placement = self.queued.get(task.key)
            if placement and placement.is_pending and resubmitted_groups.intersection(task.after):
                waiting[scheduler.job_id_of(placement.id)] = task
        for job_id, task in waiting.items():
            try:
                scheduler.set_dependency(job_id, self._dependency(task), self.cluster)
            except scheduler.NoAnswer:
                say(f"Job {job_id} could not be made to wait for the new jobs; run this again when they have ended.")


def _require_usable_path(folder: Path) -> None:
    path = str(folder)
    if "%" in path or "\\" in path or not path.isprintable():
        raise InputError(f"Slurm cannot write logs under {folder.parent}; choose an --out without % or \\.")


def _submit_batches(submission: Submission) -> list[str]:
    job_ids: list[str] = []
    try:
        for batch, job_id in submission.batches(lambda batch: batch.submit().id):
            job_ids.append(job_id)
            task_count = sum(len(tasks) for tasks in batch.elements)
            say(f"Submitted job {job_id}: {batch.first_task.group}, {counted(task_count, 'task')}.")
    except SbatchRefused as reason:
        if not job_ids:
            raise InputError(f"sbatch refused the job ({reason}); check the cluster profile.") from None
        raise WorkError(
            f"sbatch refused a job ({reason}) after accepting {len(job_ids)}, which go ahead; "
            "run the same command again to submit the rest, with max_submit in the profile if this is a limit."
        ) from None
    return job_ids


def _say_which_variables_apply(profile: Profile, tasks: list[Task]) -> None:
    passed_on: set[str] = set()
    ignored: set[str] = set()
    for stage, needs in {(task.stage, task.needs) for task in tasks}:
        variables = sbatch_variables(profile.sbatch_options(stage, needs))
        passed_on.update(variables.passed_on)
        ignored.update(variables.ignored)
    if passed_on:
        say(f"sbatch also takes {listed(sorted(passed_on), 20)} from your environment.")
    if ignored:
        say(f"Ignoring {listed(sorted(ignored), 20)} where the profile or uwfmil sets the same; use the profile.")
