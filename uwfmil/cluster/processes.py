"""Starts and ends the processes of a local run: pool workers, and the ranks of a distributed task."""

import os
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Sequence
from contextlib import suppress

from uwfmil.cluster.attempt import record_failure
from uwfmil.cluster.graph import Task
from uwfmil.cluster.step import Context
from uwfmil.cluster.worker import FAILED, INTERRUPTED, SUCCEEDED
from uwfmil.core.machine import cores

Process = subprocess.Popen[str]

CHECKPOINT_SECONDS = 120  # that ranks get to save in, on Ctrl-C


class Worker:
    """The command's handle on one pool process. It sends task keys down a pipe, and restarts a process that ends."""

    def __init__(self, context: Context, threads: int, gpu: str | None, preload: Sequence[str]) -> None:
        self.context = context
        self.threads = threads
        self.gpu = gpu
        self.preload = preload
        self.process = self._start()

    def _start(self) -> Process:
        variables = {} if self.gpu is None else {"CUDA_VISIBLE_DEVICES": self.gpu}
        return _start_process(self.context, "serve", self.preload, self.threads, variables)

    def run(self, task: Task) -> bool:
        """Waits for the task, and returns whether it succeeded."""
        if self.process.poll() is not None:
            self.process = self._start()
        assert self.process.stdin and self.process.stdout
        reply = ""
        with suppress(BrokenPipeError):
            print(task.key, file=self.process.stdin, flush=True)
            reply = self.process.stdout.readline().strip()
        if not reply and not self.context.stop.requested:
            _record_death(task, self.context, self.process.wait())
        if reply == FAILED and self.gpu is not None:
            end_processes([self.process], 0)  # a CUDA error can outlive its task, and would fail every later one
        return reply == SUCCEEDED


def run_ranks(task: Task, context: Context) -> None:
    """Runs a distributed task with a process for each rank, until all have ended or one has failed."""
    count = task.needs.ranks
    shared_variables = {
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": str(_free_port()),
        "WORLD_SIZE": str(count),
        "LOCAL_WORLD_SIZE": str(count),
    }
    ranks = []
    for rank in range(count):
        variables = shared_variables | {"RANK": str(rank), "LOCAL_RANK": str(rank)}
        ranks.append(_start_process(context, "rank", [task.key], cores() // count, variables))

    grace_seconds = CHECKPOINT_SECONDS
    try:
        failure_codes = _wait_for_ranks(ranks)
        grace_seconds = 0  # the survivors of a failure would only wait for the rank that has gone
    finally:
        end_processes(ranks, grace_seconds)
    if failure_codes:
        _record_death(task, context, min(failure_codes))  # a signal is negative, and explains more than a status


def _free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def _wait_for_ranks(ranks: Sequence[Process]) -> list[int]:
    """Returns the exit codes of those that failed."""
    while True:
        codes = [rank.poll() for rank in ranks]
        failure_codes = [code for code in codes if code and code != INTERRUPTED]
        if failure_codes or None not in codes:
            return failure_codes
        time.sleep(0.1)


def _start_process(
    context: Context, mode: str, arguments: Sequence[str], threads: int, variables: dict[str, str]
) -> Process:
    """Starts worker.py, whose `main` describes the arguments."""
    command = [sys.executable, "-m", "uwfmil.cluster.worker", mode]
    command += [str(context.ledger.folder), context.plan.key, context.job, *arguments]
    thread_limits = dict.fromkeys(("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "UWFMIL_CORES"), str(max(1, threads)))
    return subprocess.Popen(
        command,
        env={**os.environ, **thread_limits, **variables},
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE if mode == "serve" else None,
        text=True,
        start_new_session=True,  # Ctrl-C comes to the parent alone, which then stops them in order
    )


def end_processes(processes: Sequence[Process], grace_seconds: float) -> None:
    """Sends SIGTERM so that they can save, and then kills each one's process group, which has its loaders."""
    deadline = time.monotonic() + grace_seconds
    try:
        for process in processes:
            process.terminate()
        for process in processes:
            with suppress(subprocess.TimeoutExpired):
                process.wait(max(0, deadline - time.monotonic()))
    finally:
        for process in processes:
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()


def _record_death(task: Task, context: Context, code: int) -> None:
    """Records the failure of a task whose process ended before it could do so itself."""
    if context.ledger.read("failed", task.key):
        return
    if code >= 0:
        message = f"its process ended with status {code}"
    else:
        message = f"its process was killed by {signal.Signals(-code).name}"
    if code == -signal.SIGKILL:
        message += ", most often for lack of memory"
    record_failure(task, context, "killed", message, context.ledger.local_log(task))
