"""Reads the cells of a listing as the labels of each target."""

import json
import shlex
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from uwfmil.cohort import follow_up
from uwfmil.cohort.entries import Listing
from uwfmil.cohort.settings import Dataset, TargetSettings
from uwfmil.core.errors import InputError
from uwfmil.targets.base import Label, Target
from uwfmil.targets.labels import Cells, FlagValue, FlagWriter, identity, plain_flag
from uwfmil.targets.multilabel import NO_FINDING, Multilabel
from uwfmil.targets.registry import TARGETS, target_of

_PRESENT = {"1", "yes", "y", "true", "x"}
_ABSENT = {"0", "no", "n", "false"}


class TargetLabels(NamedTuple):
    """One target, and its label for each entry of a listing."""

    target: Target
    labels: list[Label | None]  # None where an entry has none
    texts: list[str]  # the cells as they were written
    horizon: float | None = None  # of a time to an event


def flag_writer(dataset: str, target: str) -> FlagWriter:
    """For messages about one target. One of several needs --set, since the plain flags change them all."""
    if not target:
        return plain_flag
    names = ("datasets", dataset, "targets", target)
    path = ".".join(f'"{name}"' if "." in name else name for name in names)

    def set_flag(setting: str, value: FlagValue) -> str:
        return "--set " + shlex.quote(f"{path}.{setting}={_as_toml(value)}")

    return set_flag


def _as_toml(value: FlagValue) -> str:
    if isinstance(value, Mapping):
        return "{" + ", ".join(f"{_as_toml(old)} = {_as_toml(new)}" for old, new in value.items()) + "}"
    return json.dumps(value, ensure_ascii=False)


def targets_of(listing: Listing, spec: Dataset) -> dict[str, TargetSettings]:
    """Each target's settings by name. One with no columns is the label column, or the class folders."""
    columns = list(listing.entries[0].cells)
    if spec.targets and not columns:
        raise InputError(
            f"The {spec.preset} preset reads one label; leave --target out, or give its table as the data."
        )
    return spec.named_targets() or {"labels": TargetSettings(columns=columns).over(spec)}


def read_labels(
    listing: Listing, settings: TargetSettings, source: str, flag: FlagWriter, *, allow_empty: bool, heading: str = ""
) -> TargetLabels:
    """Settles the target's kind and classes. With `allow_empty`, an empty cell is an entry with no label.

    `heading` is that of the labels' column.
    """
    follow_up.require_time_settings(settings, TARGETS.get(settings.task or ""), source, flag)
    written, relabelled = written_labels(listing, settings)
    if "" in relabelled and not allow_empty:
        entry = listing.entries[relabelled.index("")]
        raise InputError(f"{listing.where(entry)}: the label is empty; fill it in, or pass --drop ''")
    if len(settings.columns) > 1:
        classes = [_finding_name(column) for column in settings.columns]
        task: str | None = Multilabel.task
    else:
        classes = settings.classes or []
        task = settings.task
    cells = Cells([text for text in relabelled if text], classes, source, flag, list(settings.map.values()))
    target = target_of(cells, task, may_regress=bool(settings.columns))
    labels = parsed_labels(listing, relabelled, target)
    if not settings.time_column:
        return TargetLabels(target, labels, written)

    follow_up.refuse_inverted_events(heading, cells.texts, source, flag)
    labels = follow_up.with_times(listing, labels, settings.time_column)
    follow_up.require_usable_follow_up(labels, settings, source)
    return TargetLabels(target, labels, written, settings.horizon or follow_up.horizon_for(listing, labels))


def written_labels(listing: Listing, settings: TargetSettings) -> tuple[list[str], Sequence[str | None]]:
    """Each entry's label as text, before and after `map` and `drop`."""
    if len(settings.columns) > 1:
        joined = _joined_findings(listing, settings)
        return joined, joined
    if settings.columns:
        texts = [entry.cells[settings.columns[0]] for entry in listing.entries]
    else:
        texts = [entry.label for entry in listing.entries]
    return texts, settings.relabelled(texts)


def _finding_name(column: str) -> str:
    """Without the semicolon, which is what joins findings."""
    return column.replace(";", ",")


def _joined_findings(listing: Listing, settings: TargetSettings) -> list[str]:
    """Columns of 0 and 1 as one cell that names the findings. A row with a blank in it gets an empty cell."""
    columns = {}
    for name in settings.columns:
        cells = settings.relabelled([entry.cells[name] for entry in listing.entries])
        _require_zeros_and_ones(listing, name, cells)
        columns[_finding_name(name)] = cells
    texts = []
    for row in zip(*columns.values(), strict=True):
        if not all(row):
            texts.append("")
            continue
        findings = [name for name, cell in zip(columns, row, strict=True) if identity(cell) in _PRESENT]
        texts.append(";".join(findings) or NO_FINDING)
    return texts


def _require_zeros_and_ones(listing: Listing, column: str, cells: list[str | None]) -> None:
    marks = {identity(cell) for cell in set(cells) if cell is not None}
    wrong = sorted(marks - _PRESENT - _ABSENT - {""})
    if wrong:
        remedy = f"correct it, or use --map, or {plain_flag('drop', wrong[0])}"
        raise InputError(f"{listing.source}: the column {column} holds {wrong[0]}, and not 0 or 1; {remedy}")
    if "" in marks and not marks & _ABSENT:
        raise InputError(f"{listing.source}: {column} has blanks and no 0; if a blank means no, pass --map =0")


def parsed_labels(listing: Listing, texts: Sequence[str | None], target: Target) -> list[Label | None]:
    """Each entry's label in the target's own form. A text that the target does not know is refused."""
    label_of = {text: target.parse(text) for text in set(texts) if text}
    for entry, text in zip(listing.entries, texts, strict=True):
        if text and label_of[text] is None:
            remedy = f"correct it, use --map, or pass {plain_flag('drop', text)}"
            raise InputError(f"{listing.where(entry)}: the label {text} is not {target.expected()}; {remedy}")
    return [label_of[text] if text else None for text in texts]
