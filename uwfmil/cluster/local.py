"""Runs what a plan still lacks on this machine, in a bounded pool."""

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
from uwfmil.cluster.processes import Worker, end, run_ranks
from uwfmil.cluster.status import is_active, settled_placements
from uwfmil.cluster.step import Context, unfinished_tasks
from uwfmil.core.errors import InputError
from uwfmil.core.machine import cores
from uwfmil.core.messages import progress
from uwfmil.core.stop import Stop

GATE_SECONDS = 10
THREAD_TASKS = 2  # each runs threads of its own; a second one fills the gaps


class Pool(NamedTuple):
    workers: int = 1
    gpus: Sequence[str] = ()
    preload: Sequence[str] = ()  # imported by workers while they wait for their first task


def run_locally(ledger: Ledger, plan: Plan, pool: Pool, before: Callable[[list[Task]], None]) -> int:
    """Returns how many tasks there were to do. `before` sees them first, and may refuse them."""
    with claimed(ledger.folder) as token:
        to_do = unfinished_tasks(ledger, plan, ledger.keys("done"))
        # On a machine with no Slurm there is nobody to ask, and a second attempt is harmless.
        placed = settled_placements(ledger, {task.key for task in to_do}) if shutil.which("squeue") else {}
        if any(place.alive for place in placed.values()):
            raise InputError(
                "Slurm jobs are still working on this; follow them with --slurm --wait, or `uwfmil cancel` them."
            )
        before(to_do)
        ledger.make_current(plan, to_do)
        if to_do:
            ledger.forget(to_do)
            ledger.logs.mkdir(exist_ok=True)
            ledger.add_job(job := Job(f"local-{token}", "local", plan.code, [[task.key for task in to_do]]))
            _Runner(Context(ledger, plan, Stop(), job.name), to_do, pool).run()
    return len(to_do)


class _Runner:
    def __init__(self, context: Context, to_do: list[Task], pool: Pool) -> None:
        self.context = context
        first = [task for task in to_do if task.needs.runs_in in ("thread", "process")]
        # A group's tasks wait for the same things, so only the first of each is ever looked at.
        self.waiting = {group: deque(tasks) for group, tasks in by_group(first).items()}
        self.last = [task for task in to_do if task.needs.runs_in in ("main", "ranks")]
        self.left = Counter(task.group for task in first)
        self.ended = 0
        self.broken: set[str] = set()
        self.running: dict[Future[bool], tuple[Task, Worker | None]] = {}
        self.gates: dict[str, float] = {}
        count = min(pool.workers, sum(task.needs.runs_in == "process" for task in to_do))
        gpus: Sequence[str | None] = pool.gpus or [None]
        self.workers = [Worker(context, cores() // count, gpus[i % len(gpus)], pool.preload) for i in range(count)]
        self.idle = list(self.workers)

    def run(self) -> None:
        with ThreadPoolExecutor(len(self.workers) + THREAD_TASKS) as threads:
            try:
                self._drain(threads)
            finally:
                self.context.stop.request()
                end([worker.process for worker in self.workers if worker not in self.idle], 15)
                end([worker.process for worker in self.idle], 0)
        for task in self.last:
            context = self.context._replace(stop=Stop())
            if task.needs.runs_in == "ranks":
                run_ranks(task, context)
            elif task.runs_after_failure or not self.broken:
                attempt(task, context, context.ledger.local_log(task))

    def _drain(self, threads: ThreadPoolExecutor) -> None:
        if not (total := self.left.total()):
            return
        with progress("Tasks", total + len(self.last)) as show:
            while self.waiting or self.running:
                self._start_what_can(threads)
                stages = Counter(task.stage for task, _ in self.running.values())
                show(self.ended, ", ".join(stages) or "waiting for an encoder")
                if not self.running and self.waiting:
                    time.sleep(0.2)
                for future in wait(self.running, timeout=1, return_when=FIRST_COMPLETED).done:
                    task, worker = self.running.pop(future)
                    self.idle += [worker] if worker else []
                    self._ended(task, future.result())

    def _start_what_can(self, threads: ThreadPoolExecutor) -> None:
        for group, tasks in list(self.waiting.items()):
            while tasks and self._dispose(tasks[0], threads):
                tasks.popleft()
            if not tasks:
                del self.waiting[group]

    def _ended(self, task: Task, succeeded: bool) -> None:
        self.ended += 1
        self.left[task.group] -= 1
        if not succeeded:
            self.broken.add(task.group)

    def _dispose(self, task: Task, threads: ThreadPoolExecutor) -> bool:
        """Starts the task, or gives it up, if the time has come."""
        if self.broken.intersection(task.after):
            self._ended(task, False)
            return True
        if any(self.left[group] for group in task.after) or (
            task.awaited_folder and self._is_shut(task.awaited_folder)
        ):
            return False
        if task.needs.runs_in == "process":
            if not self.idle:
                return False
            worker = self.idle.pop()
            self.running[threads.submit(worker.run, task)] = task, worker
        elif len(self.running) - (len(self.workers) - len(self.idle)) < THREAD_TASKS:
            log = self.context.ledger.local_log(task)
            self.running[threads.submit(attempt, task, self.context, log)] = task, None
        else:
            return False
        return True

    def _is_shut(self, gate: str) -> bool:
        if time.monotonic() < self.gates.get(gate, 0):
            return True
        if shut := is_active(Path(gate)):
            self.gates[gate] = time.monotonic() + GATE_SECONDS
        return shut
