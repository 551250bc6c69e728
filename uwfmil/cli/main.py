"""The entry point: runs one command, and turns its errors into a sentence and an exit status."""

import importlib
import signal
import sys
from collections.abc import Sequence

from uwfmil.cli.parser import build_parser
from uwfmil.core.errors import InputError, WorkError
from uwfmil.core.messages import say

MODULES = {
    "running": ("demo", "shard", "pretrain", "sweep", "report"),
    "following": ("status", "logs", "cancel"),
    "inspecting": ("init", "doctor", "check"),
    "applying": ("predict", "export"),
}


def run(arguments: Sequence[str]) -> int:
    options = build_parser().parse_args(arguments)
    module = next(module for module, commands in MODULES.items() if options.command in commands)
    return int(getattr(importlib.import_module(f"uwfmil.cli.{module}"), options.command)(options) or 0)


def main() -> int:
    # These are orderly stops, as Ctrl-C is: workers save, and the claim is released.
    for number in (signal.SIGTERM, signal.SIGUSR2):
        signal.signal(number, signal.default_int_handler)
    try:
        return run(sys.argv[1:] or ["--help"])
    except (InputError, WorkError) as error:
        say(f"uwfmil: {error}")
        return 2 if isinstance(error, InputError) else 1
    except KeyboardInterrupt as interrupt:
        say(f"\nuwfmil: {str(interrupt) or 'Stopped. Finished work is kept, and the same command resumes.'}")
        return 130
    except BrokenPipeError:
        return 1
    except OSError as error:
        if error.errno is None:
            raise
        say(
            f"uwfmil: {error.strerror}{f' at {error.filename}' if error.filename else ''}; "
            "mend that, and run the command again."
        )
        return (
            2
            if isinstance(
                error, PermissionError | FileNotFoundError | NotADirectoryError | IsADirectoryError | FileExistsError
            )
            else 1
        )
