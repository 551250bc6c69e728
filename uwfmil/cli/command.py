"""What every command does beyond typer's own: groups of flags, examples, repeated flags and Ctrl-C."""

import inspect
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import is_dataclass
from typing import Any

import typer
from typer.core import TyperCommand

from uwfmil.core.messages import say

MULTI_VALUE_FLAGS = ("--exclude",)  # as in --exclude A B, which typer has no form for


class Command(TyperCommand):
    """A typer command that reads --exclude A B, warns of a repeated flag, and says what Ctrl-C has left."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        args = list(_with_flag_before_each_value(args))
        if not ctx.resilient_parsing:  # which is set while the shell completes a word
            self._warn_of_repeated_flags(ctx, args)
        return super().parse_args(ctx, args)

    def _warn_of_repeated_flags(self, ctx: Any, args: list[str]) -> None:
        _, _, flags_given = self.make_parser(ctx).parse_args(list(args))
        for flag, count in Counter(flags_given).items():
            takes_one_value = not flag.multiple and not getattr(flag, "is_flag", False)
            if takes_one_value and count > 1:
                say(f"Warning: {flag.opts[0]} takes one value and was given {count}; the last one is used.")

    def invoke(self, ctx: Any) -> Any:
        try:
            return super().invoke(ctx)
        except KeyboardInterrupt as interrupt:  # typer makes it status 130, and drops its message
            message = str(interrupt) or "Stopped. Finished work is kept, and the same command resumes."
            say(f"\nuwfmil: {message}")
            raise


def _with_flag_before_each_value(words: list[str]) -> Iterator[str]:
    """Turns --exclude A B into --exclude A --exclude B."""
    flag = ""
    previous = ""
    for word in words:
        if word.startswith("-"):
            flag = word
        elif flag in MULTI_VALUE_FLAGS and previous != flag:
            yield flag
        yield word
        previous = word


def add_command(app: typer.Typer, function: Callable[..., int | None]) -> None:
    """Registers a function as a command. The last paragraph of its docstring is the example in --help.

    A parameter whose type is a dataclass is a group of flags that commands share. typer is shown the fields, and the
    function gets the dataclass.
    """
    flag_groups: dict[str, type] = {}
    own_parameters = []
    group_parameters: list[inspect.Parameter] = []
    for name, parameter in inspect.signature(function).parameters.items():
        if isinstance(parameter.annotation, type) and is_dataclass(parameter.annotation):
            flag_groups[name] = parameter.annotation
            group_parameters += inspect.signature(parameter.annotation).parameters.values()
        else:
            own_parameters.append(parameter)

    def command(**values: Any) -> int | None:
        for name, group in flag_groups.items():
            fields = {field: values.pop(field) for field in inspect.signature(group).parameters}
            values[name] = group(**fields)
        return function(**values)

    # As keywords, since one without a default could not otherwise follow one with a default.
    keywords = [each.replace(kind=each.KEYWORD_ONLY) for each in own_parameters + group_parameters]
    command.__signature__ = inspect.Signature(keywords)  # type: ignore[attr-defined]
    purpose, _, example = (inspect.getdoc(function) or "").rpartition("\n\n")
    epilog = f"\b\nExample:\n{example}"  # \b keeps typer from joining the lines
    app.command(function.__name__, cls=Command, help=purpose, epilog=epilog)(command)
