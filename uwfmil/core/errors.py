"""The errors that end a command, each with its exit status, and parts of their messages."""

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


def listed(names: Iterable[object], max_names: int = 12) -> str:
    """Such as "a, b and 3 more"."""
    texts = [str(name) for name in names]
    shown = ", ".join(texts[:max_names])
    if len(texts) > max_names:
        return f"{shown} and {len(texts) - max_names:,} more"
    return shown


def choices(wrong: str, right: Iterable[str]) -> str:
    """The end of a message about a misspelt name: the closest right one, and all of them."""
    names = list(right)
    closest = get_close_matches(wrong, names, n=1)
    if closest:
        return f"did you mean {closest[0]}? The choices are {listed(names, 30)}"
    return f"the choices are {listed(names, 30)}"


def install_command(extra: str) -> str:
    """Run with this Python, pip keeps the uwfmil that it has, however that was installed, and adds to it."""
    return shlex.join([sys.executable, "-m", "pip", "install", f"uwfmil[{extra}]"])


def require_extra(module: str, extra: str, purpose: str) -> None:
    if find_spec(module) is None:
        raise InputError(f"{purpose} needs {module}; install it with `{install_command(extra)}`.")


def first_line(error: BaseException) -> str:
    return str(error).strip().partition("\n")[0]


def first_error(error: BaseException) -> BaseException:
    """The error that started it all, where cleaning up after one raised another."""
    while error.__context__ and not error.__suppress_context__:
        error = error.__context__
    return error
