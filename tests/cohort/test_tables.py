"""Tables as people save them."""

import tempfile
from pathlib import Path

import numpy as np
import openpyxl
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import score

from uwfmil.cohort import tables
from uwfmil.cohort.reading import read_cohort
from uwfmil.cohort.settings import Dataset
from uwfmil.core.errors import InputError
from uwfmil.core.spreadsheet import guarded, read_csv, write_csv
from uwfmil.stats.metrics import Scored

ROWS = [("img/é.jpg", 0, "007", "train"), ("img/b.1.jpg", 1, "7", "val"), ("img/c.png", 2, "NA", "test")]
CLEAN = [("img/b.1", 1, "7", "val"), ("img/c", 2, "NA", "test"), ("img/é", 0, "007", "train")]


def touch(folder, *names):
    for name in names:
        Path(folder, name).parent.mkdir(parents=True, exist_ok=True)
        Path(folder, name).touch()


def read(text, files=(), **settings):
    touch(".", *files)
    Path("t.csv").write_bytes(text if isinstance(text, bytes) else text.encode())
    return read_cohort(Dataset(source="t.csv", **settings))


def meaning(cohort):
    return [(example.order, example.label, example.patient, example.split) for example in cohort.examples]


@given(
    separator=st.sampled_from(",;\t|"),
    start=st.sampled_from(["", "\ufeff", "DR cohort, 2024\n\n", "sep=;\n"]),
    ending=st.sampled_from(["\n", "\r\n", "\r", "\n\n"]),
    header=st.sampled_from([str, str.upper, lambda name: f" {name.title()} "]),
    grade=st.sampled_from(["{}", "{}.0", '"{},0"', " {} ", "{}.000e+00"]),
    path=st.sampled_from(
        [
            str,
            str.upper,
            lambda name: name.replace("/", "\\"),
            lambda name: "C:\\Users\\x\\" + name.replace("/", "\\"),
            lambda name: name.removeprefix("img/"),
            lambda name: name.rpartition(".")[0],
            lambda name: "./" + name.replace("é", "e\u0301"),
        ]
    ),
    validation=st.sampled_from(["val", "Valid", "VALIDATION"]),
    rows=st.permutations(ROWS),
    trailing=st.booleans(),
)
def test_every_spelling_means_the_same(separator, start, ending, header, grade, path, validation, rows, trailing):
    lines = [[header(name) for name in ("image", "label", "patient", "split")]]
    lines += [[path(i), grade.format(g), p, s.replace("val", validation)] for i, g, p, s in rows] + [[""] * 4]
    with tempfile.TemporaryDirectory() as folder:
        touch(folder, *(row[0] for row in ROWS))
        text = start + ending.join(separator.join(line + [""] * trailing) for line in lines)
        Path(folder, "t.csv").write_bytes(text.encode())
        assert meaning(read_cohort(Dataset(source=f"{folder}/t.csv"))) == CLEAN


def test_a_workbook_with_a_title_and_numbers():
    touch(".", *(row[0] for row in ROWS))
    book = openpyxl.Workbook()
    book.active.append(["Notes"])
    sheet = book.create_sheet("Grades")
    for row in [
        ["Cohort"],
        [],
        ["File", "DR grade", "Patient", "Split"],
        *[(i, float(g), 7 if p == "7" else p, s) for i, g, p, s in ROWS],
    ]:
        sheet.append(row)
    book.save("t.xlsx")
    spec = Dataset(source="t.xlsx", image_column="file", label_column=" dr GRADE")
    assert meaning(read_cohort(spec)) == CLEAN
    book.copy_worksheet(sheet)
    book.save("t.xlsx")
    with pytest.raises(InputError, match="--sheet"):
        read_cohort(spec)
    assert meaning(read_cohort(spec.model_copy(update={"sheet": "Grades"}))) == CLEAN


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("image,grade\na.jpg,0", "no column label.*--label-column"),
        ("image,label,label\na.jpg,0,1", "more than one column"),
        ("image,label\na.jpg,0\nb.jpg,2,0", "t.csv, row 3: more cells"),
        ("image,label\na.jpg,0\n\nb.jpg,", "row 4: the label is empty"),
        ("image,label\na.jpg,0\nz.jpg,1", "row 3: there is no image z.jpg"),
        ("image,label\na.jpg,0\nleft,1", "row 3: left could be p1/left.jpg, p2/left.jpg"),
        ("image,label\na.jpg,0\np3/left.jpg,1", "no image p3/left.jpg"),
        ("image,label,patient\na.jpg,0,1\nb.jpg,1,", "row 3: patient is empty"),
        ("image,label,split\na.jpg,0,train\nb.jpg,1,holdout", "row 3: the split is 'holdout'"),
        ("image,label\na.jpg,0\nb.jpg,1\np1/left.jpg,ungradable", "mixes numbered grades with ungradable"),
        ("image,label\na.jpg,0\nb.jpg,1\np1/left.jpg,4", "wide gaps"),
        ('image,label,note\na.jpg,0,"oops\nb.jpg,1,fine\n', "row 2: a quote is never closed"),
        ('image,label,note\na.jpg,0,"\nb.jpg,1,"\np1/left.jpg,1,fine', "row 2: a quote is never closed"),
        ("image,label,patient\na.jpg,0,7\nb.jpg,1,7.0", "row 3: this patient is also written"),
        ("image,label\na.jpg,0\nb.jpg,0.0", "only the class 0"),
        ("", "is empty"),
    ],
)
def test_what_is_ambiguous_is_named(text, message):
    with pytest.raises(InputError, match=message):
        read(text, ["a.jpg", "b.jpg", "p1/left.jpg", "p2/left.jpg"])


def test_past_the_row_limit_is_refused(monkeypatch):
    monkeypatch.setattr(tables, "MAX_ROWS", 3)
    with pytest.raises(InputError, match="limit of 3 rows"):
        read("image,label\n" + "a.jpg,0\n" * 4)


def labelled(labels, **settings):
    names = [f"{number:02}.jpg" for number in range(len(labels))]
    return read(
        "image,label\n" + "".join(f"{n},{label}\n" for n, label in zip(names, labels, strict=True)), names, **settings
    )


def test_named_grades_score_as_numbers_do_and_none_is_a_grade():
    names = ["None", "mild", "moderate", "severe", "proliferative"]
    cohort = labelled([names[grade // 2] for grade in range(10)], classes=names)
    predicted = np.array([0, 1, 0, 1, 2, 3, 3, 4, 3, 4])
    scored = Scored(np.array([example.label for example in cohort.examples]), predicted, np.eye(5)[predicted])
    assert score(cohort.task, scored)["qwk"] == pytest.approx(0.878, abs=5e-4)
    assert labelled(names).task == "multiclass"
    with pytest.raises(InputError, match="have no order"):
        labelled(names, task="graded")


def test_classes_are_inferred_mapped_and_dropped():
    assert labelled([0, 1, 2, 4]).classes == list("01234")
    assert labelled(["10", "9", "11"]).classes == ["9", "10", "11"]
    assert labelled(["Mild", "mild", "mild", "severe"]).classes == ["mild", "severe"]
    cohort = labelled([0, "1.0", 2, 5], map={"0": "no", "1": "no", "2": "yes"}, drop=["5"])
    assert (cohort.task, [example.label for example in cohort.examples]) == ("binary", [0, 0, 1])
    assert cohort.left_out == [("03.jpg", "dropped: label 5")]


def test_folders_with_litter_splits_and_a_patient_pattern():
    touch(
        "d", "Train/a/p1_L.JPG", "test/b/p2_R.png", "test/b/._p2_R.png", "test/.DS_Store", "Train/a/Thumbs.db", "x.txt"
    )
    cohort = read_cohort(Dataset(source="d", classes=["a", "b"], patient_pattern=r"(p\d)_"))
    assert meaning(cohort) == [("Train/a/p1_L", 0, "p1", "train"), ("test/b/p2_R", 1, "p2", "test")]
    touch("d", "unused/c.png")
    with pytest.raises(InputError, match="unused lies beside"):
        read_cohort(Dataset(source="d"))


def test_a_note_of_two_lines_and_files_with_no_row():
    text = 'image,label,note\np1/a.jpg,0,"dim,\nblurred"\np1/b.jpg,1,'
    assert read(text, ["p1/a.jpg", "p1/b.jpg", "p1/c.jpg", "p2/d.jpg"]).unlisted == ["p1/c.jpg"]
    assert read(text, image_root=".").unlisted == ["p1/c.jpg", "p2/d.jpg"]


@given(st.text(st.sampled_from("=+-@'1a, \"\n"), max_size=5))
def test_text_that_we_write_is_no_formula_and_reads_back(text):
    assert guarded(text)[:1] not in set("=@+-") or text[1:].isdigit()
    with tempfile.TemporaryDirectory() as folder:
        write_csv(Path(folder, "t.csv"), ["a", "b"], [{"a": text, "b": float("nan")}])
        assert read_csv(Path(folder, "t.csv")) == [{"a": text, "b": ""}]


@pytest.mark.parametrize("text", ["=1", "@a", "+a", "-a", "-1+1", "+1+cmd|x", "-", "\tx", "\rx", "-1\n"])
def test_whatever_a_spreadsheet_would_evaluate_is_guarded(text):
    assert guarded(text) == f"'{text}"
    assert [guarded(number) for number in ("-1", "+0.5")] == ["-1", "+0.5"]


def workbook(*rows):
    touch(".", "a.jpg", "b.jpg", "c.jpg", "d.jpg")
    book = openpyxl.Workbook()
    for row in rows:
        book.active.append(row)
    return book


def test_a_merged_cell_holds_for_all_its_rows_and_a_header_can_be_two_rows_deep():
    book = workbook(
        ["image", "patient", "Grading"],
        [None, None, "label", "by"],
        *[["a.jpg", "p1", 0], ["b.jpg"], ["c.jpg", "p2", 1], ["d.jpg", None, 0]],
    )
    for block in ("A1:A2", "B1:B2", "C1:D1", "B3:B4", "C3:C4", "B5:B6"):
        book.active.merge_cells(block)
    book.save("t.xlsx")
    found = meaning(read_cohort(Dataset(source="t.xlsx")))
    assert found == [("a", 0, "p1", ""), ("b", 0, "p1", ""), ("c", 1, "p2", ""), ("d", 0, "p2", "")]


def test_hidden_rows_are_read_and_counted_and_a_hidden_sheet_is_passed_over():
    book = workbook(["image", "label"], ["a.jpg", 0], ["b.jpg", 1], ["c.jpg", 1], ["d.jpg", 0])
    book.copy_worksheet(book.active).sheet_state = "hidden"
    for row in (3, 5, 9):
        book.active.row_dimensions[row].hidden = True
    book.save("t.xlsx")
    cohort = read_cohort(Dataset(source="t.xlsx"))
    assert cohort.labels() == [0, 1, 1, 0]
    assert "2 rows hidden or filtered from view, from row 3" in cohort.notes[0]


@pytest.mark.parametrize(
    ("encoding", "label"),
    [
        ("gbk", "病变"),
        ("shift_jis", "異常"),
        ("cp1252", "œdème"),
        ("cp1251", "отёк"),
        ("utf-16-le", "x"),
        ("utf-32", "x"),
    ],
)
def test_no_code_page_is_guessed(encoding, label):
    text = f"image,label\r\na.jpg,normal\r\nb.jpg,{label}\r\n"
    with pytest.raises(InputError, match=r"t\.csv is not UTF-8 or UTF-16"):
        read(text.encode(encoding), ["a.jpg", "b.jpg"])
    assert read(text).classes == read(("\ufeff" + text).encode("utf-16-be")).classes == ["normal", label]


def test_every_image_file_is_listed_whatever_its_suffix():
    starts = {
        "a.jfif": b"",
        "b.avif": b"",
        "c": b"\xff\xd8\xff\xe0",
        "d.export": b"\x89PNG\r\n\x1a\n",
        "d.old": b"GIF89a",
        "e.001": b"II*\0",
        "f": b"P6\n64 64\n",
    }
    others = {"notes.docx": b"PK\3\4", "README": b"BMI is in the table", "a.json": b"{}"}
    touch("d", "normal/x.png", "dr/y.png")
    for name, start in (starts | others).items():
        Path("d/dr", name).write_bytes(start + bytes(200))
    names = [example.name for example in read_cohort(Dataset(source="d")).examples]
    assert names == [*(f"dr/{name}" for name in starts), "dr/y.png", "normal/x.png"]
    cohort = read("image,label\na,1\nx,0\n", image_root="d")
    assert cohort.examples[0].image.path.endswith("dr/a.jfif")
    assert cohort.unlisted == names[1:-1]
