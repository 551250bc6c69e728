"""Runs one task, in whichever process it has landed, and records how it ended."""

import traceback
from contextlib import suppress
from pathlib import Path

from uwfmil.cluster.graph import Task
from uwfmil.cluster.meter import metered
from uwfmil.cluster.step import Context, step_of
from uwfmil.core.errors import InputError, Interrupted, WorkError, first_line
from uwfmil.core.files import DISK_FULL, disk_full_message
from uwfmil.core.messages import say
from uwfmil.core.version import code_version

BAD_INPUT = "bad input"
MAX_MESSAGE_LENGTH = 300  # of an unexpected error's; the log has the rest


def attempt(task: Task, context: Context, log: Path) -> bool:
    """Returns whether the task succeeded. `Interrupted` passes through: it is no failure, and the task will resume."""
    try:
        _run(task, context)
    except Interrupted:
        raise
    except Exception as error:
        _report(task, context, error, log)
        return False
    return True


def _run(task: Task, context: Context) -> None:
    ledger = context.ledger
    if context.plan.code != code_version():
        raise WorkError(
            f"This task was submitted by uwfmil {context.plan.code}, and {code_version()} is installed now; "
            "run the command again to submit it anew."
        )
    if context.rank == 0:
        ledger.erase("failed", task.key)
        ledger.write("started", task.key, {"job": context.job})
    with metered(ledger, task, context.rank):
        outcome = step_of(task).run(context)
    if context.rank == 0:
        ledger.finish(task, outcome.cached, outcome.published, outcome.result)


def _report(task: Task, context: Context, error: Exception, log: Path) -> None:
    trace = ""
    if isinstance(error, InputError):
        cause = BAD_INPUT
        message = str(error)
    elif isinstance(error, WorkError):
        cause = "exception"
        message = str(error)
    elif isinstance(error, OSError) and error.errno in DISK_FULL:
        cause = "disk full"
        message = disk_full_message(error)
        say(message)  # there may be no room to record it
    else:
        cause = "out of memory" if _is_out_of_memory(error) else "exception"
        message = f"{type(error).__name__}: {first_line(error)[:MAX_MESSAGE_LENGTH]}"
        trace = "".join(traceback.format_exception(error))

    # On a full disk nothing can be written. `status` then says that no result was recorded.
    with suppress(OSError):
        log.parent.mkdir(parents=True, exist_ok=True)
        with log.open("a") as file:
            file.write(f"{task.id} failed: {message}\n{trace}")
    # One rank's failure brings the others down, and it is the first that explains them.
    if context.ledger.read("failed", task.key).get("job") != context.job:
        record_failure(task, context, cause, message, log)


def _is_out_of_memory(error: Exception) -> bool:
    # torch's error for a GPU's memory is known by its name, so as not to import torch.
    return isinstance(error, MemoryError) or type(error).__name__ == "OutOfMemoryError"


def record_failure(task: Task, context: Context, cause: str, message: str, log: Path) -> None:
    record = {"job": context.job, "cause": cause, "message": message, "log": str(log)}
    with suppress(OSError):
        context.ledger.write("failed", task.key, record)
