"""The signs by which a column, or a part of the paths, looks like an id of patients: its name, and its values."""

import re
from collections import Counter
from collections.abc import Sequence

from uwfmil.cohort.tables import Table
from uwfmil.targets.wording import is_missing, words_of

TYPICAL_MAX_IMAGES = 12  # of a patient, on average. Values that more images share are more often a site's or a day's
MAX_IMAGES = 200  # of a patient, on average, in a column that is named as an id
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
ID_WORD = re.compile(
    rf"\b({_PERSON}|{_NUMBER}|mrn|hn|nhs|emr|chart|case|record|accession|pseudonym|initials|surname|name|pair"
    r"|donor|child|infant|baby|client|member|prontu[aá]rio)\b|姓名|(?<!o)(?<!flu)(?<!val)(?<!lip)id$"
)
# As in `site patient id` or `hospital record no`, but not `age of patient`.
_PATIENT_ID_WORDS = re.compile(
    rf"\b(({_PERSON}|mrn|record|chart) ?({_NUMBER}|name|label)|case ({_NUMBER}))$"
    rf"|^(site|cent(er|re)|clinic|hospital|source|dataset|va) ({_PERSON}|mrn)$"
)
# The clinic's own number, or the one that it gave a patient.
CLINIC_NUMBER = re.compile(rf"(clinic|hospital|source|dataset) ?({_NUMBER})")
_TRAIT_WORD = re.compile(
    r"\b(age|sex|gender|race|ethnicity|date|years?|time|dob|weight|height|grade|label|class|diagnosis|score|iop|va"
    r"|site|cent(er|re)|clinic|camera|device|grader|reader|batch|fold|split|view|field|quality|comments?|notes?"
    r"|hospital|scanner|model|topcon|canon|zeiss|optos|nidek|kowa|source|dataset|zip|month|timepoint"
    r"|annotator|rater|doctor|operator|photographer|disease|lesions?|icd|stage|severity|type|bcva|resolution|width"
    r"|count|(no|num|number) of)\b"
)
_DATE = re.compile(
    r"(\d{1,4}[-/.]\d{1,2}[-/.]\d{1,4}|(19|20)\d\d_?(0[1-9]|1[0-2])_?(0[1-9]|[12]\d|3[01]))([ T].*)?"
    r"|(\d{1,2}[- ])?(?i:jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*[- ]\d{2,4}"
)


def known_cells(cells: Sequence[str]) -> list[str]:
    unknown = {cell for cell in set(cells) if not cell or is_missing(cell)}
    return [cell for cell in cells if cell not in unknown]


def title_words(table: Table, name: str) -> str:
    return " ".join(words_of(table.title(name)))


def is_named_as_patient(title: str) -> bool:
    return bool(_PATIENT_ID.fullmatch(re.sub(r"[\W_]+", "", title.casefold())))


def is_named_as_id(title: str) -> bool:
    """Whether a column's name is that of some id, which may be the patient's."""
    words = " ".join(words_of(title))
    is_of_an_image = re.search(r"\b(visit|image|photo|frame)\b", words)
    return is_named_as_patient(title) or (bool(ID_WORD.search(words)) and not is_of_an_image)


def names_a_trait(text: str) -> bool:
    """Whether a name is that of something which many patients share, such as a site or a camera."""
    words = " ".join(words_of(text))
    return bool(_TRAIT_WORD.search(words)) and not _PATIENT_ID_WORDS.search(words)


def is_date(text: str) -> bool:
    return bool(_DATE.fullmatch(text))


def look_like_patients(values: Sequence[str]) -> bool:
    """Whether a good share of these fall into many small groups."""
    counts = Counter(values)
    sizes = [count for count in counts.values() if count > 1]
    are_small = len(sizes) >= max(3, sum(sizes) / TYPICAL_MAX_IMAGES)
    return len(counts) >= 4 and are_small and sum(sizes) >= len(values) / 4
