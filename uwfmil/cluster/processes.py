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
from uwfmil.cluster.worker import INTERRUPTED
from uwfmil.core.machine import cores

Process = subprocess.Popen[str]


def _start(context: Context, mode: str, rest: Sequence[str], threads: int, environment: dict[str, str]) -> Process:
    command = [sys.executable, "-m", "uwfmil.cluster.worker", mode, str(context.ledger.folder), context.plan.key]
    limits = dict.fromkeys(("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "UWFMIL_CORES"), str(max(1, threads)))
    return subprocess.Popen(
        [*command, context.job, *rest],
        env={**os.environ, **limits, **environment},
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE if mode == "serve" else None,
        text=True,
        start_new_session=True,  # Ctrl-C comes to the parent alone, which then stops them in order
    )


def end(processes: Sequence[Process], patience: float) -> None:
    """Asks first, so that they can save. Killing the group takes a rank's loaders with it."""
    deadline = time.monotonic() + patience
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
    if context.ledger.read("failed", task.key):
        return
    hint = ", most often for lack of memory" if code == -signal.SIGKILL else ""
    ending = f"was killed by {signal.Signals(-code).name}{hint}" if code < 0 else f"ended with status {code}"
    record_failure(task, context, "killed", f"its process {ending}", context.ledger.local_log(task))


class Worker:
    def __init__(self, context: Context, threads: int, gpu: str | None, preload: Sequence[str]) -> None:
        environment = {} if gpu is None else {"CUDA_VISIBLE_DEVICES": gpu}
        self.context, self._launch = context, lambda: _start(context, "serve", preload, threads, environment)
        self.process, self.has_gpu = self._launch(), gpu is not None

    def run(self, task: Task) -> bool:
        if self.process.poll() is not None:
            self.process = self._launch()
        assert self.process.stdin and self.process.stdout
        reply = ""
        with suppress(BrokenPipeError):
            print(task.key, file=self.process.stdin, flush=True)
            reply = self.process.stdout.readline()
        if not reply and not self.context.stop.requested:
            _record_death(task, self.context, self.process.wait())
        if reply.strip() == "0" and self.has_gpu:
            end([self.process], 0)  # a CUDA error can outlive its task, and would fail every later one
        return reply.strip() == "1"


def run_ranks(task: Task, context: Context) -> bool:
    count = task.needs.ranks
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        meeting = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(probe.getsockname()[1])}
    meeting |= dict.fromkeys(("WORLD_SIZE", "LOCAL_WORLD_SIZE"), str(count))
    places = [meeting | {"RANK": str(rank), "LOCAL_RANK": str(rank)} for rank in range(count)]
    ranks = [_start(context, "rank", [task.key], cores() // count, place) for place in places]
    patience = 120.0  # for a checkpoint on Ctrl-C
    try:
        while None in (codes := [rank.poll() for rank in ranks]) and not set(codes) - {None, 0, INTERRUPTED}:
            time.sleep(0.1)
        patience = 0  # the survivors of a failure would only wait for the rank that has gone
    finally:
        end(ranks, patience)
    if failed := [code for code in codes if code not in (None, 0, INTERRUPTED)]:
        _record_death(task, context, min(code or 0 for code in failed))
    return not any(codes)
