"""What every command does beyond typer's own: groups of flags, examples, repeated flags and Ctrl-C."""

import inspect
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import is_dataclass
from itertools import pairwise
from typing import Any

import typer
from typer.core import TyperCommand

from uwfmil.core.messages import say

TAKE_SEVERAL = ("--exclude",)  # as in --exclude A B, which typer has no form for


class Command(TyperCommand):
    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        args = list(_one_value_a_flag(args))
        given = Counter(self.make_parser(ctx).parse_args(list(args))[2])
        for flag, count in given.items():
            if count > 1 and not (flag.multiple or getattr(flag, "is_flag", False) or ctx.resilient_parsing):
                say(f"Warning: {flag.opts[0]} takes one value and was given {count}; the last one is used.")
        return super().parse_args(ctx, args)

    def invoke(self, ctx: Any) -> Any:
        try:
            return super().invoke(ctx)
        except KeyboardInterrupt as interrupt:  # typer makes it status 130, and drops its message
            say(f"\nuwfmil: {str(interrupt) or 'Stopped. Finished work is kept, and the same command resumes.'}")
            raise


def _one_value_a_flag(args: list[str]) -> Iterator[str]:
    flag = ""
    for before, word in pairwise(["", *args]):
        if word.startswith("-"):
            flag = word
        elif flag in TAKE_SEVERAL and before != flag:
            yield flag
        yield word


def add_command(app: typer.Typer, function: Callable[..., int | None]) -> None:
    """A parameter that is a dataclass stands for its fields. The docstring's last paragraph is the example."""
    parameters = inspect.signature(function).parameters
    groups = {name: each.annotation for name, each in parameters.items() if isinstance(each.annotation, type)}
    groups = {name: group for name, group in groups.items() if is_dataclass(group)}

    def command(**values: Any) -> int | None:
        for name, group in groups.items():
            values[name] = group(**{flag: values.pop(flag) for flag in inspect.signature(group).parameters})
        return function(**values)

    flat = [each for name, each in parameters.items() if name not in groups]
    flat += [each for group in groups.values() for each in inspect.signature(group).parameters.values()]
    command.__signature__ = inspect.Signature([each.replace(kind=each.KEYWORD_ONLY) for each in flat])  # type: ignore[attr-defined]
    purpose, _, example = (inspect.getdoc(function) or "").rpartition("\n\n")
    app.command(function.__name__, cls=Command, help=purpose, epilog=f"\b\nExample:\n{example}")(command)
