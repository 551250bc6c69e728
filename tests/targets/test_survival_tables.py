"""Times and events, as users write them."""

from pathlib import Path

import pytest
from support import InputError

from uwfmil.cohort.cohort import Cohort
from uwfmil.cohort.reading import read_cohort
from uwfmil.cohort.settings import Dataset
from uwfmil.core.config import validated
from uwfmil.core.spreadsheet import write_csv

EVENTS = [1, 0, 0] * 4
TIMES = [1.5 * number for number in range(12)]
LABELS = [[time, event] for time, event in zip(TIMES, EVENTS, strict=True)]


def read(events=EVENTS, times=TIMES, column="label", more=None, **settings):
    rows = []
    for number, (event, time) in enumerate(zip(events, times, strict=True)):
        Path(f"{number:02}.png").touch()
        rows.append({"image": f"{number:02}.png", column: str(event), "months": time, "patient": f"p{number}"})
        rows[-1] |= {name: cells[number] for name, cells in (more or {}).items()}
    write_csv(Path("labels.csv"), list(rows[0]), rows)
    defaults = {"source": "labels.csv", "task": "survival", "time_column": "months", "label_column": column}
    return read_cohort(validated(Dataset, defaults | settings, "Settings"))


def coded(event, censored):
    return [event if happened else censored for happened in EVENTS]


@pytest.mark.parametrize(
    "words",
    [("1", "0"), ("1.0", "0.0"), ("Yes", "NO"), ("TRUE", "False"), ("Dead", "alive"), ("event", "censored"),
     ("1:DECEASED", "0:LIVING"), ("progressed", "lost to follow-up")],
)  # fmt: skip
def test_each_way_to_write_the_event_gives_the_same_labels(words):
    assert read(coded(*words)).labels() == LABELS


def test_a_decimal_comma_is_read_and_the_cohort_survives_storage():
    cohort = read(times=[str(time).replace(".", ",") for time in TIMES])
    stored = Cohort.from_json(cohort.to_json())
    assert stored.labels() == LABELS and stored.horizon == cohort.horizon == 7.5


@pytest.mark.parametrize(
    ("events", "column", "message", "cure"),
    [
        (coded(2, 1), "label", "either could be the event.*--map 1=censored --map 2=event", ("2", "1")),
        (coded("stroke", "well"), "label", "could be the event or censoring", ("stroke", "well")),
        (coded(0, 1), "is_censored", "may mean that there was no event.*--map 0=event --map 1=censored", ("0", "1")),
        (coded("no", "yes"), "Alive", "may mean that there was no event", ("no", "yes")),
    ],
)
def test_an_event_that_could_be_read_two_ways_is_refused_until_it_is_mapped(events, column, message, cure):
    with pytest.raises(InputError, match=message):
        read(events, column=column)
    assert read(events, column=column, map=dict(zip(cure, ("event", "censored"), strict=True))).labels() == LABELS


@pytest.mark.parametrize(
    ("cell", "message"),
    [(-2, "is negative"), ("", "is missing"), ("NA", "is missing"), ("2021-03-04", "holds a date"),
     ("4/3/21", "holds a date"), ("04.03.2021", "holds a date"), ("4 Mar 2021", "holds a date"),
     ("March 4, 2021", "holds a date"), ("about 24", "no plain number"),
     ("3 years", "no plain number"), (">60", "no plain number"), ("inf", "no plain number"), (9999, "missing time")],
)  # fmt: skip
def test_a_bad_time_is_refused_with_its_row(cell, message):
    with pytest.raises(InputError, match=f"row 5: months .*{message}"):
        read(times=[*TIMES[:3], cell, *TIMES[4:]])


@pytest.mark.parametrize("first", [2005, 44000, 20210301])
def test_dates_that_are_numbers_are_refused(first):
    with pytest.raises(InputError, match="holds dates"):
        read(times=range(first, first + 12))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"events": [0] * 12}, "has no events"),
        ({"task": None}, "--time-column is for a time to an event; add --task survival"),
        ({"task": "binary", "time_column": None, "horizon": 3}, "--horizon is for a time to an event"),
        ({"time_column": None}, "name it with --time-column"),
        ({"time_column": "years"}, "--time-column"),
        ({"time_column": "label"}, "holds the events"),
        ({"horizon": 365}, "nobody was followed to the horizon of 365"),
        ({"horizon": 1, "events": EVENTS[::-1]}, "no event by the horizon"),
        ({"visit_column": "months"}, "is an outcome"),
    ],
)
def test_what_cannot_be_studied_is_refused(changes, message):
    with pytest.raises(InputError, match=message):
        read(**changes)


def test_a_dropped_row_needs_no_time():
    assert read(["unknown", *EVENTS[1:]], ["", *TIMES[1:]], drop=["unknown"]).labels() == LABELS[1:]


def test_the_default_horizon_takes_nothing_from_a_given_test_set():
    split = {"split": ["train"] * 7 + ["test"] * 5}
    assert read(more=split).horizon == read(times=[*TIMES[:7], 0, 0, 0, 0, 0], more=split).horizon == 4.5


def test_it_can_be_one_of_several_targets():
    targets = {"label": {"task": "survival", "time_column": "months", "horizon": 6}, "DME": {}}
    cohort = read(more={"DME": [0, 1] * 6}, task=None, time_column=None, label_column=None, targets=targets)
    assert cohort.by_target["label"].labels() == LABELS and cohort.by_target["label"].horizon == 6
    assert cohort.by_target["DME"].task == "binary" and cohort.by_target["DME"].horizon is None


def test_times_that_differ_between_the_eyes_do_not_part_them_into_visits():
    both_eyes = {"patient": [f"p{number // 2}" for number in range(12)], "eye": "LR" * 6}
    assert {example.visit for example in read(more=both_eyes).examples} == {""}


def test_a_patient_is_one_example_unless_their_times_differ():
    settings = {"unit": "patient", "more": {"patient": [f"p{number // 2}" for number in range(12)], "eye": "LR" * 6}}
    events = [event for event in EVENTS[:6] for _ in "LR"]
    times = [time for time in TIMES[:6] for _ in "LR"]
    assert read(events, times, **settings).labels() == LABELS[:6]
    with pytest.raises(InputError, match=r"rows 4.{1,4} 5: .*times or events differ"):
        read(events, [*times[:3], 2, *times[4:]], **settings)
