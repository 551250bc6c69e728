"""The errors that end a command, each with its exit status."""

import shlex
import sys
from collections.abc import Iterable
from difflib import get_close_matches
from importlib.util import find_spec


class InputError(ValueError):
    """The user must change something. The message says what, and how (exit status 2)."""


class WorkError(RuntimeError):
    """Work failed or is incomplete (exit status 1)."""


class Interrupted(Exception):
    """A task was asked to stop, and has saved what it can."""


def listed(names: Iterable[object], most: int = 12) -> str:
    texts = [str(name) for name in names]
    more = f" and {len(texts) - most:,} more" if len(texts) > most else ""
    return ", ".join(texts[:most]) + more


def choices(wrong: str, right: Iterable[str]) -> str:
    """The way out of a misspelt name."""
    names = list(right)
    close = get_close_matches(wrong, names, n=1)
    return (f"did you mean {close[0]}? The choices are " if close else "the choices are ") + listed(names, 30)


def install_command(extra: str) -> str:
    """With this Python, pip keeps the uwfmil that it has, however that was installed, and adds to it."""
    return shlex.join([sys.executable, "-m", "pip", "install", f"uwfmil[{extra}]"])


def require_extra(module: str, extra: str, purpose: str) -> None:
    if find_spec(module) is None:
        raise InputError(f"{purpose} needs {module}; install it with `{install_command(extra)}`.")


def first_line(error: BaseException) -> str:
    return str(error).strip().partition("\n")[0]
