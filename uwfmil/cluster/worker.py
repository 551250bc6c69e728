"""A process of a local run: one rank of a task, or a pool worker. A worker runs many tasks, to import torch once."""

import importlib
import os
import sys
import threading
from collections.abc import Sequence
from pathlib import Path
from queue import SimpleQueue

from uwfmil.cluster.attempt import attempt
from uwfmil.cluster.ledger import Ledger
from uwfmil.cluster.step import Context
from uwfmil.core.errors import Interrupted
from uwfmil.core.machine import collect_garbage_less_often, reuse_freed_memory
from uwfmil.core.stop import Stop

INTERRUPTED = 75  # the exit status of a process that was stopped, and has not failed
SUCCEEDED = "succeeded"  # a worker's replies, one a task
FAILED = "failed"

STDIN, STDOUT, STDERR = 0, 1, 2


def main(mode: str, folder: str, plan_key: str, job: str, *arguments: str) -> int:
    """In the mode `rank`, the argument is its task's key. In the mode `serve`, they are modules to import first."""
    reuse_freed_memory()
    collect_garbage_less_often()
    stop = Stop().listen()
    keys = _keys_from_parent()
    ledger = Ledger(Path(folder))
    context = Context(ledger, ledger.plan(plan_key), stop, job)
    try:
        if mode == "rank":
            return _run_rank(context._replace(rank=int(os.environ["RANK"])), arguments[0])
        _serve(context, keys, arguments)
    except Interrupted:
        pass
    return INTERRUPTED


def _keys_from_parent() -> SimpleQueue[str]:
    """Reads standard input in a thread. It closes when the parent ends, however it ends, and this process then ends."""
    keys: SimpleQueue[str] = SimpleQueue()
    # A copy of its own: a forked loader closes sys.stdin, and would wait for ever on this thread's lock.
    pipe = os.fdopen(os.dup(STDIN))

    def read() -> None:
        for line in pipe:
            keys.put(line.strip())
        os._exit(INTERRUPTED)

    threading.Thread(target=read, daemon=True).start()
    return keys


def _run_rank(context: Context, key: str) -> int:
    task = context.plan.by_key[key]
    succeeded = attempt(task, context, context.ledger.local_log(task))
    return 0 if succeeded else 1


def _serve(context: Context, keys: SimpleQueue[str], preload: Sequence[str]) -> None:
    # The replies keep standard output to themselves. Whatever else is printed goes to a log.
    replies = os.fdopen(os.dup(STDOUT), "w", buffering=1)
    os.dup2(STDERR, STDOUT)
    for module in preload:
        importlib.import_module(module)
    while not context.stop.requested:
        task = context.plan.by_key[keys.get()]
        log = context.ledger.local_log(task)
        with log.open("a") as file:
            os.dup2(file.fileno(), STDOUT)
            os.dup2(file.fileno(), STDERR)
        print(f"Running {task.id}", flush=True)
        succeeded = attempt(task, context, log)
        print(SUCCEEDED if succeeded else FAILED, file=replies)


if __name__ == "__main__":
    exit_status = main(*sys.argv[1:])
    sys.stderr.flush()
    os._exit(exit_status)  # a failed rank's clean-up could wait for ever on the others
