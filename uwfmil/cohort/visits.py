"""Which of a patient's images are of one visit: from the visit column, or else from whatever tells of time.

A later visit knows how the disease went on. So where there is doubt, images are taken to be of different visits.
"""

import re
from collections.abc import Collection, Hashable, Sequence
from itertools import islice

from uwfmil.cohort.entries import Entry, Listing
from uwfmil.cohort.id_signs import SAMPLE_ROWS, is_date
from uwfmil.cohort.settings import Dataset
from uwfmil.cohort.tables import Table
from uwfmil.core.errors import InputError
from uwfmil.core.iterables import grouped
from uwfmil.targets.labels import identity
from uwfmil.targets.wording import is_missing, words_of

ONE_VISIT = "--visit-column=''"  # how a user says that all of a patient's images are of one visit
PATHS = "the images' paths"  # stands among the titles of the columns that tell of time
# Where more eyes than this have repeats that nothing explains, the data has visits, and even a lone pair may be of two.
MAX_REPEATED_EYES = 0.05

# These are matched against the words of a column's name.
_VISIT_COLUMN = re.compile(
    r"(visit|session|encounter|time ?point)( (id|no|nr|num|number|name|code|date))?"
    r"|((exam|examination|study|acquisition|capture|image|imaging|photo|scan) )?date|date of (visit|exam|examination)"
)
_TIME_WORD = re.compile(
    r"\b(visits?|session|encounter|appointment|episode|exam(ination)?(?! eye)|accession|time ?point|follow ?up|wave"
    r"|round|period|phase|date|datetime|timestamp|time|interval|days?|weeks?|months?|years?|age|study (id|uid))\b"
)
_VIEW_COLUMN = re.compile(r"(image |photo )?(view|field|projection|gaze|steer(ing)?|modality)( (id|no|number|type))?")

# These are searched for in a path, or matched against a whole cell.
_TIME = re.compile(
    r"(?<!\d)(?:19|20)\d\d[-_./]?(?:0[1-9]|1[0-2])(?:[-_./]?[0-3]\d)?(?!\d)|(?<!\d)\d\d[-_.]\d\d[-_.](?:19|20)\d\d(?!\d)"
    r"|(?<![^/])(?:19|20)\d\d(?=/)"
    r"|(?<![a-z])(?:(?:visit|v|t|ses|session|exam|time ?point|day|week|month|year)[ _-]?\d+"
    r"|baseline|follow[ _-]?up[ _-]?\d*)"
)
_VIEW = re.compile(r"macula|dis[ck]|nasal|temporal|superior|inferior|central|(?:view|field)[ _-]?\d+")
_TIME_OF_DAY = re.compile(r"(?:^|[ t])\d{1,2}:\d\d.*")


def time_columns(table: Table, spec: Dataset, taken: Collection[str]) -> dict[str, list[str]]:
    """By title, the cells of the visit column, or else of each column that may tell visits apart."""
    if spec.visit_column is not None:
        names = [spec.visit_column] if spec.visit_column else []
        return {name: _moments(table.column(name)) for name in names}
    names = [name for name in table.columns_except(taken) if _tells_of_time(table, name)]
    return {table.title(name): _moments(table.column(name)) for name in names}


def views(table: Table) -> list[str]:
    """Each row's view of its eye, such as the macula's or the disc's. It explains why an eye has several images."""
    for name in table.columns_except(()):
        if _VIEW_COLUMN.fullmatch(" ".join(words_of(table.title(name)))):
            return [identity(cell) for cell in table.column(name)]
    return [""] * len(table.rows)


def is_named_as_visit(title: str) -> bool:
    return bool(_VISIT_COLUMN.fullmatch(" ".join(words_of(title))))


def _tells_of_time(table: Table, name: str) -> bool:
    if _TIME_WORD.search(" ".join(words_of(table.title(name)))):
        return True
    sample = list(islice(filter(None, table.column(name)), SAMPLE_ROWS))
    times = sum(is_date(cell) or bool(_TIME.fullmatch(cell.casefold())) for cell in sample)
    return times > len(sample) / 2


def _moments(cells: Sequence[str]) -> list[str]:
    """As visits are compared: without the time of day, since a visit's images are minutes apart. Empty if missing."""
    moment_of = {cell: "" if is_missing(cell) else _TIME_OF_DAY.sub("", identity(cell)) for cell in set(cells)}
    return [moment_of[cell] for cell in cells]


def settle_visits(listing: Listing, spec: Dataset) -> None:
    """Gives each entry its visit. Its patient and its eye must be settled first."""
    visits: Sequence[str | None]
    if spec.visit_column:
        visits = visits_in_column(listing, spec.visit_column)
    elif spec.visit_column == "":
        visits = [""] * len(listing.entries)
    else:
        visits = _inferred_visits(listing.entries)
    listing.entries = [entry._replace(visit=visit) for entry, visit in zip(listing.entries, visits, strict=True)]


def visits_in_column(listing: Listing, column: str) -> list[str]:
    if column not in listing.entries[0].times:
        raise InputError(
            f"{listing.source} has no column {column}; give a table that has, or leave --visit-column out."
        )
    visits = [entry.times[column] for entry in listing.entries]
    if "" in visits:
        entry = listing.entries[visits.index("")]
        raise InputError(
            f"{listing.where(entry)}: {column} names no visit ({visits.count(''):,} of {len(visits):,} images have "
            f"none); fill it in or, if each patient came only once, pass {ONE_VISIT}"
        )
    return visits


def signs_of_visits(entries: Sequence[Entry], owners: Sequence[Hashable]) -> dict[str, list[str]]:
    """By title, the cells of the columns of time that differ among the images of one owner, such as a patient."""
    columns = {title: [entry.times.get(title, "") for entry in entries] for title in entries[0].times}
    columns[PATHS] = [" ".join(_TIME.findall(_path(entry))) for entry in entries]
    signs = {}
    for title, cells in columns.items():
        # A blank age says nothing. A blank visit may be another visit, and so may a path that mentions none.
        blank_counts = title == PATHS or is_named_as_visit(title)
        pairs = {(owner, cell) for owner, cell in zip(owners, cells, strict=True) if cell or blank_counts}
        if len(pairs) > len({owner for owner, _ in pairs}):
            signs[title] = cells
    return signs


def _inferred_visits(entries: list[Entry]) -> list[str | None]:
    """Images are of one visit where every sign of time agrees. It is None where that cannot be known."""
    visits: list[str | None] = [""] * len(entries)
    known = [index for index, entry in enumerate(entries) if entry.patient]
    if not known:
        return visits
    of_patients = [entries[index] for index in known]
    signs = signs_of_visits(of_patients, [entry.patient.casefold() for entry in of_patients])
    visit_columns = [title for title in entries[0].times if is_named_as_visit(title)]
    visit_columns = [title for title in visit_columns if any(entry.times.get(title) for entry in entries)]
    if visit_columns:
        signs.pop(PATHS, None)  # the v1 and v2 in a name are then more likely views

    for position, index in enumerate(known):
        lacks_visit = any(not entries[index].times.get(title) for title in visit_columns)
        visits[index] = None if lacks_visit else " ".join(cells[position] for cells in signs.values())
    if visit_columns:
        return visits
    in_doubt = _patients_with_repeats(entries, visits)
    return [
        None if entry.patient.casefold() in in_doubt else visit for entry, visit in zip(entries, visits, strict=True)
    ]


def _patients_with_repeats(entries: list[Entry], visits: list[str | None]) -> set[str]:
    """Those who have two images of one eye, which no sign of time and no view tells apart. If they are many, all."""
    files_by_capture = grouped(
        ((entry.patient.casefold(), entry.eye, visit, entry.view, *_VIEW.findall(_path(entry))), _path(entry))
        for entry, visit in zip(entries, visits, strict=True)
        if entry.patient and entry.eye
    )
    eyes = set()
    repeated_eyes = set()
    for (patient, eye, *_), files in files_by_capture.items():
        eyes.add((str(patient), eye))
        if len(set(files)) > 1:
            repeated_eyes.add((str(patient), eye))
    if len(repeated_eyes) > MAX_REPEATED_EYES * len(eyes):
        return {patient for patient, _ in eyes}
    return {patient for patient, _ in repeated_eyes}


def _path(entry: Entry) -> str:
    return (entry.file or entry.name).replace("\\", "/").casefold()
