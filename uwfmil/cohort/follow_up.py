"""Reads how long each example was followed, and joins that to its event."""

import re
from collections.abc import Sequence

import numpy as np

from uwfmil.cohort.entries import Entry, Listing
from uwfmil.cohort.settings import TargetSettings
from uwfmil.core.errors import InputError
from uwfmil.stats.survival.horizon import default_horizon
from uwfmil.targets.base import Label, Target
from uwfmil.targets.labels import FlagWriter, identity
from uwfmil.targets.regression import number_in
from uwfmil.targets.survival import NO, YES, event_in
from uwfmil.targets.wording import is_missing

_DATE = re.compile(
    r"\d{1,4}([-/. ])\w{1,9}\1\d{1,4}\b|\d{4}[-/]\d\d$|\d+年\d+月"
    r"|(jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*[- .]+\d",
    re.IGNORECASE,
)
# Where every time is a whole number in one of these ranges, the column holds dates.
DATE_NUMBERS = {
    "years of the calendar": (1950, 2100),
    "a spreadsheet's numbers for dates": (25_569, 55_000),
    "dates written as YYYYMMDD": (19_000_101, 21_000_101),
}
MIN_ROWS_FOR_A_PATTERN = 10
_MISSING_CODE = re.compile(r"9{3,}")
# Under such a heading, 1 and yes tend to mean that the event did not happen.
_HEADING_OF_NO_EVENT = re.compile(r"censor|(?<![a-z])cens|cnsr|alive|living|surviv(ed|or)|free$")
A_DURATION = "give the time from the image to the event or the last visit, as a plain number in one unit"


def require_time_settings(settings: TargetSettings, target: type[Target] | None, source: str, flag: FlagWriter) -> None:
    """`target` is the kind that the user asked for, if any."""
    if target and target.needs_time:
        if not settings.time_column:
            raise InputError(f"{source}: the {target.task} task needs each row's time; name it with --time-column.")
        return
    if settings.time_column or settings.horizon:
        given = "--time-column" if settings.time_column else "--horizon"
        raise InputError(
            f"{source}: {given} is for a time to an event; add {flag('task', 'survival')}, or leave it out."
        )


def refuse_inverted_events(column: str, texts: Sequence[str], source: str, flag: FlagWriter) -> None:
    """A column such as `censored` or `alive` has 1 where one such as `died` has 0."""
    answers = sorted({identity(text) for text in set(texts)} & (YES | NO))
    if not answers or not _HEADING_OF_NO_EVENT.search(column.casefold()):
        return
    meanings = {answer: "censored" if event_in(answer) else "event" for answer in answers}
    raise InputError(
        f"{source}: under the heading {column}, a yes or a 1 may mean that there was no event; if so, pass "
        f"{flag('map', meanings)}, and if not, swap those two words."
    )


def with_times(listing: Listing, events: Sequence[int | None], column: str) -> list[Label | None]:
    """Each entry's time and event as one label. An entry with no event needs no time."""
    labels: list[Label | None] = []
    timed = []
    for entry, event in zip(listing.entries, events, strict=True):
        if event is None:
            labels.append(None)
            continue
        time = _time_of(listing, entry, column)
        labels.append([time, event])
        timed.append((time, entry))
    if len(timed) >= MIN_ROWS_FOR_A_PATTERN:
        _refuse_false_times(listing, timed, column)
    return labels


def _time_of(listing: Listing, entry: Entry, column: str) -> float:
    if column not in entry.follow_up:
        raise InputError(f"{listing.source} has no column {column}; give a table that has the times.")
    text = entry.follow_up[column]
    time = number_in(text)
    if time is not None and time >= 0:
        return abs(time)  # without the sign of -0

    where = listing.where(entry)
    if time is not None:
        raise InputError(f"{where}: {column} is negative ({text}); correct it, or remove a row whose event came first.")
    if not text or is_missing(text):
        raise InputError(f"{where}: {column} is missing; {A_DURATION}, or remove the row.")
    if _DATE.match(text):  # which is not quoted, since a date can identify a patient
        raise InputError(f"{where}: {column} holds a date; {A_DURATION}.")
    raise InputError(f"{where}: {column} is {text}, which is no plain number; {A_DURATION}.")


def _refuse_false_times(listing: Listing, timed: list[tuple[float, Entry]], column: str) -> None:
    """Numbers that are dates, or a code for a missing time."""
    values = np.unique([time for time, _ in timed])
    for what, (low, high) in DATE_NUMBERS.items():
        if low <= values[0] and values[-1] <= high and (values % 1 == 0).all():
            raise InputError(f"{listing.where(timed[0][1])}: {column} holds dates, as {what}; {A_DURATION}.")
    longest = values[-1]
    if len(values) > 2 and longest > 2 * values[-2] and _MISSING_CODE.fullmatch(f"{longest:.10g}"):
        entry = next(entry for time, entry in timed if time == longest)
        raise InputError(
            f"{listing.where(entry)}: {column} is {longest:.0f}, which looks like a code for a missing time; "
            "correct it, or remove the row."
        )


def require_usable_follow_up(labels: Sequence[Label | None], settings: TargetSettings, source: str) -> None:
    """Of a data set that is to be trained on."""
    times, events = np.array([label for label in labels if label is not None]).T
    if (times == events).all():
        raise InputError(f"{source}: {settings.time_column} holds the events, and not times; check --time-column.")
    horizon = settings.horizon
    if horizon and horizon > times.max():
        raise InputError(
            f"{source}: nobody was followed to the horizon of {horizon:g}, since the longest {settings.time_column} "
            f"is {times.max():g}; give --horizon in that column's unit."
        )
    first_event = times[events == 1].min()
    if horizon and horizon < first_event:
        raise InputError(
            f"{source}: there is no event by the horizon of {horizon:g}, since the first is at {first_event:g}; "
            f"give --horizon in the unit of {settings.time_column}."
        )


def horizon_for(listing: Listing, labels: Sequence[Label | None]) -> float:
    """The default. A given test set has no part in it."""
    labelled = [(entry, label) for entry, label in zip(listing.entries, labels, strict=True) if label is not None]
    outcomes = [label for entry, label in labelled if entry.split != "test"] or [label for _, label in labelled]
    return default_horizon(np.array(outcomes))
