"""A patient's images are kept together, or the user is asked. Each offered flag must work as it is printed."""

import random
from pathlib import Path

import openpyxl
import pytest
from table_files import COUNT, groups, offers, read, refusal, touch, write_table

from uwfmil.cohort.audit import audit_table
from uwfmil.cohort.listing import read_listing
from uwfmil.cohort.reading import read_any_listing
from uwfmil.cohort.settings import Dataset

PAIRS = [[i, i + 1] for i in range(0, COUNT, 2)]
SINGLES = [[i] for i in range(COUNT)]


@pytest.mark.parametrize(
    "column",
    ["MRN", "PatientID", "patient-no.", "Subject", "subj_id", "Hospital No.", "NHS number", "Pt ID", "id_paciente"],
)
def test_a_column_that_can_only_be_the_patient_is_used(column):
    write_table({column: lambda i: 700 + i // 2, "patient age": lambda i: 50 + i // 4})
    assert groups(read()) == PAIRS
    assert groups(read(*offers(read().notes[0]))) == SINGLES


def test_no_fold_parts_a_patient_that_was_found():
    write_table({"MRN": lambda i: i // 2})
    cohort = read()
    for fold in audit_table(cohort).folds:
        assert all(row ^ 1 in rows for rows in fold.values() for row in rows)


@pytest.mark.parametrize(
    ("column", "cell"),
    [("ID", "{}"), ("case no", "{}"), ("StudyID", "S{}"), ("who", "{}"), ("x", "AB-{}"), ("Patient name", "Jo{}")],
)
def test_a_column_that_may_be_the_patient_is_asked_about(column, cell):
    write_table({column: lambda i: cell.format(i // 2), "site": lambda i: i % 2})
    use, ignore = offers(refusal())
    assert (groups(read(use)), groups(read(ignore))) == (PAIRS, SINGLES)


def test_two_patient_columns_are_asked_about_only_if_they_disagree():
    write_table({"MRN": lambda i: i // 2, "subject": lambda i: f"s{i // 2}"})
    assert groups(read()) == PAIRS
    write_table({"MRN": lambda i: i // 2, "subject": lambda i: f"s{i // 4}"})
    assert len(groups(read(offers(refusal())[0]))) == 6


def test_measurements_dates_and_sites_are_no_patients():
    thickness = random.Random(0).choices(range(520, 540), k=COUNT)
    columns = {
        "cct": thickness.__getitem__,
        "exam": lambda i: f"2024-01-{1 + i // 2:02}",
        "length": lambda i: f"23.{i // 2}",
        "site id": lambda i: i // 4,
        "case": lambda i: ("case", "control")[i % 2],
        "fellow eye grade": lambda i: (i ^ 1) % 5,
        "ID": str,
    }
    write_table(columns | {"image": lambda i: f"{i}.png"})
    assert (groups(read()), read().notes) == (SINGLES, [])


@pytest.mark.parametrize(
    "columns",
    [
        {"Fellow Eye ID": lambda i: f"e{i ^ 1:02}"},
        {"other_eye": lambda i: f"C:\\scans\\E{i ^ 1:02}.PNG"},
        {"contralateral image": lambda i: "" if i % 2 else f"e{i + 1:02}.png"},
        {"Eye ID": lambda i: 100 + i, "FellowEyeID": lambda i: f"{100 + (i ^ 1)}.0"},
    ],
)
def test_a_column_of_fellow_eyes_makes_patients(columns):
    write_table(columns)
    assert groups(read()) == PAIRS


def test_fellow_eyes_join_the_eyes_that_were_given_as_patients():
    write_table({"eye id": lambda i: i // 2, "fellow eye id": lambda i: i // 2 ^ 1})
    fours = [[*range(i, i + 4)] for i in range(0, COUNT, 4)]
    assert groups(read()) == groups(read("--patient-column 'eye id'")) == fours


def test_fellow_eyes_that_cannot_be_found_are_asked_about():
    write_table({"fellow eye id": lambda i: f"elsewhere{i}"})
    assert groups(read(*offers(refusal()))) == SINGLES


@pytest.mark.parametrize("blank", ["", "NA", "not recorded"])
def test_rows_with_no_patient_id_need_leave(blank):
    write_table({"patient": lambda i: f"p{i // 2}" if i >= 20 else blank})
    assert "20 of 24 rows have no id" in refusal()
    assert groups(read(*offers(refusal()))) == SINGLES[:20] + PAIRS[10:]


@pytest.mark.parametrize("second", ["P-11", "p 11", "P11.", "Ｐ１１", "'P11"])
def test_one_patient_spelt_two_ways(second):
    write_table({"patient": lambda i: second if i == 23 else f"P{i // 2}"})
    assert "row 25: this patient is also written another way, in row 24" in refusal()


def test_ids_that_merely_look_alike_are_two_patients():
    ids = ["1-23", "12-3", "123", "-1", "1", "01", "1.5", "15", "1.1", "1.10", "A1", "1A"]
    write_table({"patient": lambda i: ids[i // 2]})
    assert groups(read()) == PAIRS


def test_predicting_needs_no_answer():
    write_table({"MRN": lambda i: i // 2 if i < 20 else ""})
    assert len({entry.patient for entry in read_listing(Dataset(source="t.csv"), labelled=False).entries}) == 14
    write_table({"who": lambda i: i // 2})
    assert "--patient-column who" in read_listing(Dataset(source="t.csv"), labelled=False).notes[0]


@pytest.mark.parametrize(
    ("name", "eyes"),
    [
        ("{p}_{e}.png", ("left", "right")),
        ("img/{p}-{e}-2.png", ("OD", "OS")),
        ("P{p}{e}.png", "LR"),
        ("{e}_{p}.png", "lr"),
        ("scan_{e}_{p}.png", ("OD", "OS")),
        ("Patient {p}/{e}.png", "ab"),
    ],
)
def test_names_that_plainly_give_the_patient_are_used(name, eyes):
    write_table({"image": lambda i: name.format(p=i // 2, e=eyes[i % 2]) if i < 23 else "odd.png"})
    assert groups(read()) == PAIRS[:11] + SINGLES[22:]
    assert groups(read(*offers(read().notes[0]))) == SINGLES


def test_a_measurement_that_repeats_casts_no_doubt_on_the_names_but_an_id_does():
    names = {"image": lambda i: f"{i // 2}_{'LR'[i % 2]}.png"}
    write_table(names | {"hba1c": lambda i: 40 + i // 4})
    assert groups(read()) == PAIRS
    write_table(names | {"record": lambda i: 40 + i // 4})
    assert len(groups(read(offers(refusal())[0]))) == 6


def test_names_that_are_not_read_for_patients_are_offered_as_a_pattern():
    write_table({"image": lambda i: f"{i // 2}_{'LR'[i % 2]}.png"})
    listing = read_any_listing(Dataset(source="t.csv"), labelled=False, patients_from_names=False)
    assert {entry.patient for entry in listing.entries} == {""}
    assert groups(read(*offers(listing.notes[0]))) == PAIRS


@pytest.mark.parametrize(
    ("name", "parts"),
    [
        ("p{p}/{e}.png", "ab"),
        ("x{p}_{e}.png", "12"),
        ("p{p}/{e}/scan.png", ("2019", "2020")),
        ("{p}{e}.png", "ab"),
        ("Smith_{letter}_{e}.png", "12"),
    ],
)
def test_paths_that_may_give_the_patient_are_asked_about(name, parts):
    write_table({"image": lambda i: name.format(p=i // 2, letter="ABCDEFGHIJKM"[i // 2], e=parts[i % 2])})
    use, ignore = offers(refusal())
    assert (groups(read(use)), groups(read(ignore))) == (PAIRS, SINGLES)


def test_a_visit_in_the_name_is_not_taken_for_a_patient():
    write_table({"image": lambda i: f"p{i // 4}_v{i // 2 % 2}_{'LR'[i % 2]}.png"})
    assert len(groups(read(offers(refusal())[0]))) == 6


@pytest.mark.parametrize("name", ["{c}/{i}.png", "{c}/{c}_{i}.png", "{c}/image ({i}).png", "{c}/IMG_{i:04}.png"])
@pytest.mark.parametrize("classes", [("dr", "normal"), ("amd", "dr", "rd", "rp", "rvo")])
def test_numbered_files_in_class_folders_are_no_patients(name, classes):
    touch("d/" + name.format(c=label, i=i) for label in classes for i in range(8))
    cohort = read(source="d")
    assert (len(cohort.examples), cohort.patients(range(16)), cohort.notes) == (8 * len(classes), set(), [])


@pytest.mark.parametrize(
    "cell",
    [
        lambda i: f"{310_500_000_000 + i // 2 * 400_000:.5E}",
        lambda i: f"3,1{i // 2:02}E+11",
        lambda i: 310_500_000_000 + i // 2 * 1_000_000,
        lambda i: f"11010119900307{i // 4}000",
    ],
)
@pytest.mark.parametrize("column", ["patient", "MRN"])
def test_ids_that_have_lost_digits_are_refused(cell, column):
    write_table({column: cell})
    assert "lost digits" in refusal()


@pytest.mark.parametrize(
    "cell", [lambda i: 310_500_000_000 + i // 2, lambda i: f"{i // 2:.6e}", lambda i: f"{i // 2}E5"]
)
def test_ids_that_are_whole_are_read(cell):
    write_table({"patient": cell})
    assert groups(read()) == PAIRS


def test_a_workbooks_number_keeps_15_digits():
    def save(first_id):
        book = openpyxl.Workbook()
        book.active.append(["image", "label", "patient"])
        for i in range(COUNT):
            book.active.append([f"e{i:02}.png", i // 2 % 2, first_id + i // 2])
        book.save("t.xlsx")

    write_table({})
    save(10**14)
    assert groups(read(source="t.xlsx")) == PAIRS
    save(11 * 10**16)
    assert "lost digits" in refusal(source="t.xlsx")


def test_image_ids_are_found_without_their_zeros_but_not_without_their_digits():
    touch(["007.png", "012.png", "310512345678.png"])
    Path("t.csv").write_text("image,label\n7,0\n12.0,1\n")
    assert [Path(example.image.path).name for example in read().examples] == ["007.png", "012.png"]
    Path("t.csv").write_text("image,label\n7,0\n12,1\n3.10512E+11,1\n")
    assert "row 4: image has ids such as 3.10512E+11" in refusal("--allow missing")


@pytest.mark.parametrize(
    "column",
    [
        "site_patient_id",
        "VA patient no",
        "hospital record no",
        "source_id",
        "source subject",
        "subject_label",
        "Clinic No",
        "chart",
        "HN",
        "infant",
        "姓名",
        "pair",
    ],
)
def test_an_id_under_a_less_usual_name_is_asked_about(column):
    write_table({column: lambda i: 101 + i % 8})
    assert groups(read(offers(refusal())[0])) == [[i, i + 8, i + 16] for i in range(8)]


def test_ids_that_pandas_wrote_as_floats_are_asked_about():
    write_table({"who": lambda i: f"{i // 2}.0"})
    assert groups(read(offers(refusal())[0])) == PAIRS


def test_two_patients_among_many_rows_with_no_id_are_asked_about():
    write_table({"MRN": lambda i: i // 2 if i >= 20 else ""})
    flags = offers(refusal())[0]
    assert groups(read(f"{flags} {offers(refusal(flags))[0]}")) == SINGLES[:20] + PAIRS[10:]


@pytest.mark.parametrize("placeholder", [0, -1, 9999, "None", "anonymous", "########"])
def test_a_placeholder_on_most_rows_is_not_one_patient(placeholder):
    write_table({"patient": lambda i: 100 + i // 2 if i >= 20 else placeholder})
    assert groups(read(*offers(refusal()))) == SINGLES[:20] + PAIRS[10:]


def test_patient_0_may_have_the_most_images():
    write_table({"patient": lambda i: max(0, i // 2 - 2)})
    assert groups(read()) == [[*range(6)], *PAIRS[3:]]


def test_a_patient_column_with_no_ids_is_named():
    write_table({"patient": lambda i: ""})
    assert "holds no ids" in read().notes[0]


@pytest.mark.parametrize("cell", [lambda i: "3.105E+11", lambda i: f"{3 + i // 12}e+11"])
@pytest.mark.parametrize("column", ["MRN", "case_id"])
def test_ids_rounded_to_one_or_two_values_are_refused(column, cell):
    write_table({column: cell})
    assert column in refusal()
    assert "lost digits" in refusal(f"--patient-column {column}")


@pytest.mark.parametrize("column", ["mate", "linked image", "contra_eye", "Partnerauge"])
def test_a_column_of_any_name_can_hold_fellow_eyes(column):
    write_table({column: lambda i: f"e{i ^ 1:02}"})
    assert groups(read()) == PAIRS


def test_masks_and_counters_are_no_fellow_eyes():
    write_table({"image": lambda i: f"{i}.png", "mask": lambda i: f"masks/{i}.png", "rank": lambda i: COUNT - 1 - i})
    assert groups(read()) == SINGLES


def test_the_usual_columns_of_a_clinics_table_raise_no_question():
    columns = {
        "hospital_id": lambda i: i % 5,
        "annotator_id": lambda i: i % 6,
        "scanner": lambda i: f"CR{i % 6}",
        "Visit": lambda i: f"V{i % 4}",
        "icd_code": lambda i: f"H35.{i % 8}",
        "disease name": lambda i: "ABCDE"[i % 5],
        "number of lesions": lambda i: i % 9,
        "steroid": lambda i: i % 5,
        "acquired": lambda i: 20240101 + i // 2,
        "exam": lambda i: f"{1 + i // 2}-Jan-2024",
    }
    write_table(columns)
    assert (groups(read()), read().notes) == (SINGLES, [])


@pytest.mark.parametrize(
    "name",
    [
        lambda i: f"{20051020 + i // 4}_{43808 + i}_0100_PP.png",
        lambda i: f"IMG_{20240101 + i // 4}_{93000 + i}.jpg",
        lambda i: f"2024-01-{10 + i // 4}/{i}.png",
        lambda i: f"site{i % 4}/{i}.png",
        lambda i: f"batch_{i // 6}_{i}.png",
        lambda i: f"{('topcon', 'canon', 'optos', 'zeiss')[i % 4]}_{i}.png",
    ],
)
def test_days_and_sites_in_the_paths_are_no_patients(name):
    write_table({"image": name})
    assert (groups(read()), read().notes) == (SINGLES, [])


def test_classes_that_number_their_files_afresh_are_no_patients():
    touch(f"d/{label}/{i}_{label}.png" for label in ("DR", "No_DR") for i in range(8))
    assert read(source="d").patients(range(16)) == set()
    touch(["d/DR/40_DR.png"])
    assert "--patient-pattern" in refusal(source="d")


@pytest.mark.parametrize(
    ("name", "parts"),
    [("{e}/{p}.png", ("left", "right")), ("p{p}v{e}.png", "12"), ("P{p}.{e}.png", "12"), ("site1-p{p}/{e}.png", "ab")],
)
def test_more_paths_that_may_give_the_patient(name, parts):
    write_table({"image": lambda i: name.format(p=i // 2, e=parts[i % 2])})
    assert groups(read(offers(refusal())[0])) == PAIRS
