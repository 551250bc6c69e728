"""Who each row of a table is of: from a column of patients, or from one that names each row's fellow eye."""

import re
import unicodedata
from collections import Counter
from collections.abc import Collection, Sequence
from itertools import islice, pairwise
from typing import NamedTuple

from uwfmil.cohort.eyes import EYE
from uwfmil.cohort.folders import IMAGE_SUFFIXES, without_suffix
from uwfmil.cohort.given_splits import FOLD_COLUMN
from uwfmil.cohort.settings import Dataset
from uwfmil.cohort.tables import Table, column_key
from uwfmil.cohort.workbooks import EXCEL_DIGITS
from uwfmil.core.errors import InputError
from uwfmil.core.messages import counted
from uwfmil.imaging.repeats import components
from uwfmil.targets.wording import is_missing, words_of

NO_PATIENTS = "--patient-column=''"  # how a user says that nothing in the data gives the patient
TYPICAL_MAX_IMAGES = 12  # of a patient, on average. Values that more images share are more often a site's or a day's
MAX_IMAGES = 200  # of a patient, on average, in a column that is named as an id
MIN_UNNAMED_PATIENTS = 6  # in a column whose name says nothing. Fewer values are more often stages or cameras
SAMPLE_ROWS = 50  # of a column, to see whether the whole is worth a search

# These are matched against a column's name without its spaces and punctuation.
_PERSON = (
    r"patients?|pa[cz]iente|patienten|pat|pt|subject|subj|participant|person|individual|volunteer|proband"
    r"|患者|病人|환자"
)
_NUMBER = r"id|ids|uid|identifier|no|nr|num|number|nummer|code|key|编号|号|番号|번호"
_PATIENT_ID = re.compile(
    rf"(anon(ymous|ymi[sz]ed)?|pseudo|hashed|study|unique)?({_PERSON}|mrn)({_NUMBER}|mrn)?|({_NUMBER})(de|of)?({_PERSON})"
    rf"|(hospital|hosp|nhs|chi|chart|unit|medicalrecord|medrec)(no|nr|num|number)|medicalrecord|pid|eid|usubjid|病历号|住院号"
)
# These are matched against its words.
_ID_WORD = re.compile(
    rf"\b({_PERSON}|{_NUMBER}|mrn|hn|nhs|emr|chart|case|record|accession|pseudonym|initials|surname|name|pair"
    r"|donor|child|infant|baby|client|member|prontu[aá]rio)\b|姓名|(?<!o)(?<!flu)(?<!val)(?<!lip)id$"
)
# As in `site patient id` or `hospital record no`, but not `age of patient`.
_PATIENT_ID_WORDS = re.compile(
    rf"\b(({_PERSON}|mrn|record|chart) ?({_NUMBER}|name|label)|case ({_NUMBER}))$"
    rf"|^(site|cent(er|re)|clinic|hospital|source|dataset|va) ({_PERSON}|mrn)$"
)
# The clinic's own number, or the one that it gave a patient.
_CLINIC_NUMBER = re.compile(rf"(clinic|hospital|source|dataset) ?({_NUMBER})")
_TRAIT_WORD = re.compile(
    r"\b(age|sex|gender|race|ethnicity|date|years?|time|dob|weight|height|grade|label|class|diagnosis|score|iop|va"
    r"|site|cent(er|re)|clinic|camera|device|grader|reader|batch|fold|split|view|field|quality|comments?|notes?"
    r"|hospital|scanner|model|topcon|canon|zeiss|optos|nidek|kowa|source|dataset|zip|month|timepoint"
    r"|annotator|rater|doctor|operator|photographer|disease|lesions?|icd|stage|severity|type|bcva|resolution|width"
    r"|count|(no|num|number) of)\b"
)
_FELLOW_EYE = re.compile(r"\b(fellow|contra(lateral|\b)|(other|opposite|second) ?(eye|image)|pair|partner)|对侧")
_DECIMAL = re.compile(r"[+-]?\d*[.,]\d*[1-9]\d*")  # but not 7.0, as pandas writes an id
_DATE = re.compile(
    r"(\d{1,4}[-/.]\d{1,2}[-/.]\d{1,4}|(19|20)\d\d_?(0[1-9]|1[0-2])_?(0[1-9]|[12]\d|3[01]))([ T].*)?"
    r"|(\d{1,2}[- ])?(?i:jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*[- ]\d{2,4}"
)
_PLACEHOLDER = re.compile(r"0+|-1|-?999+|x+|none|anon(ymous|ymi[sz]ed)?|no id", re.IGNORECASE)
# But for that between digits, since 1-23 is not 12-3, and a minus sign.
_PUNCTUATION = re.compile(r"(?<=[^\W\d_])[\W_]+|(?<=\d)[\W_]+(?=[^\W\d_]|$)|^['#]")
# R writes 100000 as 1e+05, which has lost nothing. Excel's form has a capital, a fraction or over ten digits.
_SCIENTIFIC = re.compile(r"'?\d(?:[.,](\d+)[eE]\+?|E\+|e\+(?=[1-9]\d))(\d+)")


class RowPatients(NamedTuple):
    """What a table says of its rows' patients."""

    ids: list[str]  # for each row; all empty if no column gives them
    possible: dict[str, list[str]]  # the cells of each column that may be the patient, if none surely is
    notes: list[str]


def read_patients(table: Table, spec: Dataset, taken: Collection[str], *, labelled: bool) -> RowPatients:
    """`taken` are the columns that have another use. Without labels no score is at stake, so less is refused."""
    ids = [""] * len(table.rows)
    if spec.patient_column == "" or (spec.patient_pattern and not spec.patient_column):
        return RowPatients(ids, {}, [])
    named = (spec.fold_column, spec.split_column, spec.eye_column, spec.visit_column)
    roles = {column_key(name) for name in named if name}
    others = [name for name in table.columns_except({*taken, *roles}) if not FOLD_COLUMN.fullmatch(name)]
    notes = []
    column = spec.patient_column or _column_called_patient(table)
    may_lack_ids = "unidentified" in spec.allow
    if not column:
        column = _column_of_patient_ids(table, others)
        may_lack_ids = may_lack_ids or not labelled
        if column:
            notes.append(f"The column {column} is taken as the patient; to ignore it, pass {NO_PATIENTS}")
    if column:
        ids = _checked_ids(table, column, may_lack_ids=may_lack_ids, labelled=labelled)
        if "" in ids:
            notes.append(f"{counted(ids.count(''), 'row')} with no patient id: each counts as a patient of its own.")
            ids = _with_own_ids(table, spec, ids)
    elif table.has("patient") or table.has("patient id"):
        notes.append("The column of patients holds no ids. If it has formulas, save the workbook again in Excel.")

    unexplained = []
    for name in _fellow_eye_columns(table, spec, others):
        pairs = _fellow_eye_pairs(table, spec, name, others)
        if pairs:
            joined = _joined(_with_own_ids(table, spec, ids), pairs)
            if joined != ids:
                notes.append(f"The column {table.title(name)} pairs fellow eyes, and each pair counts as one patient.")
            ids = joined
        elif not column and _holds_ids_of_fellow_eyes(table, name):
            unexplained.append(table.title(name))
    if unexplained and labelled and not any(ids):
        raise InputError(
            f"{table.path}: the column {unexplained[0]} seems to name fellow eyes, but none of them is found among the "
            f"rows; add a column patient or, if no patient has two images, pass {NO_PATIENTS}"
        )
    if column:
        return RowPatients(ids, {}, notes)
    subgroups = {table.title(name) for name in spec.by if EYE not in name and table.has(name)}
    possible = {table.title(name): table.column(name) for name in others if _may_be_the_patient(table, name)}
    return RowPatients(ids, {title: cells for title, cells in possible.items() if title not in subgroups}, notes)


def _known(cells: Sequence[str]) -> list[str]:
    unknown = {cell for cell in set(cells) if not cell or is_missing(cell)}
    return [cell for cell in cells if cell not in unknown]


def _words(table: Table, name: str) -> str:
    return " ".join(words_of(table.title(name)))


def _is_named_as_patient(title: str) -> bool:
    return bool(_PATIENT_ID.fullmatch(re.sub(r"[\W_]+", "", title.casefold())))


def is_named_as_id(title: str) -> bool:
    """Whether a column's name is that of some id, which may be the patient's."""
    words = " ".join(words_of(title))
    is_of_an_image = re.search(r"\b(visit|image|photo|frame)\b", words)
    return _is_named_as_patient(title) or (bool(_ID_WORD.search(words)) and not is_of_an_image)


def names_a_trait(text: str) -> bool:
    """Whether a name is that of something which many patients share, such as a site or a camera."""
    words = " ".join(words_of(text))
    return bool(_TRAIT_WORD.search(words)) and not _PATIENT_ID_WORDS.search(words)


def is_date(text: str) -> bool:
    return bool(_DATE.fullmatch(text))


def _column_called_patient(table: Table) -> str | None:
    for name in ("patient", "patient id"):
        if table.has(name) and _known(table.column(name)):
            return name
    return None


def _column_of_patient_ids(table: Table, columns: list[str]) -> str | None:
    """The column whose name can only mean the patient, as MRN does. None if two such columns group rows differently."""
    found = []
    for name in columns:
        if _is_named_as_patient(name):
            cells = _known(table.column(name))
            # With few values, `subject` or `hospital no` is more likely a topic or a site.
            if len(set(cells)) >= max(3, len(cells) / TYPICAL_MAX_IMAGES) or any(map(_has_lost_digits, set(cells))):
                found.append(name)
    if not found:
        return None
    columns_of_ids = [table.column(name) for name in found]
    combinations = len(set(zip(*columns_of_ids, strict=True)))
    if any(len(set(cells)) != combinations for cells in columns_of_ids):
        return None
    return table.title(found[0])


def _checked_ids(table: Table, column: str, *, may_lack_ids: bool, labelled: bool) -> list[str]:
    """The column's cells, with an empty one wherever the patient is unknown."""
    cells = table.column(column)
    refuse_rounded_ids(table, column, cells)
    counts = Counter(cells)
    _refuse_second_spellings(table, cells)

    # NA can be someone's initials. It means an unknown patient where it has more rows than any one patient.
    markers = set(filter(is_missing, counts))
    placeholders = set(filter(_PLACEHOLDER.fullmatch, counts))
    max_rows = max([2, *(counts[cell] for cell in counts.keys() - markers - placeholders if cell)])
    unknown = {"", *(marker for marker in markers if counts[marker] > max_rows)}
    # 0 and 999 are real ids far more often, so they must have many times as many rows.
    unknown.update(cell for cell in placeholders if counts[cell] > max(4 * max_rows, TYPICAL_MAX_IMAGES))
    ids = ["" if cell in unknown else cell for cell in cells]
    if "" in ids and not may_lack_ids:
        first = ids.index("")
        fault = f"{cells[first]} names no patient" if cells[first] else f"{column} is empty"
        way_on = f"ignore the column with {NO_PATIENTS}"
        if labelled:
            way_on = "count each such row as a patient of its own with --allow unidentified"
        raise InputError(
            f"{table.where(first)}: {fault} ({ids.count(''):,} of {len(ids):,} rows have no id), so one patient could "
            f"fall on both sides of a split; fill them in, or {way_on}"
        )
    return ids


def _refuse_second_spellings(table: Table, cells: list[str]) -> None:
    """7 and 7.0, or P-12 and P12, would be two patients. Case alone does no harm, since ids are compared without it."""
    first_spelling: dict[str, str] = {}
    for cell in dict.fromkeys(cells):
        bare = cell.casefold()
        if not (bare.isascii() and bare.isalnum()):
            bare = re.sub(r"^(\d+)[.,]0$", r"\1", unicodedata.normalize("NFKC", bare))
            bare = _PUNCTUATION.sub("", bare)
        first = first_spelling.setdefault(bare, cell)
        if first.casefold() != cell.casefold() and bare and not is_missing(cell):
            other_row = table.rows[cells.index(first)][0]
            raise InputError(
                f"{table.where(cells.index(cell))}: this patient is also written another way, in row {other_row}; "
                "spell them alike."
            )


def is_made_up(patient: str) -> bool:
    """Whether it is an id that we gave to a row that had none, and so means nothing in another table."""
    return bool(re.search(r"^patient of | row \d+$", patient))


def _with_own_ids(table: Table, spec: Dataset, ids: list[str]) -> list[str]:
    """A row with no patient is named for its image, so that the splits do not depend on the order of rows."""
    image_column = spec.image_column or "image"
    images = zip(table.column(image_column, "left"), table.column(image_column, "right"), strict=True)
    return [patient or f"patient of {left or right}" for patient, (left, right) in zip(ids, images, strict=True)]


def refuse_rounded_ids(table: Table, column: str, cells: Sequence[str]) -> None:
    """A spreadsheet takes a long id for a number, and drops its last digits. Different ids then read as one."""
    distinct = dict.fromkeys(cells)
    rounded = list(filter(_has_lost_digits, distinct))
    # Once they are shown in full again, the lost digits are zeros. One id can end so by chance, but not all of them.
    for min_length, kept_digits, min_count in ((12, 6, 2), (EXCEL_DIGITS + 1, EXCEL_DIGITS, 6)):
        long_ids = [cell for cell in distinct if re.fullmatch(rf"\d{{{min_length},}}(\.0)?", cell)]
        if len(long_ids) >= min_count and not any(cell[kept_digits:].strip("0.") for cell in long_ids):
            rounded += long_ids
    if rounded:
        raise InputError(
            f"{table.where(cells.index(rounded[0]))}: {column} has ids such as {rounded[0]}, which have lost "
            "digits to a spreadsheet's scientific notation; export the table again, with that column formatted as text."
        )


def _has_lost_digits(cell: str) -> bool:
    number = _SCIENTIFIC.fullmatch(cell)
    return number is not None and len(number[1] or "") < int(number[2])


def _fellow_eye_columns(table: Table, spec: Dataset, others: list[str]) -> list[str]:
    """The columns that are named for the fellow eye, and those of any name whose cells name other rows' images."""
    images = table.column(spec.image_column or "image")
    image_names = set(map(_file_stem, images))
    found = []
    for name in others:
        filled = ((cell, image) for cell, image in zip(table.column(name), images, strict=True) if cell)
        sample = [(_file_stem(cell), _file_stem(image)) for cell, image in islice(filled, SAMPLE_ROWS)]
        # A number can be an image's name by chance.
        links = sum(cell in image_names and cell != image and not cell.isdecimal() for cell, image in sample)
        if _FELLOW_EYE.search(name) or links > len(sample) / 2:
            found.append(name)
    return found


def _holds_ids_of_fellow_eyes(table: Table, name: str) -> bool:
    words = _words(table, name)
    is_named_so = bool(_FELLOW_EYE.search(name) and _ID_WORD.search(words))
    return is_named_so and not _numbers_pairs(table, name) and _has_many_values(table.column(name))


def _numbers_pairs(table: Table, name: str) -> bool:
    """As `pair id` does: both eyes have the same value, which is then as good as the patient."""
    return "pair" in words_of(table.title(name)) and look_like_patients(_known(table.column(name)))


def _has_many_values(cells: Sequence[str]) -> bool:
    known = _known(cells)
    return len(set(known)) >= max(4, len(known) / TYPICAL_MAX_IMAGES)


def _fellow_eye_pairs(table: Table, spec: Dataset, fellow_column: str, others: list[str]) -> list[tuple[int, int]]:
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


def _joined(ids: list[str], pairs: list[tuple[int, int]]) -> list[str]:
    """Gives rows that are paired, directly or through others, the first of their ids in the alphabet."""
    names = sorted(set(ids))
    numbers = {name: number for number, name in enumerate(names)}
    groups = components(len(names), [(numbers[ids[row]], numbers[ids[other]]) for row, other in pairs])
    first_name: dict[int, str] = {}
    for name, group in zip(names, groups, strict=True):
        first_name.setdefault(group, name)
    return [first_name[groups[numbers[name]]] for name in ids]


def _may_be_the_patient(table: Table, name: str) -> bool:
    """Whether a column's name, or else its values, are those of an id that several rows share."""
    title = table.title(name)
    if _FELLOW_EYE.search(name):
        return _numbers_pairs(table, name)
    is_clinic_number = bool(_CLINIC_NUMBER.fullmatch(_words(table, name)))
    if names_a_trait(title) and not is_clinic_number and not _is_named_as_patient(title):
        return False
    cells = _known(table.column(name))
    counts = Counter(cells)
    if len(counts) == len(cells):
        return False
    if _is_named_as_patient(name):
        return len(counts) > 2 or len(cells) < TYPICAL_MAX_IMAGES * len(counts)
    if is_clinic_number:
        return len(counts) >= MIN_UNNAMED_PATIENTS and look_like_patients(cells)
    if is_named_as_id(title):
        if any(map(_has_lost_digits, counts)):  # however few are left
            return True
        return len(counts) >= max(4, len(cells) / MAX_IMAGES) and not _is_a_small_code(counts, len(cells))

    # The name says nothing, so more is asked of the values.
    if not look_like_patients(cells) or len(counts) < max(MIN_UNNAMED_PATIENTS, len(table.rows) / 6):
        return False
    if all(map(is_date, counts)) or any(_DECIMAL.fullmatch(cell) or not re.search(r"\d", cell) for cell in counts):
        return False
    if all(len(cell.removesuffix(".0")) >= 5 or re.match(r"[^\W\d]|0\d", cell) for cell in counts):
        return True
    # Short numbers can be measurements, whose repeats fall by chance. A patient's rows mostly follow one another.
    adjacent = sum(one == other for one, other in pairwise(cells))
    return adjacent >= (len(cells) - len(counts)) / 2 or set(counts.values()) == {2}


def _is_a_small_code(counts: Counter[str], rows: int) -> bool:
    """Such as a `disease code`: a handful of values that very many rows share."""
    return len(counts) < 20 and rows / len(counts) > TYPICAL_MAX_IMAGES


def look_like_patients(values: Sequence[str]) -> bool:
    """Whether a good share of these fall into many small groups."""
    counts = Counter(values)
    sizes = [count for count in counts.values() if count > 1]
    are_small = len(sizes) >= max(3, sum(sizes) / TYPICAL_MAX_IMAGES)
    return len(counts) >= 4 and are_small and sum(sizes) >= len(values) / 4
