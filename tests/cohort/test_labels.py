"""Labels mean what their writer meant, or the user is asked. Each offered flag must work as it is printed."""

import pytest
from table_files import COUNT, offers, read, refusal, write_table

from uwfmil.targets.labels import Cells
from uwfmil.targets.registry import target_of


def write_labels(*labels):
    write_table({"label": lambda i: labels[i % len(labels)]})


def tally(cohort):
    return cohort.target.tally(cohort.labels())


@pytest.mark.parametrize(
    ("negative", "positive"),
    [
        *[("0", "1"), ("0", "4"), ("-1", "1"), ("no", "yes"), ("false", "true"), ("F", "T"), ("-", "+"), ("R0", "R1")],
        *[("normal", "glaucoma"), ("Healthy", "AMD"), ("No_DR", "DR"), ("NoDR", "DR"), ("control", "case")],
        *[("non-referable", "Referable"), ("NRG", "RG"), ("normal", "abnormal"), ("without DME", "DME")],
        *[("Normal Fundus", "Cataract"), ("negative", "disease"), ("healthy", "diseased"), ("healthy", "not healthy")],
        *[("healthy", "normal tension glaucoma"), ("1_normal", "0_amd"), ("DME-", "DME+"), ("other", "referable")],
        *[("DR without DME", "DR with DME"), ("mild", "severe"), ("inactive", "active"), ("benign", "malignant")],
        *[("osteoma", "melanoma"), ("Choroidal Osteoma (CO)", "Uveal Melanoma (UM)"), ("naevus", "melanoma")],
        *[("NL", "DR"), ("ctrl", "AMD"), ("否", "是"), ("benign", "melanoma")],
    ],
)
def test_the_negative_class_is_known_by_its_name(negative, positive):
    assert target_of(Cells([positive, negative], [], "t"), None).classes == [negative, positive]


@pytest.mark.parametrize(
    "names",
    [
        *[("AMD", "PCV"), ("F", "M"), ("1", "2"), ("gradable", "ungradable"), ("benign", "normal")],
        *[("normal tension glaucoma", "open angle glaucoma"), ("lymphoma", "melanoma"), ("a, it's", "b c")],
        *[("benign", "no tumour"), ("benign", "healthy eye"), ("high vision", "low vision")],
    ],
)
def test_otherwise_the_user_is_asked(names):
    write_labels(*names)
    for flags in ("", "--task binary"):
        assert [read(offer).classes for offer in offers(refusal(flags))] == [list(names), list(names[::-1])]


def test_one_of_several_targets_is_asked_about_alone():
    write_table({"kind": lambda i: ("AMD", "PCV")[i % 2], "dr": lambda i: ("no", "yes", "Yes.")[i % 3]})
    flags = "--target kind --target dr"
    flags += " " + offers(refusal(flags))[1]
    flags += " " + offers(refusal(flags))[0]
    targets = read(flags).by_target
    assert (targets["kind"].classes, tally(targets["dr"])) == (["PCV", "AMD"], {"no": 8, "yes": 16})


@pytest.mark.parametrize(
    "labels",
    [
        *[(0, 1, -1), (0, 1, "−1.0"), (0, 1, -9), ("no", "yes", "not provided"), ("no", "yes", "Not_Graded")],
        *[("no", "yes", "maybe"), ("no", "yes", "None"), ("normal", "DR", "Ungradable"), ("normal", "DR", "TBD")],
        *[("normal", "DR", "no label"), ("normal", "DR", "poor quality"), ("normal", "DR", -1)],
        *[("normal", "DR", other) for other in ("not yet graded", "awaiting grading", "don't know", "9 - unknown")],
        *[("normal", "DR", other) for other in ("not tested", "inconclusive", "ungradable image", "None", 99)],
    ],
)
def test_a_value_that_is_no_class_is_dropped_or_kept_as_the_user_says(labels):
    write_labels(*labels)
    drop, keep = offers(refusal())
    assert tally(read(drop)) == {str(labels[0]): 8, str(labels[1]): 8}
    assert list(tally(read(keep)).values()) == [8, 8, 8]


@pytest.mark.parametrize("marker", ["NA", "n/a", "#N/A", "NaN", "?", "-", "null"])
def test_a_missing_label_is_no_class_unless_asked(marker):
    write_labels("no", "yes", marker)
    drop, keep = offers(refusal())
    assert (tally(read(drop)), tally(read(keep))) == ({"no": 8, "yes": 8}, {"no": 8, "yes": 8, marker: 8})


@pytest.mark.parametrize("joined", ["DR;DME", "DR|DME", "DR, DME", "DME + DR", "['DR', 'DME']"])
def test_joined_labels_are_no_class(joined):
    write_labels("DR", "DME", joined, "none")
    assert "pass --task multilabel to predict each, or --task multiclass" in refusal()
    assert tally(read("--task multilabel")) == {"DME": 12, "DR": 12}
    assert list(tally(read("--task multiclass")).values()) == [6] * 4


def test_a_sixth_grade_is_asked_about():
    write_labels(*range(6))
    assert "5 often means ungradable" in refusal()
    assert [read(offer).classes for offer in offers(refusal())] == [list("01234"), list("012345")]
    for scale in (range(5), range(1, 6), range(8)):
        write_labels(*scale)
        assert read().classes == list(map(str, scale))


@pytest.mark.parametrize("code", [-1, -999, 999])
def test_a_code_among_measurements_is_asked_about(code):
    write_table({"age": lambda i: 40 + i if i else code})
    drop, keep = offers(refusal("--target age"))
    assert read(f"--target age {drop}").labels() == list(range(41, 64))
    assert read(f"--target age {keep}").labels()[0] == code


def test_measurements_can_be_negative():
    write_table({"sphere": lambda i: i - 9})
    assert read("--target sphere").labels() == list(range(-9, COUNT - 9))


def test_fractions_are_no_unordered_classes():
    write_labels(0.1, 0.5, 0.8)
    assert read(offers(refusal())[-1]).task == "regression"


@pytest.mark.parametrize(
    ("first", "second"),
    [
        *[("normal", "normal."), ("no DR", "No_DR"), ("non-referable", "nonreferable"), ("normal", "Normal (?)")],
        *[("normal", "nromal"), ("control", "controls"), ("normal", "healthy"), ("no", "N"), ("no oedema", "no edema")],
        *[("normal", "normal fundus"), ("normal", "N"), ("no DR", "non-DR"), ("DR", "diabetic retinopathy")],
        *[("wet AMD", "AMD (wet)"), ("hole", "holes"), ("grade 1", "grade 01")],
    ],
)
def test_one_class_spelt_twice(first, second):
    write_labels(first, "glaucoma", first, second)
    join, keep = offers(refusal())
    assert sorted(tally(read(f"{join} --classes '{first},glaucoma'")).values()) == [6, 18]
    assert sorted(tally(read(keep)).values()) == [6, 6, 12]


@pytest.mark.parametrize(
    "names",
    [
        *[("NPDR", "PDR", "none"), ("stage I", "stage II", "stage III"), ("type A", "type B", "typeC")],
        *[("typical", "atypical", "other"), ("microaneurysm", "macroaneurysm", "other"), ("A", "A+", "A-")],
        *[("1-2", "12+", "<12"), ("BRVO", "CRVO", "normal"), ("glaucoma", "glaucoma suspect", "no glaucoma")],
        *[
            ("DR without DME", "DME without DR", "both"),
            ("good", "usable", "reject"),
            ("class 0", "class 1", "class 2"),
        ],
        *[("正常", "轻度病变", "重度病变"), ("case", "control", "suspect"), ("N", "D", "G")],
    ],
)
def test_classes_that_merely_look_alike_are_read(names):
    write_labels(*names)
    assert tally(read()) == dict.fromkeys(names, 8)


def test_a_finding_spelt_twice():
    write_labels("drusen;tumour", "tumor", "drusen")
    assert "'tumour' and 'tumor'" in refusal("--task multilabel")


def by_eye(i):
    return i // 4 % 2 if i % 2 else i // 2 % 2


def test_a_grade_in_the_eyes_own_column():
    sides = {"left grade": lambda i: "" if i % 2 else by_eye(i), "right grade": lambda i: by_eye(i) if i % 2 else ""}
    write_table({"label": None, **sides})
    cohort = read(*offers(refusal()))
    assert cohort.labels() == [by_eye(i) for i in range(COUNT)]
    assert [example.covariates["eye"] for example in cohort.examples] == ["left", "right"] * 12


def test_with_both_eyes_grades_on_each_row_the_eye_column_chooses():
    sides = {"DR_OS": lambda i: by_eye(i & ~1), "DR_OD": lambda i: by_eye(i | 1)}
    write_table({"label": None, **sides, "side": lambda i: ("left_eye", "OD")[i % 2]})
    assert "row 4: DR_{eye} differs between the eyes" in refusal("--target DR_{eye}")
    assert read("--target DR_{eye} --eye-column side").labels() == [by_eye(i) for i in range(COUNT)]


@pytest.mark.parametrize("filler", ["NA", "-", "nan"])
def test_the_other_eyes_column_can_hold_a_mark_for_no_value(filler):
    left = {"left grade": lambda i: filler if i % 2 else by_eye(i)}
    right = {"right grade": lambda i: by_eye(i) if i % 2 else filler}
    write_table({"label": None} | left | right)
    assert read(*offers(refusal())).labels() == [by_eye(i) for i in range(COUNT)]


@pytest.mark.parametrize(
    "sign", [{"Laterality": lambda i: "LR"[i % 2]}, {"image": lambda i: f"{i // 2:02}_{('left', 'right')[i % 2]}.png"}]
)
def test_a_laterality_column_or_the_files_name_chooses_between_the_eyes_grades(sign):
    write_table({"label": None, "DR_OS": lambda i: by_eye(i & ~1), "DR_OD": lambda i: by_eye(i | 1), **sign})
    assert read("--target DR_{eye}").labels() == [by_eye(i) for i in range(COUNT)]


def test_labels_that_an_encoding_has_garbled_are_refused():
    write_labels("normal", "病变".encode("gbk").decode(errors="replace"))
    assert "wrong encoding" in refusal()
