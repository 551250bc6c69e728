"""Checks that a cohort which is only tested on has its covariates as the one that is trained on has them."""

from collections.abc import Sequence

from uwfmil.cohort.cohort import Cohort
from uwfmil.cohort.covariates.cells import Covariate, category_key
from uwfmil.cohort.covariates.reading import categories_in
from uwfmil.core.errors import InputError
from uwfmil.core.messages import counted

MAX_NEW_SHARE = 1 / 3  # more than this is no rare category: the two tables code the column differently


def check_external(train: Cohort, test: Cohort, test_name: str | None) -> list[str]:
    """Returns notes for the user."""
    own = {covariate.name: covariate for covariate in test.covariates}
    notes = []
    for covariate in train.covariates:
        name = covariate.name
        if name not in own:
            raise InputError(f"{test_name} lacks the covariate {name}; give both data sets the same ones.")
        filled = [values[name] for values in test.covariate_values if values[name]]
        if covariate.kind == "number":
            if not _are_alike(covariate, own[name], [str(value) for values in filled for value in values]):
                raise InputError(
                    f"{test_name}: {name} is not a number like training's; write both in one way and unit."
                )
            continue

        known = categories_in(train.covariate_values, name)
        new = sum(not known.issuperset(map(category_key, values)) for values in filled)
        fault = f"{name} is a category that the training data lacks in {counted(new, 'example')} of {test_name}"
        if new > MAX_NEW_SHARE * len(filled):
            raise InputError(f"{fault}; code it alike in both tables, or leave it out.")
        if new:
            notes.append(f"{fault}; those count as of none of the categories.")
    return notes


def _are_alike(trained: Covariate, own: Covariate, cells: Sequence[str]) -> bool:
    """A column that has only two numbers was taken for categories, and still serves."""
    try:
        for cell in set(cells):
            float(cell)
    except ValueError:
        return False
    return own.unit == trained.unit
