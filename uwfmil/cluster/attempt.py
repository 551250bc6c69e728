"""Runs one task, wherever it has landed, and records how it ended."""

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


def attempt(task: Task, context: Context, log: Path) -> bool:
    """Whether it succeeded. `Interrupted` passes through: that is no failure, and the task will resume."""
    ledger = context.ledger
    try:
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
            ledger.finish(task, *outcome)
    except Interrupted:
        raise
    except Exception as error:
        _report(task, context, error, log)
        return False
    return True


def _report(task: Task, context: Context, error: Exception, log: Path) -> None:
    expected = isinstance(error, InputError | WorkError)
    message = str(error) if expected else f"{type(error).__name__}: {first_line(error)[:300]}"
    if isinstance(error, OSError) and error.errno in DISK_FULL:
        expected, message = True, disk_full_message(error)
        say(message)  # there may be no room to record it
    # On a full disk nothing can be written; `status` then says that no result was recorded.
    with suppress(OSError):
        log.parent.mkdir(parents=True, exist_ok=True)
        trace = "" if expected else "".join(traceback.format_exception(error))
        with log.open("a") as file:
            file.write(f"{task.id} failed: {message}\n{trace}")
    # One rank's failure brings the others down, and it is the first that explains them.
    if context.ledger.read("failed", task.key).get("job") != context.job:
        record_failure(task, context, _cause(error), message, log)


def record_failure(task: Task, context: Context, cause: str, message: str, log: Path) -> None:
    record = {"job": context.job, "cause": cause, "message": message, "log": str(log)}
    with suppress(OSError):
        context.ledger.write("failed", task.key, record)


def _cause(error: Exception) -> str:
    if isinstance(error, InputError):
        return BAD_INPUT
    # torch has a class for a GPU's memory, which is known here by name so as not to import it.
    if isinstance(error, MemoryError) or type(error).__name__ == "OutOfMemoryError":
        return "out of memory"
    if isinstance(error, OSError) and error.errno in DISK_FULL:
        return "disk full"
    return "exception"
