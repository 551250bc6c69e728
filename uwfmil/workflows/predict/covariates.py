"""The covariates that a joint model needs beside each image, read from the user's table as they were in training."""

from collections.abc import Sequence
from dataclasses import replace

from uwfmil.cohort.covariates.cells import Column, Value, is_missing_code, read_values
from uwfmil.cohort.covariates.reading import bounds_note, column_of, gaps_notes, values_of, with_plain_cells
from uwfmil.cohort.entries import Listing
from uwfmil.core.errors import InputError, listed
from uwfmil.core.iterables import grouped
from uwfmil.core.messages import counted
from uwfmil.mil.covariates.coding import LIMIT, Coding


def with_covariates(listing: Listing, codings: Sequence[Coding]) -> Listing:
    """The listing with its covariates checked and written plainly. `codings` are those of all the models' heads."""
    by_name = grouped((coding.covariate.name, coding) for coding in codings)
    if not by_name:
        return listing
    needs = f"This model needs {listed(by_name, 30)} beside each image"
    if not listing.entries[0].row:
        raise InputError(f"{needs}; give a table of the images with those columns.")
    lacking = [name for name in by_name if name not in listing.entries[0].covariates]
    if lacking:
        raise InputError(f"{needs}, and {listing.source} has no column {listed(lacking)}; add it, or rename yours.")
    covariates = []
    columns = {}
    notes = list(listing.notes)
    for name, own_codings in by_name.items():
        covariate = own_codings[0].covariate
        covariates.append(covariate)
        column = column_of(listing, listing.entries, name)
        columns[name] = read_values(column, covariate)
        if covariate.kind == "category":
            _refuse_new_categories(column, columns[name], own_codings)
        else:
            notes += bounds_note(column, covariate) + _check_numbers(column, columns[name], own_codings)

    entries = with_plain_cells(listing.entries, columns)
    notes += gaps_notes(covariates, [values_of(listing.example(entry, None), covariates) for entry in entries])
    return replace(listing, entries=entries, notes=notes)


def _refuse_new_categories(column: Column, values: list[Value | None], codings: Sequence[Coding]) -> None:
    for value in dict.fromkeys(values):
        if value is None or any(coding.has_seen(value) for coding in codings):
            continue
        common = sorted({level for coding in codings for level in coding.levels})
        known = f" (its common ones are {listed(common, 30)})" if common else ""
        fault = f"a category that the model never saw{known}; write it as in training, or leave it blank."
        raise column.error(column.cells[values.index(value)], fault)


def _check_numbers(column: Column, values: list[Value | None], codings: Sequence[Coding]) -> list[str]:
    """Refuses a code for missing, and warns of other numbers that are far from training's, as another unit's are."""
    numbers = {index: value for index, value in enumerate(values) if isinstance(value, float)}
    far = {index for index, number in numbers.items() if all(coding.is_beyond_limit(number) for coding in codings)}
    was_positive = all(0 < 3 * coding.spread < coding.centre for coding in codings)
    for index, number in numbers.items():
        if is_missing_code(number) and (index in far or (was_positive and number < 0)):
            raise column.error(column.cells[index], "which looks like a code for missing; leave such cells blank.")
    if not far:
        return []
    return [
        f"Warning: in {counted(len(far), 'row')}, {column.name} is over {LIMIT} standard deviations from training's "
        f"mean of {codings[0].centre:.3g}, and counts as that far; check its unit, first at {column.where(min(far))}."
    ]
