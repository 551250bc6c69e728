import json
import shutil
from pathlib import Path

from in_process import without_workers
from PIL import Image
from support import CLASSES, SMALL, status, uwfmil

from uwfmil.cohort.synthetic import draw_eye
from uwfmil.core.spreadsheet import read_csv

PAIRS = [(1610, 1614), (1613, 1688), (1644, 1645), (1691, 1692), (1699, 1700), (1704, 1705), (1714, 1715)]


def add_rows(table, *rows):
    table.write_text(table.read_text() + "".join(f"{row}\n" for row in rows))


def test_every_fault_is_listed(own_cohort, shards):
    images = own_cohort.parent / "images"
    (images / "cut.jpg").write_bytes((images / "synthetic-000-L.jpg").read_bytes()[:3000])
    Image.new("L", (300, 300)).save(images / "black.png")
    shutil.copy(images / "synthetic-000-R.jpg", images / "copy.jpg")
    for name, seed in (("new.jpg", 800), ("unlisted.jpg", 801), ("._new.jpg", 802)):
        draw_eye(seed, size=(420, 336)).save(images / name)
    add_rows(
        own_cohort, *(f"{name},severe,x,R" for name in ("cut.jpg", "black.png", "copy.jpg", "new.jpg", "gone.jpg"))
    )
    command = ("check", own_cohort, *CLASSES, "--folds=2", "--shards", shards)
    found = json.loads(uwfmil(*command, "--json", expect=2).out)
    assert found["images"] == sum(found["classes"].values()) == 34
    reasons = {row["image"]: row["reason"].partition(":")[0] for row in found["rejected"]}
    assert reasons == {"cut.jpg": "unreadable", "black.png": "blank", "gone.jpg": "missing"}
    assert found["unlisted"] == ["images/unlisted.jpg"]
    assert found["duplicates"] == found["conflicts"] == [["copy.jpg", "images/synthetic-000-R.jpg"]]
    assert (len(found["in_pretraining"]), "new.jpg" in found["in_pretraining"]) == (33, False)
    assert len(found["problems"]) == 2
    assert "One image under two labels (1)" in uwfmil(*command, "--allow", "missing", "--allow", "conflicts").out
    assert Image.open("runs/check/contact-sheet.png").height == 4 * 200


@without_workers()
def test_a_sweep_runs_the_same_checks_before_it_encodes(own_cohort, encoder):
    images = own_cohort.parent / "images"
    shutil.copy(images / "synthetic-000-R.jpg", images / "copy.jpg")
    (images / "cut.jpg").write_bytes(b"")
    add_rows(own_cohort, "copy.jpg,severe,x,R", "cut.jpg,none,x,L")
    command = (
        "sweep",
        "--data",
        own_cohort,
        *CLASSES,
        *SMALL,
        "--encoder",
        encoder,
        "--folds=2",
        "--seeds=1",
        "--no-report",
    )
    assert "One image has two labels (1 in all, first in rows 2, 34)" in uwfmil(*command, expect=2).err
    assert status("runs/sweep")["stages"]["encode"]["done"] == 0
    assert "Left out: 1 unreadable" in uwfmil(*command, "--allow", "conflicts").err
    assert [row["image"] for row in read_csv(Path("runs/sweep/rejected.csv"))] == ["cut.jpg"]
    sides = {
        (row["fold"], row["split"])
        for row in read_csv(Path("runs/sweep/splits.csv"))
        if row["patient"] in ("x", "synthetic-000")
    }
    assert len(sides) == 2  # the copy ties its two patients together, in each fold


def test_the_tumour_sets_repeats_are_found_and_can_be_kept_together(real_data):
    loose, grouped = (
        json.loads(uwfmil("check", real_data / "tumour", "--json", *flag).out) for flag in (("--no-group-repeats",), ())
    )
    groups = [{int(name[-8:-4]) for name in group} for group in loose["duplicates"]]
    assert all(any(set(pair) <= group for group in groups) for pair in PAIRS)
    # Most images share one black frame, so a test that it fooled would join far more, across the classes.
    assert sum(map(len, groups)) < 30
    assert all(len({name.partition("/")[0] for name in group}) == 1 for group in loose["duplicates"])
    assert ["both sides" in " ".join(found["notes"]) for found in (loose, grouped)] == [True, False]
