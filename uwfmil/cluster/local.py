"""Runs a plan's unfinished tasks on this machine, in a bounded pool."""

import shutil
import time
from collections import Counter, deque
from collections.abc import Callable, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from pathlib import Path
from typing import NamedTuple

from uwfmil.cluster.attempt import attempt
from uwfmil.cluster.claim import claimed
from uwfmil.cluster.graph import Plan, Task, by_group
from uwfmil.cluster.ledger import Job, Ledger
from uwfmil.cluster.placement import local_job_name, settled_placements
from uwfmil.cluster.processes import Worker, end_processes, run_ranks
from uwfmil.cluster.status import is_active
from uwfmil.cluster.step import Context, unfinished_tasks
from uwfmil.core.errors import InputError
from uwfmil.core.machine import cores
from uwfmil.core.messages import Pace, progress
from uwfmil.core.stop import Stop

MAX_THREAD_TASKS = 2  # each runs threads of its own, and a second task fills the gaps
RECHECK_SECONDS = 10  # between looks at another plan that a task waits for
SAVE_SECONDS = 15  # that a busy worker gets to save in, when the run is stopped


class Pool(NamedTuple):
    """The worker processes that a local run may start."""

    workers: int = 1
    gpus: Sequence[str] = ()  # dealt to the workers in turn
    preload: Sequence[str] = ()  # modules that workers import while they wait for their first task


def run_locally(
    ledger: Ledger,
    plan: Plan,
    pool: Pool,
    before: Callable[[list[Task]], None],
    on_results: Callable[[], None] = lambda: None,
) -> int:
    """Returns how many tasks there were to do. `before` sees them first, and may refuse them by raising."""
    with claimed(ledger.folder) as claim_id:
        to_do = unfinished_tasks(ledger, plan, ledger.keys("done"))
        _require_no_slurm_jobs(ledger, to_do)
        before(to_do)
        ledger.make_current(plan, to_do)
        if not to_do:
            return 0
        ledger.forget(to_do)
        ledger.logs.mkdir(exist_ok=True)
        job = Job(local_job_name(claim_id), "local", plan.code, [[task.key for task in to_do]])
        ledger.add_job(job)
        _Runner(Context(ledger, plan, Stop(), job.name, on_results=on_results), to_do, pool).run()
    return len(to_do)


def _require_no_slurm_jobs(ledger: Ledger, tasks: list[Task]) -> None:
    if not shutil.which("squeue"):
        return  # there is nobody to ask, and a second attempt at a task is harmless
    placed = settled_placements(ledger, {task.key for task in tasks})
    if any(placement.is_alive for placement in placed.values()):
        raise InputError(
            "Slurm jobs are still working on this; follow them with --slurm --wait, or `uwfmil cancel` them."
        )


class _Runner:
    """The scheduler of a local run. It starts each task once the groups that it waits for have ended."""

    def __init__(self, context: Context, to_do: list[Task], pool: Pool) -> None:
        self.context = context
        pooled = [task for task in to_do if task.needs.runs_in in ("thread", "process")]
        # These get the machine to themselves, after the pool.
        self.last = [task for task in to_do if task.needs.runs_in in ("main", "ranks")]

        # A group's tasks wait for the same things, so only the first of each queue is ever looked at.
        self.waiting = {group: deque(tasks) for group, tasks in by_group(pooled).items()}
        self.running: dict[Future[bool], tuple[Task, Worker | None]] = {}
        self.unended = Counter(task.group for task in pooled)  # waiting or running, by group
        self.planned = Counter(task.stage for task in pooled)
        self.ended: Counter[str] = Counter()  # by stage
        self.paces: dict[str, Pace] = {}  # by stage, since its tasks are alike and two stages' are not
        self.failed_groups: set[str] = set()
        self.recheck_times: dict[str, float] = {}  # by awaited folder

        worker_count = min(pool.workers, sum(task.needs.runs_in == "process" for task in to_do))
        gpus: Sequence[str | None] = pool.gpus or [None]
        self.workers = [
            Worker(context, cores() // worker_count, gpus[number % len(gpus)], pool.preload)
            for number in range(worker_count)
        ]
        self.idle_workers = list(self.workers)

    def run(self) -> None:
        # A worker's task takes a thread too, which only waits for the reply.
        with ThreadPoolExecutor(len(self.workers) + MAX_THREAD_TASKS) as threads:
            try:
                self._run_pool(threads)
            finally:
                self._stop_pool()
        for task in self.last:
            context = self.context._replace(stop=Stop())
            if task.needs.runs_in == "ranks":
                run_ranks(task, context)
            elif task.runs_after_failure or not self.failed_groups:
                attempt(task, context, context.ledger.local_log(task))

    def _run_pool(self, threads: ThreadPoolExecutor) -> None:
        if not self.waiting:
            return
        with progress("Tasks", self.planned.total()) as show:
            while self.waiting or self.running:
                self._start_ready_tasks(threads)
                show(self.ended.total(), self._describe_running())
                if self.waiting and not self.running:
                    time.sleep(0.2)
                for future in wait(self.running, timeout=1, return_when=FIRST_COMPLETED).done:
                    task, worker = self.running.pop(future)
                    if worker:
                        self.idle_workers.append(worker)
                    self._count_as_ended(task, succeeded=future.result())

    def _describe_running(self) -> str:
        """Such as "encode 4/16, 2.1 a minute, about 6 min left"."""
        described = []
        for stage in dict.fromkeys(task.stage for task, _ in self.running.values()):
            count = f"{stage} {self.ended[stage]:,}/{self.planned[stage]:,}"
            pace = self.paces[stage].text(self.ended[stage])
            described.append(f"{count}, {pace}" if pace else count)
        return "; ".join(described) or "waiting for an encoder"

    def _stop_pool(self) -> None:
        self.context.stop.request()
        busy = [worker.process for worker in self.workers if worker not in self.idle_workers]
        end_processes(busy, SAVE_SECONDS)
        end_processes([worker.process for worker in self.idle_workers], 0)

    def _start_ready_tasks(self, threads: ThreadPoolExecutor) -> None:
        for group, tasks in list(self.waiting.items()):
            while tasks:
                task = tasks[0]
                if self.failed_groups.intersection(task.after):
                    self._count_as_ended(task, succeeded=False)
                elif self._is_ready(task) and self._has_room_for(task):
                    self._start(task, threads)
                else:
                    break
                tasks.popleft()
            if not tasks:
                del self.waiting[group]

    def _is_ready(self, task: Task) -> bool:
        if any(self.unended[group] for group in task.after):
            return False
        folder = task.awaited_folder
        if not folder:
            return True
        if time.monotonic() < self.recheck_times.get(folder, 0):
            return False
        if is_active(Path(folder)):
            self.recheck_times[folder] = time.monotonic() + RECHECK_SECONDS
            return False
        return True

    def _has_room_for(self, task: Task) -> bool:
        if task.needs.runs_in == "process":
            return bool(self.idle_workers)
        busy_workers = len(self.workers) - len(self.idle_workers)
        return len(self.running) - busy_workers < MAX_THREAD_TASKS

    def _start(self, task: Task, threads: ThreadPoolExecutor) -> None:
        self.paces.setdefault(task.stage, Pace(self.planned[task.stage], self.ended[task.stage]))
        worker = None
        if task.needs.runs_in == "process":
            worker = self.idle_workers.pop()
            future = threads.submit(worker.run, task)
        else:
            future = threads.submit(attempt, task, self.context, self.context.ledger.local_log(task))
        self.running[future] = (task, worker)

    def _count_as_ended(self, task: Task, succeeded: bool) -> None:
        self.ended[task.stage] += 1
        self.unended[task.group] -= 1
        if not succeeded:
            self.failed_groups.add(task.group)
