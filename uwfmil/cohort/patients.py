"""Patients in the images' paths, and the question that is asked where the data seems to have patients unnamed.

A patient's images are alike. If a split parts them, the test score is flattered and nothing else shows it.
"""

import re
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from uwfmil.cohort.entries import Entry, Listing
from uwfmil.cohort.eyes import side_of
from uwfmil.cohort.id_signs import (
    MAX_IMAGES,
    TYPICAL_MAX_IMAGES,
    is_date,
    is_named_as_id,
    look_like_patients,
    names_a_trait,
)
from uwfmil.cohort.patient_ids import NO_PATIENTS
from uwfmil.core.errors import InputError
from uwfmil.targets.labels import plain_flag

_EYE = r"(?i:(left|right|od|os|le|re|l|r))(?![A-Za-z])"
# A file's name that holds the patient and the eye.
_EYE_NAMES = (
    re.compile(rf"^(?P<patient>.+?)[ _.-]+{_EYE}"),  # 17_left.jpg
    re.compile(rf"^(?P<patient>.*?\d){_EYE}"),  # P17L.jpg
    re.compile(rf"^(?:\D*[ _.-])?{_EYE}[ _.-]*(?P<patient>[^._-]*\d[^._-]*)"),  # OD_17.jpg
)
# Other parts of a path that can be the patient, as values for --patient-pattern. A path that does not fit the first
# group matches the second, and so is a patient of its own.
_NAMED_PART = r"(?i)^(?:.*?(?<![a-z])((?:patient|pat|pt|subject|subj|sub|participant|mrn)[ _-]?\d+)|(.+))"
_OTHER_PARTS = (
    r"^(?:(?:.*/)?([^/]+)/[^/]+/[^/]+$|(.+))",  # the folder above a visit's
    r"^(?:(?:.*/)?([^/]+)/[^/]+$|(.+))",  # the folder
    r"^(?:(?:.*/)?([^/]*?\d[^/]*?)[ _-][^/]*$|(.+))",  # the name, up to the end of its first number
    r"^(?:(?:.*/)?([^/]*\d[^/]*)[ _-][^/]*$|(.+))",  # the name without its last part
    r"^(?:(?:.*/)?([^/\d]+?)[ _-]+\(?\d[^/]*$|(.+))",  # the words before its first number
    r"^(?:(?:.*/)?([^/]*\d)[A-Za-z]\.[^/.]+$|(.+))",  # the name without a last letter, as in 17a.jpg
    r"^(?:(?:.*/)?([A-Za-z]*\d+)(?:\.|[A-Za-z]+)\d+\.[^/.]+$|(.+))",  # its first number, as in p17v2.jpg
    r"(?i)^(?:(?:.*/)?(?:left|right|od|os|l|r)(?:[ _]?eyes?)?/(?:.*/)?([^/]+)$|(.+))",  # the name in an eye's folder
)
_NUMBERED_SITE = re.compile(r"(?i)(site|cent(er|re)|clinic|hospital|camera|cam|device|batch|part|fold)[ _-]?\d\d?")
MAX_DOUBTS = 4  # in one message


class Doubt(NamedTuple):
    """Something in the data that may be the patient."""

    sign: str  # what was seen
    flag: str  # that would use it


def apply_pattern(listing: Listing, pattern: str) -> None:
    """Takes each entry's patient from its path, by the user's --patient-pattern."""
    try:
        compiled = re.compile(pattern)
    except re.error as error:
        raise InputError(f"The patient pattern is not a regular expression: {error}; try '^([^/]+)/'.") from None
    patients = [patient_in(entry, compiled) for entry in listing.entries]
    if "" in patients:
        unmatched = listing.entries[patients.index("")]
        raise InputError(f"{listing.where(unmatched)}: the patient pattern does not match the path; widen it.")
    _set_patients(listing, patients)


def patient_in(entry: Entry, pattern: re.Pattern[str]) -> str:
    """The first group that matched, or the whole match of a pattern with no groups. Empty if it does not match."""
    match = pattern.search(_path(entry))
    if not match:
        return ""
    return next(filter(None, match.groups() or [match[0]]), "")


def find_unnamed_patients(listing: Listing, *, use_names: bool, must_know: bool) -> None:
    """For where the user has named no patient column or pattern.

    With `use_names`, file names that plainly give the patient are used. Anything else that looks like the patient is
    a question for the user: a refusal if `must_know`, and otherwise a warning.
    """
    entries = listing.entries
    paths = [_path(entry) for entry in entries]
    from_table = [entry.patient for entry in entries]
    from_names = None if any(from_table) else _from_names(entries)
    if any(from_table):
        doubts = _doubts_about_columns(entries, from_table, named_only=True)
    elif from_names and use_names:
        doubts = _doubts_about_columns(entries, from_names, named_only=True) + _doubts_about_paths(entries, from_names)
    else:
        doubts = _doubts_about_columns(entries, paths, named_only=False) + _doubts_about_paths(entries, paths)

    if doubts and must_know:
        lines = [f"{listing.source}: who is each image of? A patient on both sides of a split flatters the score."]
        lines += [f"  {doubt.sign}. If that is the patient, pass {doubt.flag}" for doubt in doubts[:MAX_DOUBTS]]
        lines.append(f"  If nothing in the data gives the patient, pass {NO_PATIENTS}")
        raise InputError("\n".join(lines))
    if doubts:
        listing.notes.append(f"Warning: {doubts[0].sign}. If that is the patient, pass {doubts[0].flag}")
    if from_names and use_names:
        _set_patients(listing, from_names)
        listing.notes.append(f"The files' names are taken to give the patient; to ignore them, pass {NO_PATIENTS}")


def _path(entry: Entry) -> str:
    return (entry.file or entry.name).replace("\\", "/")


def _set_patients(listing: Listing, patients: Sequence[str]) -> None:
    pairs = zip(listing.entries, patients, strict=True)
    listing.entries = [entry._replace(patient=patient) for entry, patient in pairs]


def _by_pattern(entries: list[Entry], pattern: str) -> list[str]:
    compiled = re.compile(pattern)
    return [patient_in(entry, compiled) for entry in entries]


def _from_names(entries: list[Entry]) -> list[str] | None:
    """The patients, where the paths say `patient 17`, or the files' names pair up as left and right eyes."""
    paths = set(map(_path, entries))
    named = _by_pattern(entries, _NAMED_PART)
    is_named = sum(patient not in paths for patient in named) >= len(entries) / 2
    if is_named and 4 <= len(set(named)) < len(paths):
        return named
    for pattern in _EYE_NAMES:
        patients = _paired_by_eye(entries, pattern)
        if patients:
            return patients
    return None


def _paired_by_eye(entries: list[Entry], pattern: re.Pattern[str]) -> list[str] | None:
    patients = []
    sides: dict[str, set[str]] = {}
    for entry in entries:
        match = pattern.match(_path(entry).rpartition("/")[2])
        if match is None:
            patients.append(_path(entry))
            continue
        patient = match["patient"]
        (eye,) = (text for number, text in enumerate(match.groups(), 1) if number != pattern.groupindex["patient"])
        patients.append(patient)
        sides.setdefault(patient, set()).add(side_of(eye))
    matched = sum(patient in sides for patient in patients)
    with_both_eyes = sum(len(found) == 2 for found in sides.values())
    if matched >= len(entries) / 4 and with_both_eyes >= 2 and len(sides) >= max(4, matched / MAX_IMAGES):
        return patients
    return None


def _joins_more(values: Sequence[str], known: Sequence[str]) -> bool:
    """Whether some value is shared by images that are not yet known to be of one patient."""
    patient_of: dict[str, str] = {}
    for value, patient in zip(values, known, strict=True):
        if value and patient_of.setdefault(value, patient) != patient:
            return True
    return False


def _doubts_about_columns(entries: list[Entry], known: list[str], *, named_only: bool) -> list[Doubt]:
    """`known` is each entry's patient so far. Once there are any, values that merely repeat raise no doubt."""
    titles: set[str] = set()
    for entry in entries:
        titles.update(entry.possible_patients)
    columns = {}
    for title in sorted(titles):
        if is_named_as_id(title) or not named_only:
            columns[title] = [entry.possible_patients.get(title, "") for entry in entries]
    doubts = []
    for title in sorted(columns, key=lambda title: (not is_named_as_id(title), len(set(columns[title])))):
        if _joins_more(columns[title], known):
            doubts.append(Doubt(f"The column {title} repeats", plain_flag("patient-column", title)))
    return doubts


def _doubts_about_paths(entries: list[Entry], known: list[str]) -> list[Doubt]:
    if _are_numbered_by_class(entries):
        return []
    for pattern in _OTHER_PARTS:
        parts = _by_pattern(entries, pattern)
        if not _could_be_patients(parts) or not _joins_more(parts, known):
            continue
        if _are_days_or_sites(parts) or _are_the_classes(entries, parts):
            continue
        return [Doubt("A part of the images' paths repeats", plain_flag("patient-pattern", pattern))]
    return []


def _could_be_patients(parts: list[str]) -> bool:
    """Many small groups, or else very many groups of a middling size, as in a study with many visits."""
    sizes = [count for count in Counter(parts).values() if count > 1]
    return look_like_patients(parts) or (len(sizes) >= 20 and TYPICAL_MAX_IMAGES < sum(sizes) / len(sizes) <= 50)


def _are_days_or_sites(parts: list[str]) -> bool:
    """As in IMG_20240105_093012.jpg or site3/17.png. With a second number, as in site3-p17, a part can be a patient."""
    repeated = [part for part, count in Counter(parts).items() if count > 1]
    if all(is_date(re.sub(r"^[A-Za-z]+[ _-]", "", part)) for part in repeated):
        return True
    return all(_NUMBERED_SITE.fullmatch(part) or (part.isalpha() and names_a_trait(part)) for part in repeated)


def _are_numbered_by_class(entries: list[Entry]) -> bool:
    """Whether each class numbers its files from the start, as with 1_dr.png and 1_normal.png."""
    numbers: dict[str, set[int]] = {}
    for entry in entries:
        name = re.search(r"(?:^|/)(\d+)[ _-]([^/]+)\.\w+$", _path(entry))
        if name is None or entry.label.isdecimal() or name[2].casefold() != entry.label.casefold():
            return False
        numbers.setdefault(entry.label, set()).add(int(name[1]))
    return all(max(found) <= len(found) for found in numbers.values())


def _are_the_classes(entries: list[Entry], parts: list[str]) -> bool:
    """Whether the groups are just the classes or the splits, as with dr/1.png or dr_1.png."""
    paths = set(map(_path, entries))
    groups = {(part, entry.label) for part, entry in zip(parts, entries, strict=True) if part not in paths}
    labels = {label for _, label in groups}
    are_measurements = any(re.fullmatch(r"-?\d*[.,]\d+", label) for label in labels)
    splits = {entry.split for entry in entries}
    return len(groups) <= len(labels) * len(splits) and not are_measurements
