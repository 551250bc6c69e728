"""Label text to classes and their order."""

import re
import shlex
import unicodedata
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from itertools import pairwise
from typing import Any, NamedTuple

from uwfmil.core.errors import InputError, listed

MAX_CLASSES = 100
_WHOLE = re.compile(r"([+-]?\d+)(?:[.,]0+)?(?:[eE][+-]?0+)?")


def spelling(label: str) -> str:
    """2, 2.0 and 2,0 are one grade."""
    text = " ".join(unicodedata.normalize("NFC", label).split())
    return str(int(match[1])) if (match := _WHOLE.fullmatch(text)) else text


def identity(label: str) -> str:
    return spelling(label).casefold()


def are_numbers(names: Sequence[str]) -> bool:
    return all(_WHOLE.fullmatch(name) for name in names)


FlagWriter = Callable[[str, Any], str]  # a setting of a target and a value, as the flag that gives it


def plain_flag(setting: str, value: Any) -> str:
    return f"--{setting} {shlex.quote(value if isinstance(value, str) else ','.join(value))}"


class Cells(NamedTuple):
    """A data set's labels as they were written."""

    texts: Sequence[str]
    declared: Sequence[str]  # the classes that the user listed, in order
    source: str
    flag: FlagWriter = plain_flag


def class_names(cells: Cells, *, on_a_scale: bool) -> list[str]:
    """With `on_a_scale`, numbers are taken to be grades."""
    classes = [spelling(name) for name in cells.declared] or _found_classes(cells, on_a_scale)
    if len({identity(name) for name in classes}) < len(classes):
        raise InputError(f"The classes {listed(classes)} name one class twice; list each once.")
    if len({identity(text) for text in set(cells.texts)}) < 2:
        only = f"only the class {cells.texts[0]}" if cells.texts else "no labelled images"
        raise InputError(f"{cells.source} has {only}; a classifier needs images of two classes or more.")
    return classes


def commonest_spellings(texts: Iterable[str], source: str, remedy: str = "check --label-column") -> list[str]:
    commonest: dict[str, str] = {}
    for label, _ in sorted(Counter(map(spelling, texts)).items(), key=lambda item: (-item[1], item[0])):
        commonest.setdefault(identity(label), label)
    if len(commonest) > MAX_CLASSES:
        raise InputError(f"{source} has {len(commonest):,} labels, over the limit of {MAX_CLASSES}; {remedy}.")
    return [commonest[key] for key in sorted(commonest)]


def _found_classes(cells: Cells, on_a_scale: bool) -> list[str]:
    source, regress = cells.source, f"if they are measurements, pass {cells.flag('task', 'regression')}"
    names = commonest_spellings(cells.texts, source, f"check --label-column, or {regress}")
    numbers = sorted(int(name) for name in names if _WHOLE.fullmatch(name))
    if words := [name for name in names if not _WHOLE.fullmatch(name)]:
        if len(numbers) > 1 and on_a_scale:
            remedy = f"use --drop or --map on those, or list every class with --classes; {regress}"
            raise InputError(f"{source} mixes numbered grades with {listed(words)}; {remedy}.")
        return names
    if len(numbers) <= 2 or not on_a_scale:
        return [str(number) for number in numbers]
    if max(higher - lower for lower, higher in pairwise(numbers)) > 2:  # 9 often stands for ungradable
        remedy = f"list the scale with --classes, or --drop the odd ones; {regress}"
        raise InputError(f"The grades {listed(numbers)} have wide gaps; {remedy}.")
    # A grade with no images keeps its place: closing the gap would change the kappa.
    return [str(number) for number in range(numbers[0], numbers[-1] + 1)]
