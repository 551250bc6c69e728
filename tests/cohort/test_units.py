"""Eyes, visits and patients: which images make one example, its label, and who the fellow eye is."""

import pytest
from table_files import offers, read, refusal, touch, write_table

from uwfmil.cohort.cohort import Cohort
from uwfmil.cohort.crossing import crossed
from uwfmil.cohort.fellows import fellow_rows
from uwfmil.cohort.reading import read_cohort
from uwfmil.cohort.settings import Dataset
from uwfmil.core.errors import InputError

# Six patients of four rows: left, right, left, right.
EYES = {"patient": lambda i: f"P{i // 4}", "eye": lambda i: "LR"[i % 2], "label": lambda i: (i // 4 + i % 2) % 3}


def second_pair(i):
    return i // 2 % 2


def numbers(example):
    """The rows of its images, counted from 0."""
    return sorted(int(image.name[1:3]) for image in example.images)


def members(cohort):
    return sorted(map(numbers, cohort.examples))


def fellows(cohort):
    """For the first row of each example, the rows of its fellow eye's images."""
    found = {}
    for example, rows in zip(cohort.examples, fellow_rows(cohort.examples), strict=True):
        found[numbers(example)[0]] = sorted(number for row in rows for number in numbers(cohort.examples[row]))
    return found


def test_an_eye_is_its_images_and_a_patient_has_the_worse_eyes_grade():
    write_table(EYES | {"eye": lambda i: ["L", "OD", "os", "Right"][i % 4], "camera": lambda i: "ab"[i == 2]})
    eyes = read("--unit eye --by camera")
    assert members(eyes)[:2] == [[0, 2], [1, 3]]
    assert eyes.labels() == [0, 1, 1, 2, 2, 0] * 2
    assert [example.covariates["camera"] for example in eyes.examples[:2]] == ["(mixed)", "a"]
    assert eyes.examples[0].cells("camera") == ["a", "b"]
    assert Cohort.from_json(eyes.to_json()).examples == eyes.examples

    patients = read("--unit patient")
    assert members(patients) == [list(range(start, start + 4)) for start in range(0, 24, 4)]
    assert patients.labels() == [1, 2, 2] * 2
    assert not any(fellow_rows(patients.examples))


def test_a_patients_own_grade_wins_unless_another_column_is_named():
    write_table(EYES | {"Patient_Grade": lambda i: i // 8})
    assert read("--unit patient").labels() == [0, 0, 1, 1, 2, 2]
    assert read("--unit patient --label-column label").labels() == [1, 2, 2] * 2
    assert read("--unit eye").labels()[:2] == [0, 1]

    write_table(EYES | {"patient_grade": lambda i: i // 8 if i != 5 else ""})
    message = refusal("--unit patient")
    assert "row 7" in message
    assert read(f"--unit patient {offers(message)[-1]}").labels() == [1, 2, 2] * 2

    write_table(EYES | {"patient_grade": lambda i: 2 if i in (1, 3) else i // 8})
    assert "rows 2, 3, 4, 5" in refusal("--unit patient")


@pytest.mark.parametrize("unit", ["eye", "patient"])
def test_an_eyes_labels_must_agree_and_the_way_out_takes_the_worst(unit):
    write_table(EYES | {"label": lambda i: 2 if i == 2 else EYES["label"](i)})
    message = refusal(f"--unit {unit}")
    assert "rows 2, 4" in message and "P0" not in message
    assert read(f"--unit {unit} {offers(message)[-1]}").labels()[0] == 2


def test_each_target_joins_two_eyes_in_its_own_way():
    columns = {
        "haem": lambda i: int(i % 4 == 0 or i % 4 == 2),
        "scar": lambda i: int(i % 2 and i < 12),
        "grade": lambda i: "" if i in (1, 3) else EYES["label"](i),
        "age": lambda i: 50.5 + i // 4,
        "length": lambda i: 23.5 + i // 4 + (i in (1, 3)),
    }
    write_table(EYES | columns)
    assert read("--unit patient --task multilabel --target haem --target scar").labels() == [[1, 1]] * 3 + [[1, 0]] * 3

    several = read("--unit patient --target grade --target age --set datasets.t.targets.age.task=regression")
    assert [example.label["grade"] for example in several.examples] == [None, 2, 2, 1, 2, 2]  # one eye has no grade
    assert several.by_target["age"].labels() == [50.5 + patient for patient in range(6)]

    flags = "--unit patient --target length --task regression"
    message = refusal(flags)
    assert "rows 2, 3, 4, 5" in message and "--unit eye" in message
    cohort = read(f"{flags} {offers(message)[-1]}")
    assert len(cohort.examples) == 5 and [name for name, _ in cohort.left_out] == [f"e0{i}.png" for i in range(4)]
    assert "no label of this kind is worse" in refusal("--unit patient --task multiclass")


@pytest.mark.parametrize(
    ("flags", "columns", "fault"),
    [
        ("--unit eye", {"eye": lambda i: "OU" if i == 5 else "LR"[i % 2]}, "row 7: OU is not an eye"),
        ("--unit patient", {"eye": lambda i: "OU" if i == 5 else "LR"[i % 2]}, "row 7: OU is not an eye"),
        ("--unit eye", {"eye": lambda i: "" if i == 5 else "LR"[i % 2]}, "row 7: the eye is empty"),
        ("--unit eye", {"eye": None}, "row 2: nothing says which eye"),
        ("--unit patient", {"patient": None}, "nothing says whose each image is"),
        ("--visit-column seen", {"seen": lambda i: "NA" if i == 5 else 1}, "row 7: seen names no visit"),
        ("--unit eye", {"Visit": lambda i: "" if i == 5 else second_pair(i)}, "row 7: Visit names no visit"),
        ("--visit-column seen", {}, "has no column seen"),
    ],
)
def test_an_unknown_eye_patient_or_visit_is_refused_with_its_row(flags, columns, fault):
    write_table(EYES | columns)
    assert fault in refusal(flags)


@pytest.mark.parametrize(
    ("column", "cell", "flags"),
    [
        ("k", lambda i: ["1", "1.0", "2", "02"][i % 4], "--visit-column k"),
        ("Visit", second_pair, ""),
        ("exam_date", lambda i: f"202{second_pair(i)}-03-04 10:{i:02}", ""),
    ],
)
def test_visits_stay_apart(column, cell, flags):
    write_table(EYES | {column: cell})
    assert members(read(f"--unit patient {flags}")) == [[start, start + 1] for start in range(0, 24, 2)]
    assert len(read(f"--unit eye {flags}").examples) == 24
    assert len(read("--unit patient --visit-column=''").examples) == 6
    assert fellows(read(flags)) == {row: [row ^ 1] for row in range(24)}


@pytest.mark.parametrize(
    "columns",
    [
        {"months": lambda i: 6 * second_pair(i)},
        {"when": lambda i: f"0{1 + second_pair(i)}/02/2021"},
        {"image": lambda i: f"e{i:02}_visit{second_pair(i)}.png"},
    ],
)
def test_other_signs_of_visits_pair_fellows_and_are_never_merged_unasked(columns):
    write_table(EYES | columns)
    assert fellows(read()) == {row: [row ^ 1] for row in range(24)}
    message = refusal("--unit eye")
    assert "row 4" in message
    sizes = [len(read(f"--unit eye {flags}").examples) for flags in offers(message)]
    assert sizes == ([12] if "image" in columns else [24, 12])


def test_repeats_that_nothing_explains_have_no_fellow():
    write_table(EYES)
    assert not any(fellows(read()).values())
    assert fellows(read("--visit-column=''"))[0] == [1, 3]
    write_table(EYES | {"view": second_pair})
    assert fellows(read())[0] == [1, 3]
    assert fellows(read("--unit eye"))[1] == [0, 2]


def test_eyes_seen_on_different_days_or_alone_have_no_fellow():
    pairs = EYES | {"patient": lambda i: "alone" if i == 23 else f"P{i // 2}"}
    write_table(pairs | {"date": lambda i: "2021-06-01" if i == 1 else "2020-06-01"})
    assert fellows(read()) == {row: [] if row in (0, 1, 22, 23) else [row ^ 1] for row in range(24)}


def test_class_folders_give_patients_and_eyes_by_their_names():
    touch(f"d/{(patient + side) % 3}/{patient}_{eye}.png" for patient in range(6) for side, eye in enumerate("LR"))
    assert sorted(read("--unit patient", "d").labels()) == [1, 1, 2, 2, 2, 2]
    assert all(fellow_rows(read(source="d").examples))


def test_a_split_column_of_other_words_and_a_pair_of_data_sets():
    write_table(EYES | {"part": lambda i: "ab"[i >= 16]})
    spec = Dataset(source="t.csv", unit="eye", split_column="part", split_map={"A": "train", "b": "test"})
    cohort = read_cohort(spec)
    assert [example.split for example in cohort.examples] == ["train"] * 8 + ["test"] * 4
    with pytest.raises(InputError, match=r"row 18.*split_map"):
        read_cohort(spec.model_copy(update={"split_map": {"a": "train"}}))

    pair = Dataset(train_on="x", test_on="y")
    assert crossed(pair, cohort, cohort).unit == "eye"
    with pytest.raises(InputError, match="the same one"):
        crossed(pair, cohort, read_cohort(spec.model_copy(update={"unit": "image"})))
