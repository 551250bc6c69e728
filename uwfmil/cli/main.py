"""The entry point: runs one command, and turns its errors into a sentence and an exit status."""

import signal
import sys
from collections.abc import Sequence
from typing import Annotated

import typer
from typer import Option

from uwfmil.cli import caches, data, models, pretraining, project, recalibration, runs, sweeps
from uwfmil.cli.command import add_command
from uwfmil.core.errors import InputError, WorkError
from uwfmil.core.files import DISK_FULL, disk_full_message
from uwfmil.core.machine import collect_garbage_less_often, reuse_freed_memory
from uwfmil.core.messages import say
from uwfmil.core.version import __version__

# In the order of --help.
COMMANDS = (
    project.demo,
    project.init,
    project.doctor,
    data.check,
    data.shard,
    pretraining.pretrain,
    sweeps.sweep,
    runs.status,
    runs.logs,
    runs.cancel,
    sweeps.report,
    models.train,
    models.card,
    models.bundle,
    models.predict,
    recalibration.recalibrate,
    models.export,
    caches.cache,
)

WORK_FAILED = 1  # exit statuses
BAD_INPUT = 2
BAD_PATH_ERRORS = PermissionError | FileNotFoundError | NotADirectoryError | IsADirectoryError | FileExistsError

app = typer.Typer(
    rich_markup_mode=None,  # importing rich would double the wait for --help
    pretty_exceptions_enable=False,  # those show local variables, which can hold a DICOM header
    context_settings={"help_option_names": ["-h", "--help"]},
)
for function in COMMANDS:
    add_command(app, function)


def _show_version(requested: bool) -> None:
    if requested:
        print(f"uwfmil {__version__}")
        raise typer.Exit


@app.callback()
def _top(_: Annotated[bool, Option("--version", callback=_show_version, help="Print the version.")] = False) -> None:
    """Attention-MIL studies of ultra-widefield retinal images."""


def run(arguments: Sequence[str]) -> int:
    """Runs one command, and lets its errors through."""
    exit_status = typer.main.get_command(app).main(arguments, "uwfmil", standalone_mode=False)
    return int(exit_status or 0)


def main() -> int:
    collect_garbage_less_often()
    reuse_freed_memory()  # `predict` and `report` run an encoder in this process
    # These signals stop a command in order, as Ctrl-C does: workers save, and the folder's claim is released.
    for number in (signal.SIGTERM, signal.SIGUSR2):
        signal.signal(number, signal.default_int_handler)
    try:
        return run(sys.argv[1:] or ["--help"])
    except typer.TyperException as error:
        context = getattr(error, "ctx", None)
        command = context.command_path if context else "uwfmil"
        say(f"uwfmil: {error.format_message().rstrip('.')}; see `{command} --help`.")
        return BAD_INPUT
    except InputError as error:
        say(f"uwfmil: {error}")
        return BAD_INPUT
    except WorkError as error:
        say(f"uwfmil: {error}")
        return WORK_FAILED
    except OSError as error:
        if error.errno is None:  # from a library, and not from the system: its traceback is all that explains it
            raise
        return _report_system_error(error)


def _report_system_error(error: OSError) -> int:
    if error.errno in DISK_FULL:
        say(f"uwfmil: {disk_full_message(error)}")
        return WORK_FAILED
    location = f" at {error.filename}" if error.filename else ""
    say(f"uwfmil: {error.strerror}{location}; mend that, and run the command again.")
    return BAD_INPUT if isinstance(error, BAD_PATH_ERRORS) else WORK_FAILED
