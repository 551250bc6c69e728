"""A local worker process. It stays for many tasks, since importing torch takes seconds."""

import importlib
import os
import queue
import sys
import threading
from pathlib import Path

from uwfmil.cluster.attempt import attempt
from uwfmil.cluster.ledger import Ledger
from uwfmil.cluster.step import Context
from uwfmil.core.errors import Interrupted
from uwfmil.core.machine import reuse_freed_memory
from uwfmil.core.stop import Stop

INTERRUPTED = 75


def _keys_from_parent() -> "queue.SimpleQueue[str]":
    """The pipe closes when the parent ends, however it ends, and then there is nobody to work for."""
    keys: queue.SimpleQueue[str] = queue.SimpleQueue()
    # A copy of its own: a forked loader closes sys.stdin, and would wait for ever on this thread's lock.
    pipe = os.fdopen(os.dup(0))

    def read() -> None:
        for line in pipe:
            keys.put(line.strip())
        os._exit(INTERRUPTED)

    threading.Thread(target=read, daemon=True).start()
    return keys


def serve(context: Context, keys: "queue.SimpleQueue[str]", preload: list[str]) -> None:
    replies = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)
    for module in preload:
        importlib.import_module(module)
    while not context.stop.requested:
        task = context.plan.by_key[keys.get()]
        log = context.ledger.local_log(task)
        with log.open("a") as file:
            for stream in (1, 2):
                os.dup2(file.fileno(), stream)
        print(f"Running {task.id}", flush=True)
        print(int(attempt(task, context, log)), file=replies)


def main(mode: str, folder: str, plan_key: str, job: str, *rest: str) -> int:
    reuse_freed_memory()
    ledger, stop, keys = Ledger(Path(folder)), Stop().listen(), _keys_from_parent()
    context = Context(ledger, ledger.plan(plan_key), stop, job, int(os.environ["RANK"]) if mode == "rank" else 0)
    try:
        if mode == "rank":
            task = context.plan.by_key[rest[0]]
            return 0 if attempt(task, context, ledger.local_log(task)) else 1
        serve(context, keys, list(rest))
    except Interrupted:
        pass
    return INTERRUPTED


if __name__ == "__main__":
    code = main(*sys.argv[1:])
    sys.stderr.flush()
    os._exit(code)  # a failed rank's clean-up could wait for ever on the others
