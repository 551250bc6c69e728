"""Label text to classes, their order, and the kind of task."""

import re
import unicodedata
from collections import Counter
from collections.abc import Sequence
from itertools import pairwise

from uwfmil.core.errors import InputError, listed
from uwfmil.core.settings import Dataset, Task

MAX_CLASSES = 100
_WHOLE = re.compile(r"([+-]?\d+)(?:[.,]0+)?(?:[eE][+-]?0+)?")


def spelling(label: str) -> str:
    """2, 2.0 and 2,0 are one grade."""
    text = " ".join(unicodedata.normalize("NFC", label).split())
    return str(int(match[1])) if (match := _WHOLE.fullmatch(text)) else text


def identity(label: str) -> str:
    return spelling(label).casefold()


def mapped(labels: Sequence[str], spec: Dataset) -> list[str | None]:
    """Each label after `map`, or None where `drop` takes it out."""
    renamed = {identity(old): new for old, new in spec.map.items()}
    dropped = {identity(label) for label in spec.drop}

    def final(label: str) -> str | None:
        new = renamed.get(identity(label), label)
        return None if dropped & {identity(label), identity(new)} else spelling(new)

    table = {label: final(label) for label in set(labels)}
    return [table[label] for label in labels]


def classes_and_task(labels: Sequence[str], spec: Dataset) -> tuple[list[str], Task]:
    classes = [spelling(name) for name in spec.classes] if spec.classes else _found_classes(labels, spec)
    if len({identity(name) for name in classes}) < len(classes):
        raise InputError(f"The classes {listed(classes)} name one class twice; list each once.")
    if len({identity(label) for label in labels}) < 2:
        only = f"only the class {labels[0]}" if labels else "no labelled images"
        raise InputError(f"{spec.source} has {only}; a classifier needs images of two classes or more.")
    ordered = bool(spec.classes) or _are_numbers(classes)
    task = spec.task or ("binary" if len(classes) == 2 else "graded" if ordered else "multiclass")
    if (task == "binary") != (len(classes) == 2):
        raise InputError(
            f"A {task} task cannot have the {len(classes)} classes {listed(classes)}; "
            "change task, or merge classes with map."
        )
    if task == "graded" and not ordered:
        raise InputError(f"The grades {listed(classes)} have no order; give it with --classes, lowest first.")
    return classes, task


def _are_numbers(names: Sequence[str]) -> bool:
    return all(_WHOLE.fullmatch(name) for name in names)


def _found_classes(labels: Sequence[str], spec: Dataset) -> list[str]:
    commonest: dict[str, str] = {}
    for label, _ in sorted(Counter(labels).items(), key=lambda item: (-item[1], item[0])):
        commonest.setdefault(identity(label), label)
    names = [commonest[key] for key in sorted(commonest)]
    if len(names) > MAX_CLASSES:
        raise InputError(
            f"{spec.source} has {len(names):,} labels, over the limit of {MAX_CLASSES}; check --label-column."
        )
    numbers = sorted(int(name) for name in names if _WHOLE.fullmatch(name))
    if len(numbers) < len(names):
        if len(numbers) > 1 and spec.task != "multiclass":
            words = [name for name in names if not _WHOLE.fullmatch(name)]
            raise InputError(
                f"{spec.source} mixes numbered grades with {listed(words)}; "
                "use --drop or --map on those, or list every class with --classes."
            )
        return names
    if len(numbers) <= 2 or spec.task == "multiclass":
        return [str(number) for number in numbers]
    if max(higher - lower for lower, higher in pairwise(numbers)) > 2:  # 9 often stands for ungradable
        raise InputError(
            f"The grades {listed(numbers)} have wide gaps; list the scale with --classes, or --drop the odd ones."
        )
    # A grade with no images keeps its place: closing the gap would change the kappa.
    return [str(number) for number in range(numbers[0], numbers[-1] + 1)]
