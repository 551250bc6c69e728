"""Covariates as people type them: each gives the right value, or a message with its row."""

from pathlib import Path

import pytest
from support import InputError

from uwfmil.cohort.cohort import Cohort
from uwfmil.cohort.crossing import crossed
from uwfmil.cohort.reading import read_cohort
from uwfmil.cohort.settings import Dataset
from uwfmil.core.spreadsheet import write_csv

ROWS = 24
AGES = [str(40 + 7 * number % 31) for number in range(ROWS)]
LABELS = [number % 2 for number in range(ROWS)]


def cohort_with(cells, name="x", table="t", **settings):
    """`cells` repeat down the column. No image is decoded, so each is an empty file."""
    rows = []
    for number in range(ROWS):
        image = f"{table}-{number:02}.jpg"
        Path(image).touch()
        row = {"image": image, "label": LABELS[number], "patient": f"{table}{number}", "eye": "L"}
        rows.append(row | {name: cells[number % len(cells)]})
    write_csv(Path(f"{table}.csv"), list(rows[0]), rows)
    Path(f"{table}.csv").write_text(Path(f"{table}.csv").read_text("utf-8-sig").replace("'", ""))
    return read_cohort(Dataset(source=f"{table}.csv", covariates=[name], **settings))


@pytest.mark.parametrize(
    ("cells", "first_values"),
    [
        (["14,5", "0,838", "2,134"], [14.5, 0.838, 2.134]),
        (["14 mmHg", "21mmHg", "17.5 MMHG"], [14, 21, 17.5]),
        (["7.2%", "6 %", "8,1%"], [7.2, 6, 8.1]),
        ([">90", "90+", "≥ 85", *AGES[3:]], [90, 90, 85]),
        (["−1.25", "+2.5", "-1", "0", "3e0"], [-1.25, 2.5, -1]),
        (["99", "98", "61", *AGES[3:]], [99, 98, 61]),
    ],
)
def test_numbers(cells, first_values):
    cohort = cohort_with(cells)
    assert [values["x"] for values in cohort.covariate_values[:3]] == [[value] for value in first_values]
    assert Cohort.from_json(cohort.to_json()).covariate_values == cohort.covariate_values


@pytest.mark.parametrize(
    ("cells", "count"),
    [
        (["F", "female", "Male", "m", "M"], 2),
        (["0", "1.0", "1"], 2),
        (["<40", "40-59", "60+"], 3),
        (["1a", "1b", "2", "3a", "4"], 5),
        (["+", "-", "-"], 2),
        (["none", "former", "current"], 3),
    ],
)
def test_categories(cells, count):
    notes = cohort_with(cells).notes
    assert f"Covariates: x ({count} categories)." in notes
    assert not any("Missing" in note for note in notes)


def test_codes_can_be_declared():
    assert cohort_with(["1", "2", "3", "4", "999"], categories=["x"]).covariates[0].kind == "category"


def test_missing_values_are_counted():
    cohort = cohort_with(["/", "NA", "", "n/a", "#N/A", *AGES[5:]])
    assert [values["x"] for values in cohort.covariate_values[:6]] == [[]] * 5 + [[float(AGES[5])]]
    assert any("x in 5 of 24" in note for note in cohort.notes)


@pytest.mark.parametrize(
    ("cells", "message"),
    [
        ([*AGES[:3], "sixty", *AGES[4:]], "row 5: x is 'sixty', where a plain number"),
        ([*AGES[:3], "6 months", *AGES[4:]], "row 5: x is '6 months'"),
        (["48 mmol", "53 mmol", "7.1 %", "61 mmol", "50 mmol"], "row 4: .* a number in mmol"),
        (["1,234", *AGES[1:]], "row 2: .* not a clear number"),
        (["1e999", *AGES[1:]], "row 2: .* not a clear number"),
        (["999", *AGES[1:]], "row 2: .* a code for missing"),
        (["-1", *AGES[1:]], "row 2: .* a code for missing"),
        (["2019-03-04", "2020-01-02 00:00:00"], "a date"),
        (["04/03/2019", "4.3.19"], "a date"),
        (["4 Mar 2019"], "a date"),
        ([f"seen by Dr {letter}" for letter in "abcdefghijklmnopqrstuvwx"], "an id or free text"),
        ([str(7001000 + 37 * number) for number in range(ROWS)], "like an id"),
        (["7"], "the same for every image"),
        (["/", ""], "has no values"),
        (["0", "1"], "a copy of the label"),
        (["sick", "well"], "a copy of the label"),
        (["0", "3", "1", "4"], "a copy of the label"),
    ],
)
def test_what_cannot_be_read_is_refused(cells, message):
    with pytest.raises(InputError, match=message):
        cohort_with(cells)


def test_a_measurement_that_all_but_settles_the_label_gets_a_warning():
    pressures = [str(12 + 15 * label + number / 10) for number, label in enumerate(LABELS)]
    assert any("all but settles" in note for note in cohort_with(pressures).notes)
    assert not any("all but settles" in note for note in cohort_with(AGES).notes)


def test_an_external_cohort_must_code_them_alike():
    pair = Dataset(train_on="a", test_on="b")
    sexes = cohort_with(["F", "F", "M"], table="a")
    assert crossed(pair, sexes, cohort_with(["male", "female", "male"], table="b")).covariates == sexes.covariates
    with pytest.raises(InputError, match="code it alike"):
        crossed(pair, sexes, cohort_with(["1", "2", "2"], table="b"))
    with pytest.raises(InputError, match="lacks the covariate x"):
        crossed(pair, sexes, cohort_with(["F", "F", "M"], name="y", table="b"))

    ages = cohort_with(AGES, table="a")
    assert crossed(pair, ages, cohort_with(["50", "50", "60"], table="b")).covariate_values[-1] == {"x": [60.0]}
    with pytest.raises(InputError, match="in one way and unit"):
        crossed(pair, ages, cohort_with([f"{age} months" for age in AGES], table="b"))
