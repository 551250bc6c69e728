"""`predict` scores a model against the labels that it was trained on, or says why it cannot."""

from pathlib import Path

import pytest

from uwfmil.cohort.cohort import Cohort
from uwfmil.cohort.crossing import crossed
from uwfmil.cohort.reading import read_cohort
from uwfmil.cohort.settings import Dataset
from uwfmil.core.spreadsheet import write_csv
from uwfmil.mil.saved.label_source import LabelSource, label_source_of
from uwfmil.targets.registry import TARGETS
from uwfmil.workflows.predict.inputs import find_truth, list_inputs

LABEL = ["no", "no", "yes", "yes"]
DME = ["no", "yes", "no", "yes"]
YES_OR_NO = TARGETS["binary"](["no", "yes"])
GRADES_TO_BINARY = {"1": "0", "2": "1", "3": "1"}


def table(name="t.csv", **columns):
    if "left_image" not in columns:
        columns = {"image": [f"{number}.png" for number in range(4)], **columns}
    rows = [dict(zip(columns, cells, strict=True)) for cells in zip(*columns.values(), strict=True)]
    for cell in (cell for row in rows for cell in row.values() if cell.endswith(".png")):
        Path(cell).touch()
    write_csv(Path(name), list(columns), rows)
    return name


def trained(source, target_name="", **settings):
    """The target, and the record of its labels, of a model trained on this data."""
    cohort = read_cohort(Dataset(source=source, **settings)).by_target[target_name]
    return cohort.target, label_source_of(cohort, target_name)


def scored_against(source, target, trained_on, **flags):
    """Each image's true label as the table would show it, and what the user is told."""
    spec = Dataset(source="", **flags)
    listing = list_inputs([Path(source)], spec, trained_on, [])
    truth = find_truth(listing, spec, target, trained_on)
    shown = {index: target.cell(label) for index, label in truth.labels.items()}
    return [shown.get(index) for index in range(len(listing.entries))], truth.note


@pytest.mark.parametrize(
    ("target_name", "settings"),
    [
        ("", {"label_column": "DME"}),
        ("", {"label_column": "dme"}),
        ("", {"targets": ["DME"]}),
        ("", {"targets": {"oedema": {"columns": ["DME"]}}}),
        ("DME", {"targets": ["label", "DME"]}),
    ],
)
def test_the_models_own_column_is_used_however_it_was_named(target_name, settings):
    model = trained(table(label=LABEL, DME=DME), target_name, **settings)
    assert scored_against("t.csv", *model)[0] == DME
    assert scored_against("t.csv", *model, label_column="label")[0] == LABEL

    labels, note = scored_against(table("other.csv", label=LABEL), *model)
    assert labels == [None] * 4
    assert "nothing is scored" in note and "--label-column" in note
    assert scored_against(table("bare.csv"), *model) == ([None] * 4, "")


def test_a_model_trained_on_label_ignores_the_other_columns():
    assert scored_against("t.csv", *trained(table(label=LABEL, DME=DME)))[0] == LABEL


def test_a_column_for_each_eye():
    eyes = {"left_image": ["a.png", "c.png"], "right_image": ["b.png", "d.png"]}
    source = table(**eyes, label=["no", "yes"], left_DME=["no", "no"], right_DME=["yes", "yes"])
    model = trained(source, image_column="{eye}_image", label_column="{eye}_DME")
    assert scored_against(source, *model, image_column="{eye}_image")[0] == DME


def test_a_preset_names_its_column_and_its_map():
    names = ["tr0.png", "tr1.png", "ts2.png", "ts3.png"]
    source = table("UWF.csv", image=names, grade=list("0314"), label=list("2222"))
    assert scored_against(source, *trained(source, preset="mmrdr"))[0] == list("0314")


def test_several_columns_of_findings_are_all_needed():
    source = table(a=["1", "", "1", ""], b=["", "1", "1", ""], label=["b", "a", "a", "a"])
    model = trained(source, targets=["a", "b"], task="multilabel", map={"": "0"})
    assert scored_against(source, *model)[0] == ["a", "b", "a;b", "(none)"]
    labels, note = scored_against(table("half.csv", a=list("1010"), label=["b", "a", "a", "a"]), *model)
    assert labels == [None] * 4 and "trained on b," in note


def test_the_map_and_drop_of_training_are_applied_again():
    model = trained(table(grade=list("0129")), label_column="grade", map=GRADES_TO_BINARY, drop=["9"])
    labels, note = scored_against("t.csv", *model)
    assert labels == ["0", "0", "1", None]
    assert "--map 1=0" in note and "--drop 9" in note

    # Another column needs all of that map or none of it, and the user's own comes first.
    source = table("other.csv", grade=["0", "1", "R2", "1"], level=list("0123"), refer=list("0101"))
    assert scored_against(source, *model, label_column="level")[0] == list("0011")
    assert scored_against(source, *model, label_column="refer")[0] == list("0101")
    assert scored_against(source, *model, map={"R2": "1"})[0] == list("0111")


@pytest.mark.parametrize("trained_on", [None, LabelSource()], ids=["no record", "class folders"])
def test_a_model_that_names_no_column_is_scored_only_where_one_column_can_be_meant(trained_on):
    labels, note = scored_against(table(label=LABEL, copy=LABEL, age=list("5678")), YES_OR_NO, trained_on)
    assert labels == LABEL and "the column label" in note

    labels, note = scored_against(table(label=LABEL, DME=DME), YES_OR_NO, trained_on)
    assert labels == [None] * 4 and "DME" in note
    assert scored_against("t.csv", YES_OR_NO, trained_on, label_column="DME")[0] == DME


def test_class_folders_are_mapped_as_in_training():
    for grade in "0123":
        Path("data", grade).mkdir(parents=True)
        Path("data", grade, f"eye{grade}.png").touch()
    assert scored_against("data", *trained("data", map=GRADES_TO_BINARY))[0] == list("0011")


def test_a_model_that_was_tested_on_another_data_set_keeps_its_training_sets_column_and_map():
    grades = ["0", "2", "1", "3"]
    spec = Dataset(source=table(label=["0", "0", "1", "1"], dr=grades), label_column="dr", map=GRADES_TO_BINARY)
    paired = crossed(Dataset(train_on="a", test_on="b"), read_cohort(spec), read_cohort(spec))
    stored = Cohort.from_json(paired.to_json())
    assert scored_against("t.csv", stored.target, label_source_of(stored, ""))[0] == ["0", "1", "0", "1"]
