"""Reading other readers' labels from a table."""

import pytest
from table_files import COUNT, read, refusal, write_table

from uwfmil.cohort.cohort import Cohort


def grade(i):
    return i // 2 % 3


def test_a_grader_s_labels_follow_the_reference_s_rules():
    cells = ["0.0", " 1", "Severe", "", "NA", "U", "2", "1"]
    write_table({"label": grade, "Second Reader": lambda i: cells[i % 8]})
    cohort = read("--grader second_reader --map severe=2 --map =0 --drop u")
    (labels,) = cohort.readings[""].values()
    assert [labels.get(f"e{i:02}.png") for i in range(8)] == [0, 1, 2, None, None, None, 2, 1]
    assert len(cohort.examples) == COUNT
    assert any("read 15 of 24 images" in note for note in cohort.notes)
    assert Cohort.from_json(cohort.to_json()).readings == cohort.readings


def test_a_grader_is_nothing_else():
    write_table({"label": None, "a": lambda i: i % 2, "b": lambda i: i // 2 % 2, "second": lambda i: "ab"[i % 2]})
    cohort = read("--task multilabel --grader second")
    assert cohort.classes == ["a", "b"]
    assert cohort.readings[""]["second"]["e01.png"] == [0, 1]
    assert not any(example.covariates for example in cohort.examples)

    write_table({"label": lambda i: 40 + i, "subject no": lambda i: 40 + i // 2})
    assert not any(example.patient for example in read("--task regression --grader 'subject no'").examples)


def test_each_of_several_targets_has_its_own_graders():
    write_table({"a": grade, "b": lambda i: i % 2, "second": lambda i: 1})
    message = refusal("--target a --target b --grader second")
    assert "A grader reads one target" in message
    cohort = read(f"--target a --target b {message.partition('pass ')[2]}")
    assert list(cohort.readings) == ["a"]


def test_a_grader_s_labels_are_joined_by_eye_and_by_patient():
    cells = ["0", "2", "1", "", "1", "1", "", "", *["0"] * 16]
    columns = {"patient": lambda i: f"p{i // 4}", "eye": lambda i: "LLRR"[i % 4], "view": lambda i: i % 2}
    write_table(columns | {"label": lambda i: i // 4 % 3, "patient grade": cells.__getitem__})

    def first_readings(unit):
        cohort = read(f"--set datasets.t.unit={unit} --grader 'patient grade'")
        assert cohort.spec.label_column is None
        return cohort, [cohort.readings[""]["patient grade"].get(example.name) for example in cohort.examples[:4]]

    assert first_readings("eye")[1] == [2, 1, 1, None]
    cohort, readings = first_readings("patient")
    assert readings == [2, None, 0, 0]
    assert any("only one eye of 1 patient" in note for note in cohort.notes)
    assert "rows 2, 3" in refusal("--set datasets.t.unit=eye --task multiclass --grader 'patient grade'")


@pytest.mark.parametrize(
    ("flags", "cell", "message"),
    [
        ("--grader secnd", 1, "secnd"),
        ("--grader label", 1, "is the reference"),
        ("--grader second", 7, "row 2: the grader second has 7, which is not one of 0, 1"),
        ("--grader second", "ungradable", "--drop ungradable"),
        ("--grader second", "", "has read no labelled image"),
    ],
)
def test_refusals(flags, cell, message):
    write_table({"label": grade, "second": lambda i: cell})
    assert message in refusal(flags)
