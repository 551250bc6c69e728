"""The text of labels: when two cells are the same label, and which classes a column has."""

import csv
import io
import re
import shlex
import unicodedata
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from itertools import pairwise
from typing import NamedTuple

from uwfmil.core.errors import InputError, listed

MAX_CLASSES = 100
_WHOLE_NUMBER = re.compile(r"([+-]?\d+)(?:[.,]0+)?(?:[eE][+-]?0+)?")

FlagValue = str | Sequence[str] | Mapping[str, str]
# Writes a target's setting and its value as the flag that gives it, for a message that the user can paste from.
FlagWriter = Callable[[str, FlagValue], str]


def spelling(label: str) -> str:
    """The label as it is shown: with single spaces, and with 2.0 and 2,0 written as 2."""
    text = " ".join(unicodedata.normalize("NFC", label).replace("−", "-").split())
    number = _WHOLE_NUMBER.fullmatch(text)
    if number:
        return str(int(number[1]))
    return text


def identity(label: str) -> str:
    """What labels are compared by. Two cells with one identity are the same label."""
    return spelling(label).casefold()


def is_whole_number(name: str) -> bool:
    return bool(_WHOLE_NUMBER.fullmatch(name))


def are_numbers(names: Sequence[str]) -> bool:
    return all(map(is_whole_number, names))


def plain_flag(setting: str, value: FlagValue) -> str:
    """The `FlagWriter` of a data set with one target."""
    if isinstance(value, Mapping):
        return " ".join(plain_flag(setting, f"{old}={new}") for old, new in value.items())
    if isinstance(value, str):
        joiner = "=" if value.startswith("-") else " "  # or the value would read as another flag
        return f"--{setting}{joiner}{shlex.quote(value)}"
    if setting == "drop":
        return " ".join(plain_flag(setting, label) for label in value)
    line = io.StringIO()
    csv.writer(line, lineterminator="").writerow(value)  # quotes a name that has a comma in it
    return plain_flag(setting, line.getvalue())


class Cells(NamedTuple):
    """The labels of one target as text, after `map` and `drop`, with what a message needs to say about them."""

    texts: Sequence[str]  # one for each example that has a label
    declared: Sequence[str]  # the classes that the user listed, in order
    source: str  # the table or folder
    flag: FlagWriter = plain_flag
    mapped_to: Sequence[str] = ()  # the labels that the user's `map` gives


def class_names(cells: Cells, *, on_a_scale: bool) -> list[str]:
    """The declared classes, or else those in the cells. With `on_a_scale`, numbers are taken to be grades."""
    classes = [spelling(name) for name in cells.declared] or _classes_in(cells, on_a_scale)
    if len({identity(name) for name in classes}) < len(classes):
        raise InputError(f"The classes {listed(classes)} name one class twice; list each once.")
    if len({identity(text) for text in set(cells.texts)}) < 2:
        only = f"only the class {cells.texts[0]}" if cells.texts else "no labelled images"
        raise InputError(f"{cells.source} has {only}; a classifier needs images of two classes or more.")
    return classes


def distinct_labels(texts: Iterable[str]) -> dict[str, int]:
    """Each label in its commonest spelling, with its number of cells, in alphabetical order."""
    spellings: Counter[str] = Counter()
    for text, count in Counter(texts).items():
        spellings[spelling(text)] += count
    commonest: dict[str, str] = {}
    totals: Counter[str] = Counter()
    for label in sorted(spellings, key=lambda label: (-spellings[label], label)):
        commonest.setdefault(identity(label), label)
        totals[identity(label)] += spellings[label]
    return {commonest[key]: totals[key] for key in sorted(commonest)}


def commonest_spellings(texts: Iterable[str], source: str, remedy: str = "check --label-column") -> list[str]:
    """The names of `distinct_labels`, if they are few enough to be classes."""
    names = list(distinct_labels(texts))
    if len(names) > MAX_CLASSES:
        raise InputError(f"{source} has {len(names):,} labels, over the limit of {MAX_CLASSES}; {remedy}.")
    return names


def _classes_in(cells: Cells, on_a_scale: bool) -> list[str]:
    if_measured = f"if they are measurements, pass {cells.flag('task', 'regression')}"
    names = commonest_spellings(cells.texts, cells.source, f"check --label-column, or {if_measured}")
    numbers = sorted(int(name) for name in names if is_whole_number(name))
    words = [name for name in names if not is_whole_number(name)]
    if words and len(numbers) > 1 and on_a_scale:
        remedy = f"use --drop or --map on those, or list every class with --classes; {if_measured}"
        raise InputError(f"{cells.source} mixes numbered grades with {listed(words)}; {remedy}.")
    if words:
        return names
    if len(numbers) <= 2 or not on_a_scale:
        return [str(number) for number in numbers]
    if max(higher - lower for lower, higher in pairwise(numbers)) > 2:  # 9 or 99 often means ungradable
        remedy = f"list the scale with --classes, or --drop the odd ones; {if_measured}"
        raise InputError(f"The grades {listed(numbers)} have wide gaps; {remedy}.")
    # A grade with no examples keeps its place: closing the gap would change the kappa.
    grades = [str(number) for number in range(numbers[0], numbers[-1] + 1)]
    _refuse_a_sixth_grade(cells, numbers, grades)
    return grades


def _refuse_a_sixth_grade(cells: Cells, numbers: list[int], grades: list[str]) -> None:
    """Retinopathy is graded 0 to 4, and DDR and DeepDRiD mark an ungradable image with 5."""
    beyond = [number for number in numbers if number > 4]
    if numbers[0] == 0 and len(beyond) == 1:
        extra = str(beyond[0])
        raise InputError(
            f"{cells.source}: beside the grades 0 to 4, {extra} often means ungradable, and would be ranked as the "
            f"worst disease; leave it out with {cells.flag('drop', [extra])} "
            f"or keep it as a grade with {cells.flag('classes', grades)}"
        )
