"""A column that names each row's fellow eye, which makes the two rows one patient."""

import re
from collections.abc import Sequence
from itertools import islice

from uwfmil.cohort.folders import IMAGE_SUFFIXES, without_suffix
from uwfmil.cohort.id_signs import (
    ID_WORD,
    SAMPLE_ROWS,
    TYPICAL_MAX_IMAGES,
    known_cells,
    look_like_patients,
    title_words,
)
from uwfmil.cohort.settings import Dataset
from uwfmil.cohort.tables import Table
from uwfmil.imaging.repeats import components
from uwfmil.targets.wording import is_missing, words_of

FELLOW_EYE = re.compile(r"\b(fellow|contra(lateral|\b)|(other|opposite|second) ?(eye|image)|pair|partner)|对侧")


def fellow_eye_columns(table: Table, spec: Dataset, others: list[str]) -> list[str]:
    """The columns that are named for the fellow eye, and those of any name whose cells name other rows' images."""
    images = table.column(spec.image_column or "image")
    image_names = set(map(_file_stem, images))
    found = []
    for name in others:
        filled = ((cell, image) for cell, image in zip(table.column(name), images, strict=True) if cell)
        sample = [(_file_stem(cell), _file_stem(image)) for cell, image in islice(filled, SAMPLE_ROWS)]
        # A number can be an image's name by chance.
        links = sum(cell in image_names and cell != image and not cell.isdecimal() for cell, image in sample)
        if FELLOW_EYE.search(name) or links > len(sample) / 2:
            found.append(name)
    return found


def holds_ids_of_fellow_eyes(table: Table, name: str) -> bool:
    words = title_words(table, name)
    is_named_so = bool(FELLOW_EYE.search(name) and ID_WORD.search(words))
    return is_named_so and not numbers_pairs(table, name) and _has_many_values(table.column(name))


def numbers_pairs(table: Table, name: str) -> bool:
    """As `pair id` does: both eyes have the same value, which is then as good as the patient."""
    return "pair" in words_of(table.title(name)) and look_like_patients(known_cells(table.column(name)))


def _has_many_values(cells: Sequence[str]) -> bool:
    known = known_cells(cells)
    return len(set(known)) >= max(4, len(known) / TYPICAL_MAX_IMAGES)


def fellow_eye_pairs(table: Table, spec: Dataset, fellow_column: str, others: list[str]) -> list[tuple[int, int]]:
    """The rows that a column pairs. Its cells name images, or the ids of another column such as `Eye ID`."""
    fellows = [_bare_name(cell) for cell in table.column(fellow_column)]
    best: list[tuple[int, int]] = []
    for column in (spec.image_column or "image", *others):
        if column == fellow_column:
            continue
        keys = [_bare_name(cell) for cell in table.column(column)]
        first_row = {key: row for row, key in reversed(list(enumerate(keys))) if key}
        pairs = [(row, first_row[fellow]) for row, fellow in enumerate(fellows) if fellow in first_row]
        pairs = [(row, other) for row, other in pairs if keys[row] != keys[other]]
        # A fellow eye's grade or pressure can match another column too, but then it does not point back.
        agreeing = sum(fellows[other] in (keys[row], "") for row, other in pairs)
        fellows_named = len({other for _, other in pairs})
        is_pairing = agreeing >= 0.9 * len(pairs) and fellows_named >= len(pairs) / TYPICAL_MAX_IMAGES
        if is_pairing and len(pairs) > len(best) and _has_many_values(keys):
            best = pairs
    return best


def _bare_name(cell: str) -> str:
    return "" if is_missing(cell) else _file_stem(cell)


def _file_stem(cell: str) -> str:
    name = without_suffix(cell.replace("\\", "/").rpartition("/")[2], IMAGE_SUFFIXES)
    return name.casefold().removesuffix(".0")


def joined_ids(ids: list[str], pairs: list[tuple[int, int]]) -> list[str]:
    """Gives rows that are paired, directly or through others, the first of their ids in the alphabet."""
    names = sorted(set(ids))
    numbers = {name: number for number, name in enumerate(names)}
    groups = components(len(names), [(numbers[ids[row]], numbers[ids[other]]) for row, other in pairs])
    first_name: dict[int, str] = {}
    for name, group in zip(names, groups, strict=True):
        first_name.setdefault(group, name)
    return [first_name[groups[numbers[name]]] for name in ids]
