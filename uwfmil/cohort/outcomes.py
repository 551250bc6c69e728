"""A listing's cells as the labels of each target."""

import json
import shlex
from collections.abc import Sequence
from typing import Any, NamedTuple

from uwfmil.cohort.entries import Listing
from uwfmil.cohort.settings import Dataset, TargetSettings
from uwfmil.core.errors import InputError
from uwfmil.targets.base import Label, Target
from uwfmil.targets.labels import Cells, FlagWriter, identity, plain_flag
from uwfmil.targets.multilabel import NO_FINDING, Multilabel
from uwfmil.targets.registry import target_of

_YES, _NO = {"1", "yes", "y", "true", "x"}, {"0", "no", "n", "false"}


class Labelled(NamedTuple):
    target: Target
    labels: list[Label | None]  # for each entry; None where it has none
    texts: list[str]  # as they were written


def flag_writer(dataset: str, target: str) -> FlagWriter:
    """For one of several targets, which the plain flags cannot tell apart."""

    def flag(setting: str, value: Any) -> str:
        path = ".".join(f'"{name}"' if "." in name else name for name in ("datasets", dataset, "targets", target))
        return f"--set {shlex.quote(f'{path}.{setting}={json.dumps(value, ensure_ascii=False)}')}"

    return flag if target else plain_flag


def targets_of(listing: Listing, spec: Dataset) -> dict[str, TargetSettings]:
    """A target with no columns is the label column, or the class folders."""
    found = list(listing.entries[0].cells)
    if spec.targets and not found:
        raise InputError(
            f"The {spec.preset} preset reads one label; leave --target out, or give its table as the data."
        )
    return spec.named_targets() or {"labels": TargetSettings(columns=found).over(spec)}


def read_labels(listing: Listing, how: TargetSettings, source: str, flag: FlagWriter, *, gaps: bool) -> Labelled:
    """With `gaps`, an empty cell is an image with no label, and not a fault."""
    texts, final = written_labels(listing, how)
    if "" in final and not gaps:
        entry = listing.entries[final.index("")]
        raise InputError(f"{listing.where(entry)}: the label is empty; fill it in, or pass --drop ''")
    declared, task = how.classes or [], how.task
    if len(how.columns) > 1:
        declared, task = [_unjoinable(name) for name in how.columns], Multilabel.task
    cells = Cells([text for text in final if text], declared, source, flag)
    target = target_of(cells, task, may_regress=bool(how.columns))
    return Labelled(target, parsed_labels(listing, final, target), texts)


def written_labels(listing: Listing, how: TargetSettings) -> tuple[list[str], Sequence[str | None]]:
    """Each entry's, before and after `map` and `drop`."""
    if len(how.columns) > 1:
        return (joined := _joined(listing, how)), joined
    texts = [entry.cells[how.columns[0]] if how.columns else entry.label for entry in listing.entries]
    return texts, how.relabelled(texts)


def _unjoinable(name: str) -> str:
    return name.replace(";", ",")


def _joined(listing: Listing, how: TargetSettings) -> list[str]:
    """Columns of 0 and 1 as one cell of their names. A row with a gap in it gets an empty one."""
    columns = {name: how.relabelled([entry.cells[name] for entry in listing.entries]) for name in how.columns}
    for name, cells in columns.items():
        marks = {identity(cell) for cell in cells if cell is not None}
        if wrong := sorted(marks - _YES - _NO - {""}):
            remedy = f"correct it, or use --map, or {plain_flag('drop', wrong[0])}"
            raise InputError(f"{listing.source}: the column {name} holds {wrong[0]}, and not 0 or 1; {remedy}")
        if "" in marks and not marks & _NO:
            raise InputError(f"{listing.source}: {name} has blanks and no 0; if a blank means no, pass --map =0")
    texts = []
    for row in zip(*columns.values(), strict=True):
        names = [_unjoinable(name) for name, cell in zip(columns, row, strict=True) if identity(cell or "") in _YES]
        texts.append((";".join(names) or NO_FINDING) if all(row) else "")
    return texts


def parsed_labels(listing: Listing, texts: Sequence[str | None], target: Target) -> list[Label | None]:
    known = {text: target.parse(text) for text in set(texts) if text}
    for entry, text in zip(listing.entries, texts, strict=True):
        if text and known[text] is None:
            remedy = f"correct it, use --map, or pass {plain_flag('drop', text)}"
            raise InputError(f"{listing.where(entry)}: the label {text} is not {target.expected()}; {remedy}")
    return [known[text] if text else None for text in texts]
