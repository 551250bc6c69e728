"""Tables and folders as they are published. Each hint must work as it is printed."""

import json
import shlex
from pathlib import Path

import pytest
from PIL import Image
from support import noise, uwfmil

from uwfmil.cohort.audit import audit_table
from uwfmil.cohort.crossing import crossed
from uwfmil.cohort.presets import with_defaults
from uwfmil.cohort.reading import read_cohort
from uwfmil.cohort.settings import Dataset
from uwfmil.core.config import parse_assignments
from uwfmil.core.errors import InputError
from uwfmil.targets.regression import number_in
from uwfmil.workflows.sweep.study_file import load_study

COUNT = 24
NAMES = [f"e{i:02}.png" for i in range(COUNT)]


def images(names):
    for seed, name in enumerate(names):
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(noise(16, 16, seed=seed) // 2 + 40).resize((48, 48)).save(name)


def table(header, row, names=NAMES, encoding="utf-8"):
    images(names)
    Path("t.csv").write_text("\n".join([*filter(None, [header]), *map(row, range(COUNT))]) + "\n", encoding)


def check(*flags, source="t.csv"):
    return json.loads(uwfmil("check", source, "--json", "--folds=2", "--set=images.size=224", *flags).out)


def refusal(*flags):
    return uwfmil("check", "t.csv", "--json", "--folds=2", *flags, expect=2).err.strip()


def hint(text, after):
    """The flags that follow these words."""
    return shlex.split(text.partition(after)[2].partition(" or keep")[0].partition(" to predict")[0])


def note(found, word):
    (text,) = [text for text in found["notes"] if word in text]
    return text


def test_check_says_which_class_is_positive_and_how_to_change_it():
    table("image,label", lambda i: f"{NAMES[i]},{'normal' if i % 3 else 'open angle glaucoma'}")
    said = uwfmil("check", "t.csv", "--folds=2").out
    assert "open angle glaucoma is the positive class" in said
    assert "normal is the positive class" in check(*hint(check()["advice"], "pass "))["summary"]


@pytest.mark.parametrize(
    ("column", "train", "test"),
    [("set", "train", "test"), ("Partition", "Training_Set", "Test Set"), ("is_test", "0", "1"), ("x", "trn", "eval")],
)
def test_a_split_column_under_any_name(column, train, test):
    table(f"image,label,{column}", lambda i: f"{NAMES[i]},{i % 2},{test if i > 17 else train}")
    found = check()
    assert [size["test"] for size in found["sizes"]] == [6]
    assert len(check(*hint(note(found, "taken as the split"), "pass "))["folds"]) == 2


def test_two_splits_must_be_chosen_between_and_an_unread_one_is_named():
    table(
        "image,label,a,b",
        lambda i: f"{NAMES[i]},{i % 2},{'test' if i > 17 else 'train'},{'test' if i < 4 else 'train'}",
    )
    assert check(*hint(refusal(), "as in "))["sizes"][0]["test"] == 6
    table("image,label,subset", lambda i: f"{NAMES[i]},{i % 2},{i % 3}")
    assert "subset is not used" in note(check(), "split")


@pytest.mark.parametrize(
    "layout", ["{split}_Set/{label}/{name}", "data/1. {split} images/{label}/{name}", "{label}/{split}/{name}"]
)
def test_split_folders(layout):
    splits = ["Training"] * 14 + ["Evaluation"] * 4 + ["Test"] * 6
    paths = [layout.format(split=s, label=("DR", "Normal")[i % 2], name=NAMES[i]) for i, s in enumerate(splits)]
    table("image,label", lambda i: f"{paths[i]},{i % 2}", paths)
    by_folder, by_table = check(source="."), check()
    assert list(by_folder["classes"]) == ["Normal", "DR"]
    assert by_folder["sizes"] == by_table["sizes"] == [{"train": 14, "val": 4, "test": 6}]


@pytest.mark.parametrize("column", ["fold", "kfold", "CV Fold"])
def test_given_folds(column):
    table(f"image,label,{column}", lambda i: f"{NAMES[i]},{i % 2},{8 + i // 6}")
    cohort = read_cohort(Dataset(source="t.csv"))
    assert [fold["test"] for fold in audit_table(cohort).folds] == [[*range(n, n + 6)] for n in range(0, 24, 6)]
    assert "4 given folds" in check()["split"]
    assert len(check(*hint(note(check(), "gives the folds"), "pass "))["folds"]) == 2


def test_given_folds_may_not_cut_a_patient():
    table("image,label,patient,part", lambda i: f"{NAMES[i]},{i % 2},{(i + 1) // 2},{'ABCD'[i // 6]}")
    assert "A patient is in two splits" in refusal("--fold-column=part")


def test_columns_of_flags_are_one_target():
    table("image,DR,Normal,age", lambda i: f"{NAMES[i]},{i % 2},{'' if i == 0 else int(i % 3 == 0)},{40 + i}")
    named, found = check("--task=multilabel", "--target=DR", "--target=Normal"), check("--task=multilabel")
    assert named["classes"] == found["classes"] == {"DR": 12, "Normal": 7}
    assert [row["image"] for row in found["rejected"]] == ["e00.png"]
    table("image,a,b", lambda i: f"{NAMES[i]},{i % 2 or ''},{int(i % 3 == 0)}")
    flags = ("--task=multilabel", "--target=a", "--target=b")
    assert check(*flags, *hint(refusal(*flags), "pass "))["classes"] == {"a": 12, "b": 8}


@pytest.mark.parametrize("flags", [(), ("--split-column=is_test",)])
def test_a_split_of_0_and_1_is_no_label(flags):
    table("image,DR,AMD,is_test,male", lambda i: f"{NAMES[i]},{i % 2},{int(i % 3 == 0)},{int(i >= 18)},{i // 2 % 2}")
    assert check("--task=multilabel", *flags)["classes"] == {"DR": 12, "AMD": 8}
    cohort = read_cohort(Dataset(source="t.csv", task="multilabel"))
    assert [example.split for example in cohort.examples] == ["train"] * 18 + ["test"] * 6


@pytest.mark.parametrize(
    ("cells", "labels"),
    [
        (["benign;drusen", "malignant", "N1;drusen", "Normal"], {"benign", "drusen", "malignant", "N1"}),
        (["diabetic retinopathy", "macular hole", "none"], {"diabetic retinopathy", "macular hole"}),
        (["diabetic retinopathy", "sickle retinopathy", "N"], {"diabetic retinopathy", "sickle retinopathy"}),
        (["DR DME", "DR", "none"], {"DR", "DME"}),
        (["MA HE", "HE EX", "EX MA"], {"MA", "HE", "EX"}),
    ],
)
def test_findings_are_neither_lost_nor_cut_apart(cells, labels):
    table("image,label", lambda i: f"{NAMES[i]},{cells[i % len(cells)]}")
    assert set(read_cohort(Dataset(source="t.csv", task="multilabel")).classes) == labels


def test_a_patient_marked_as_missing_is_not_one_person():
    table("image,label,patient", lambda i: f"{NAMES[i]},{i % 2},{'NA' if i > 15 else i // 2}")
    assert "row 18: NA names no patient" in refusal()
    table("image,label,patient", lambda i: f"{NAMES[i]},{i % 2},NA")
    assert not any(example.patient for example in read_cohort(Dataset(source="t.csv")).examples)


def test_ids_on_both_sides_of_an_external_test_are_asked_about():
    def cohort(first):
        table("image,label,patient", lambda i: f"{NAMES[i]},{i % 2},MRN{first + i // 2}")
        return read_cohort(Dataset(source="t.csv"))

    spec = Dataset(train_on="a", test_on="b")
    with pytest.raises(InputError, match="both have 3 patient ids"):
        crossed(spec, cohort(0), cohort(9))
    allowed = crossed(spec.model_copy(update={"allow": ["overlap"]}), cohort(0), cohort(9))
    assert len(allowed.patients(range(2 * COUNT))) == 24
    assert len(crossed(spec, cohort(0), cohort(12)).notes) == 1


def test_names_that_tell_nothing_get_no_warning():
    names = [f"class{i % 2}/image_{i}.png" for i in range(COUNT)]
    table("image,label,ID", lambda i: f"{names[i]},{i % 2},{i}", names)
    assert check()["notes"] == []


def test_one_file_under_two_patients():
    table("image,label,patient", lambda i: f"{'./' if i > 21 else ''}{NAMES[i % 22]},{i % 2},p{i}")
    assert "One file is listed under two patients (2 in all, first in rows 2, 24)" in refusal()


@pytest.mark.parametrize("header", ["left,right,left grade,right grade", "Left-Fundus,Right-Fundus,DR_OS,DR_OD"])
def test_a_row_for_each_patient(header):
    names = [f"{i}_{eye}.png" for i in range(COUNT) for eye in "ab"]
    table(f"ID,{header}", lambda i: f"{i},{i}_a.png,{f'{i}_b.png' if i else ''},{i % 2},{i // 2 % 2}", names)
    flags = hint(refusal(), "both eyes with ")
    assert (check(*flags)["images"], check(*flags)["patients"]) == (47, 24)
    examples = read_cohort(Dataset(source="t.csv", image_column=flags[1], label_column=flags[3])).examples
    found = {example.name: (example.label, example.covariates["eye"]) for example in examples}
    assert (found["1_a.png"], found["1_b.png"], found["2_b.png"]) == ((1, "left"), (0, "right"), (1, "right"))


@pytest.mark.parametrize("line", ["{} {}", "{},{}", "{}\t{}", "{1};{0}"])
def test_a_list_with_no_header(line):
    names = [f"my eye {name}" for name in NAMES]
    table("", lambda i: line.format(names[i], i % 2), names)
    assert check()["classes"] == {"0": 12, "1": 12}
    assert read_cohort(Dataset(source="t.csv")).examples[0].row == 1


def test_a_list_for_each_split_with_names_that_repeat():
    for split, count in (("train", 12), ("valid", 4), ("test", 6)):
        for number in range(count):
            Path(split).mkdir(exist_ok=True)
            Image.fromarray(noise(48, 48, seed=count * 100 + number)).save(f"{split}/{number}.png")
        Path(f"{split}.txt").write_text("".join(f"{number}.png {number % 2}\n" for number in range(count)))
    assert check(source=".")["sizes"] == [{"train": 12, "val": 4, "test": 6}]


def test_another_extension_is_named_and_every_row_is_never_offered_up():
    table("image,label", lambda i: f"e{i:02}.jpg,{i % 2}")
    assert "e00.png for e00.jpg" in (said := refusal()) and "--allow" not in said
    assert check(*hint(said, "pass "))["images"] == 24
    table("image,label", lambda i: f"gone{i}.jpg,{i % 2}")
    assert "--allow" not in refusal()


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16", "utf-8-sig"])
def test_text_as_excel_and_notepad_save_it(encoding):
    table("image,label", lambda i: f"{NAMES[i]},{('œdème', 'léger – €')[i % 2]}", encoding=encoding)
    study = '[datasets.d]\r\nsource = "t.csv"\r\nclasses = ["œdème", "léger – €"]\r\n'
    Path("s.toml").write_bytes(study.encode(encoding))
    assert list(check(source="s.toml")["classes"]) == ["œdème", "léger – €"]


def test_one_of_several_targets_is_changed_alone():
    table("image,DR,DME v1.2,age", lambda i: f"{NAMES[i]},{i % 3},{('no', 'yes')[i % 2] if i > 3 else ''},{40 + i}")
    flags = ("--target=DR", "--target=DME v1.2", "--target=age")
    before = check(*flags)["targets"]
    assert {name: (each["task"], each["images"]) for name, each in before.items()} == {
        "DR": ("graded", 24),
        "DME v1.2": ("binary", 20),
        "age": ("regression", 24),
    }
    after = check(*flags, *hint(before["DME v1.2"]["advice"], "pass "))["targets"]
    assert (list(after["DME v1.2"]["classes"]), list(after)) == (["yes", "no"], list(before))


def test_numbers_as_they_are_typed():
    assert [number_in(text) for text in ("12,5", "−3", "1e2", "０.5", "0,125")] == [12.5, -3, 100, 0.5, 0.125]
    assert [number_in(text) for text in ("1,000", "inf", "nan", "54 y", "1e999")] == [None] * 5
    table("image,label", lambda i: f"{NAMES[i]},{20 + 5 * i}")
    assert check(*hint(refusal().rstrip("."), "pass "))["task"] == "regression"


def test_what_is_given_adds_to_a_preset_and_a_study():
    spec = with_defaults(Dataset(source="", preset="deepdrid", allow=["missing"], drop=["9"], map={"1": "referable"}))
    assert (spec.allow, spec.drop) == (["overlap", "conflicts", "missing"], ["5", "9"])
    assert [spec.map[grade] for grade in "012"] == ["non-referable", "referable", "referable"]
    Path("s.toml").write_text('[datasets.d]\nsource = "t"\nallow = ["overlap"]\ntargets = ["a", "b"]')
    changes = parse_assignments(["head={width=8}", "head={epochs=2}", "datasets.d.targets.b.task=regression"])
    study, _ = load_study(Path("s.toml"), {"allow": ["missing"]}, changes)
    assert (study.head.width, study.head.epochs, study.datasets["d"].allow) == (8, 2, ["overlap", "missing"])
    assert [each.task for each in study.datasets["d"].targets.values()] == [None, "regression"]
