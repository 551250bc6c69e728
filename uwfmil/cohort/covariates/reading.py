"""Reads a table's covariates, and says how they were read.

Each cell is written out plainly once, while its row is known for a message. `values_of` then needs no care.
"""

from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from uwfmil.cohort.covariates.cells import (
    Column,
    Covariate,
    Value,
    Values,
    category_key,
    count_bounds,
    covariate_of,
    read_values,
    refuse_missing_codes,
)
from uwfmil.cohort.entries import Entry, Listing
from uwfmil.cohort.example import Example
from uwfmil.cohort.settings import Dataset
from uwfmil.core.errors import InputError, listed
from uwfmil.core.messages import counted


class ReadCovariates(NamedTuple):
    """A table's covariates, and its entries with their cells written plainly."""

    covariates: list[Covariate]
    entries: list[Entry]
    notes: list[str]


def read_covariates(listing: Listing, entries: Sequence[Entry], spec: Dataset) -> ReadCovariates:
    """Of these entries alone, so a row that is left out can hold anything."""
    covariates = []
    columns = {}
    notes = []
    for name in spec.covariate_columns:
        if name not in entries[0].covariates:
            raise InputError(f"{listing.source} has no columns of its own; give a table, or leave --covariate out.")
        column = column_of(listing, entries, name)
        covariate = covariate_of(column, is_category=name in spec.categories)
        covariates.append(covariate)
        columns[name] = read_values(column, covariate)
        refuse_missing_codes(column, columns[name])
        notes += bounds_note(column, covariate)
    return ReadCovariates(covariates, with_plain_cells(entries, columns), notes)


def column_of(listing: Listing, entries: Sequence[Entry], name: str) -> Column:
    cells = [entry.covariates[name] for entry in entries]
    return Column(name, cells, lambda index: listing.where(entries[index]))


def with_plain_cells(entries: Sequence[Entry], columns: Mapping[str, Sequence[Value | None]]) -> list[Entry]:
    """A missing value becomes an empty cell, and a number has no unit or bound."""
    if not columns:
        return list(entries)
    plain = []
    for index, entry in enumerate(entries):
        cells = {name: "" if values[index] is None else str(values[index]) for name, values in columns.items()}
        plain.append(entry._replace(covariates=entry.covariates | cells))
    return plain


def values_of(example: Example, covariates: Iterable[Covariate]) -> Values:
    """Its cells must have been written plainly."""
    values: Values = {}
    for covariate in covariates:
        cells = filter(None, example.cells(covariate.name))
        values[covariate.name] = [float(cell) if covariate.kind == "number" else cell for cell in cells]
    return values


def categories_in(examples: Iterable[Values], name: str) -> set[str]:
    return set(map(category_key, {value for values in examples for value in values[name]}))


def kind_text(covariate: Covariate, examples: Sequence[Values]) -> str:
    """It names no category, since a rare one could name a patient."""
    if covariate.kind == "number":
        return f"a number in {covariate.unit}" if covariate.unit else "a number"
    count = len(categories_in(examples, covariate.name))
    return "one category" if count == 1 else f"{count} categories"


def bounds_note(column: Column, covariate: Covariate) -> list[str]:
    bounds = count_bounds(column)
    if covariate.kind != "number" or not bounds:
        return []
    return [f"{column.name} has {counted(bounds, 'cell')} with a bound, like >90; each is read as that number."]


def gaps_notes(covariates: Iterable[Covariate], examples: Sequence[Values]) -> list[str]:
    """Of values that are missing, and of those that differ between the images of one example."""
    missing = []
    differing = []
    for covariate in covariates:
        each = [values[covariate.name] for values in examples]
        without = sum(not own for own in each)
        if without:
            missing.append(f"{covariate.name} in {without:,} of {len(each):,}")
        mixed = sum(len(set(map(category_key, own))) > 1 for own in each if len(own) > 1)
        if mixed:
            differing.append(f"{covariate.name} in {mixed:,}")

    notes = []
    if missing:
        notes.append(f"Missing covariates: {listed(missing, 100)}. They are filled in from the training patients.")
    if differing:
        notes.append(
            f"Covariates that differ between the images of one example: {listed(differing, 100)}. "
            "Such an example gets the mean of its numbers, and its share of each category."
        )
    return notes
