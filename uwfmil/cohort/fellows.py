"""The fellow eye: the same patient's other eye, at the same visit."""

from collections.abc import Sequence

from uwfmil.cohort.entries import Entry
from uwfmil.cohort.example import Example
from uwfmil.core.iterables import grouped


def fellow_rows(examples: Sequence[Example | Entry]) -> list[list[int]]:
    """For each example, the rows of its fellow eye: several where that eye has several, such as two views.

    There are none where the patient, the eye or the visit cannot be known, and none for an example of a whole patient.
    Labels have no part in it. A fellow is of the same patient, so it lies in the same fold unless overlap was allowed.
    """
    known = [row for row, example in enumerate(examples) if _can_be_paired(example)]
    visits = grouped(((examples[row].patient.casefold(), examples[row].visit), row) for row in known)
    fellows: list[list[int]] = [[] for _ in examples]
    for rows in visits.values():
        rows_by_eye = grouped((examples[row].eye, row) for row in rows)
        if len(rows_by_eye) != 2:
            continue
        one, other = rows_by_eye.values()
        for own, fellow in ((one, other), (other, one)):
            for row in own:
                fellows[row] = fellow
    return fellows


def _can_be_paired(example: Example | Entry) -> bool:
    return bool(example.patient and example.eye) and example.visit is not None
