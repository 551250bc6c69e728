"""Refuses a covariate that names the patient or gives the label away, and describes the others."""

from collections import Counter
from collections.abc import Mapping, Sequence

import numpy as np

from uwfmil.cohort.covariates.cells import MAX_CODES, Covariate, Value, category_key
from uwfmil.cohort.covariates.reading import gaps_notes, kind_text, values_of
from uwfmil.cohort.example import Example
from uwfmil.core.arrays import Array
from uwfmil.core.errors import InputError, listed
from uwfmil.targets.wording import words_of

MAX_CATEGORIES = 100
MIN_TO_JUDGE = 10  # patients. Among fewer, a column can match the labels or be all different by chance
MIN_ID_DIGITS = 5
ID_WORDS = {"id", "mrn", "nhs", "eid", "uid", "identifier", "accession"}
COPY = 0.9999  # Kendall's tau-b
NEAR_COPY = 0.97  # Somers' D, which for two classes is 2 × AUROC - 1


def check_covariates(
    covariates: Sequence[Covariate], by_target: Mapping[str, Sequence[Example]], source: str
) -> list[str]:
    """`by_target` has the same examples for each target, with its labels. Returns notes for the user."""
    examples = next(iter(by_target.values()))
    values = [values_of(example, covariates) for example in examples]
    kinds = listed((f"{covariate.name} ({kind_text(covariate, values)})" for covariate in covariates), 100)
    notes = [f"Covariates: {kinds}.", *gaps_notes(covariates, values)]
    for covariate in covariates:
        each = [own[covariate.name] for own in values]
        _refuse_identifier(covariate, examples, each, source)
        for target, labelled in by_target.items():
            notes += _check_against_labels(covariate, labelled, each, ", ".join(filter(None, [source, target])))
    return list(dict.fromkeys(notes))


def _refuse_identifier(covariate: Covariate, examples: Sequence[Example], each: list[list[Value]], source: str) -> None:
    """Also free text, and a column that never varies. `each` has the values of each example."""
    held = {(_person(example), value) for example, own in zip(examples, each, strict=True) for value in own}
    if covariate.kind == "category":
        held = {(person, category_key(value)) for person, value in held}
    people = {person for person, _ in held}
    holders = Counter(value for _, value in held)
    start = f"{source}: the covariate {covariate.name}"

    if not holders:
        raise InputError(f"{start} has no values; fill it in, or leave it out.")
    if len(holders) == 1 and all(each):
        raise InputError(f"{start} is the same for every image, so it says nothing; leave it out.")

    lone_values = sum(count == 1 for count in holders.values())
    if covariate.kind == "category":
        if len(holders) > MAX_CATEGORIES or lone_values > max(len(held) / 2, MIN_TO_JUDGE / 2):
            raise InputError(
                f"{start} has {len(holders):,} different values, like an id or free text; "
                f"give a number, or up to {MAX_CATEGORIES} categories that patients share."
            )
    elif lone_values == len(holders) and len(people) >= MIN_TO_JUDGE and _looks_like_id(covariate.name, held):
        raise InputError(f"{start} is a different whole number for each patient, like an id; leave it out.")


def _person(example: Example) -> str:
    return example.patient.casefold() or example.order


def _looks_like_id(name: str, held: set[tuple[str, Value]]) -> bool:
    """Measurements can all differ too, so it takes more: its name, its length, or that it is the patient's id."""
    texts = [f"{value:.0f}" for _, value in held if float(value).is_integer()]
    if len(texts) < len(held):
        return False
    lengths = {len(text) for text in texts}
    is_of_one_length = len(lengths) == 1 and min(lengths) >= MIN_ID_DIGITS
    is_the_patient = all(person.lstrip("0") == f"{value:.0f}".lstrip("0") for person, value in held)
    return is_of_one_length or is_the_patient or bool(ID_WORDS.intersection(words_of(name)))


def _check_against_labels(
    covariate: Covariate, examples: Sequence[Example], each: list[list[Value]], source: str
) -> list[str]:
    """Refuses a copy of the label, however it is coded. Returns a warning of a near copy."""
    from scipy.stats import kendalltau

    known = [row for row, example in enumerate(examples) if example.label is not None and each[row]]
    people = len({_person(examples[row]) for row in known})
    if people < MIN_TO_JUDGE:
        return []
    values = [each[row][0] for row in known]
    are_codes = covariate.kind == "category" or len(set(values)) <= min(MAX_CODES, people / 4)

    # A label can be several numbers: one for each finding, or a time and an event.
    for labels in np.array([examples[row].label for row in known], float).reshape(len(known), -1).T:
        scores = _mean_label_of_each(values, labels) if are_codes else np.array(values)
        if not _untied_pairs(scores) or not _untied_pairs(labels):
            continue
        tau = abs(kendalltau(scores, labels).statistic)
        if tau > COPY:
            raise InputError(
                f"{source}: the covariate {covariate.name} is a copy of the label, or settles it, so nothing could "
                "add to it; leave it out, and give only what is known before the outcome."
            )
        if tau * np.sqrt(_untied_pairs(scores) / _untied_pairs(labels)) > NEAR_COPY:
            return [
                f"Warning: the covariate {covariate.name} alone all but settles the label. "
                "If it is a consequence or a part of the label, leave it out."
            ]
    return []


def _mean_label_of_each(values: Sequence[Value], labels: Array) -> Array:
    """Puts categories in the order that suits the labels best."""
    _, category_of = np.unique([category_key(value) for value in values], return_inverse=True)
    means = np.bincount(category_of, labels) / np.bincount(category_of)
    return means.round(9)[category_of]


def _untied_pairs(numbers: Array) -> float:
    _, counts = np.unique(numbers, return_counts=True)
    return float(len(numbers) ** 2 - counts @ counts) / 2
