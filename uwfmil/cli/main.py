"""The entry point: runs one command, and turns its errors into a sentence and an exit status."""

import gc
import signal
import sys
from collections.abc import Sequence
from typing import Annotated

import typer
from typer import Option

from uwfmil.cli import caches, data, encoders, models, project, runs, sweeps
from uwfmil.cli.command import add_command
from uwfmil.core.errors import InputError, WorkError
from uwfmil.core.files import DISK_FULL, disk_full_message
from uwfmil.core.messages import say
from uwfmil.core.version import __version__

BAD_PATH = PermissionError | FileNotFoundError | NotADirectoryError | IsADirectoryError | FileExistsError

# Plain help, since importing rich's would double the wait for it. Locals can hold a DICOM header.
app = typer.Typer(
    rich_markup_mode=None, pretty_exceptions_enable=False, context_settings={"help_option_names": ["-h", "--help"]}
)
for function in (
    *(project.demo, project.init, project.doctor, data.check, data.shard, encoders.pretrain, sweeps.sweep),
    *(
        runs.status,
        runs.logs,
        runs.cancel,
        sweeps.report,
        models.train,
        models.card,
        models.bundle,
        models.predict,
        models.export,
        caches.cache,
    ),
):
    add_command(app, function)


def _show_version(asked: bool) -> None:
    if asked:
        print(f"uwfmil {__version__}")
        raise typer.Exit


@app.callback()
def _top(_: Annotated[bool, Option("--version", callback=_show_version, help="Print the version.")] = False) -> None:
    """Attention-MIL studies of ultra-widefield retinal images."""


def run(arguments: Sequence[str]) -> int:
    return int(typer.main.get_command(app).main(arguments, "uwfmil", standalone_mode=False) or 0)


def main() -> int:
    # A plan is very many small objects that all stay alive. Searching them for cycles took a sixth of its time.
    gc.set_threshold(20_000)
    # These are orderly stops, as Ctrl-C is: workers save, and the claim is released.
    for number in (signal.SIGTERM, signal.SIGUSR2):
        signal.signal(number, signal.default_int_handler)
    try:
        return run(sys.argv[1:] or ["--help"])
    except typer.TyperException as error:
        command = context.command_path if (context := getattr(error, "ctx", None)) else "uwfmil"
        say(f"uwfmil: {error.format_message().rstrip('.')}; see `{command} --help`.")
        return 2
    except (InputError, WorkError) as error:
        say(f"uwfmil: {error}")
        return 2 if isinstance(error, InputError) else 1
    except OSError as error:
        if error.errno is None:
            raise
        if error.errno in DISK_FULL:
            say(f"uwfmil: {disk_full_message(error)}")
            return 1
        place = f" at {error.filename}" if error.filename else ""
        say(f"uwfmil: {error.strerror}{place}; mend that, and run the command again.")
        return 2 if isinstance(error, BAD_PATH) else 1
