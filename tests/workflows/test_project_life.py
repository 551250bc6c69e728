"""Months of a project: encoders are retrained, files are lost or damaged, and folders move."""

import os
import shutil
from pathlib import Path

import pytest
from in_process import module_without_workers  # noqa: F401
from support import CLASSES, SMALL, predictions, stamps, status, uwfmil, write_cohort, write_encoder

from uwfmil import load_model
from uwfmil.cluster.ledger import Ledger
from uwfmil.core.arrays import read_arrays, write_arrays
from uwfmil.core.files import write_json
from uwfmil.core.keys import hash_file
from uwfmil.core.spreadsheet import read_csv

pytestmark = [pytest.mark.xdist_group("life"), pytest.mark.slow]
QUICK = (*CLASSES, *SMALL, "--seeds=1", "--folds=2", "--no-report", "--workers=1", "--out=out")
SWEEP = ("sweep", "--data=data/labels.csv", "--encoder=mae", *QUICK)


def finish_pretraining(seed):
    """As two runs of one recipe leave it: the same id, and other weights."""
    write_encoder(Path("mae"), seed=seed)
    write_json(Path("mae/run.json"), {"id": "same"})
    Ledger(Path("mae/state")).write("done", "same", {"result": {"sha256": hash_file("mae/encoder.safetensors")}})


@pytest.fixture(scope="module")
def first(cohort, tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder := tmp_path_factory.mktemp("life"))
        shutil.copytree(cohort.parent, "data")
        finish_pretraining(0)
        uwfmil(*SWEEP)
    return folder


@pytest.fixture
def expected(first):
    """The test's folder is a copy of the project."""
    shutil.copytree(first, ".", dirs_exist_ok=True)
    return predictions("out")


def test_a_copy_with_new_times_and_no_cache_does_no_work(first):
    shutil.copytree(first, ".", dirs_exist_ok=True, copy_function=shutil.copy, ignore=shutil.ignore_patterns("cache"))
    assert "; 1 of " in uwfmil(*SWEEP).err  # the merge
    assert not Path("out/cache/prepared").exists()
    uwfmil(*SWEEP, "--by=eye", "--set=variants.strong.recipe=strong")
    assert predictions("out")[:32] == predictions(first / "out")
    shutil.copy("data/images/synthetic-001-L.jpg", "data/images/synthetic-001-R.jpg")
    uwfmil(*SWEEP, "--allow=conflicts")
    assert predictions("out") != predictions(first / "out")


def test_an_encoder_that_is_trained_again_is_noticed_and_never_mixed(expected):
    finish_pretraining(1)
    uwfmil(*SWEEP, "--seeds=2")
    uwfmil(*SWEEP, "--seeds=2", "--out=fresh")
    assert predictions("out") == predictions("fresh") and predictions("out")[:32] != expected
    ledger = Ledger(Path("out/state"))
    outputs = Path("out", ledger.result(ledger.current()[0].tasks[-2].key)["outputs"])
    arrays, about = read_arrays(outputs)
    write_arrays(outputs, arrays, about | {"weights": "0" * 64})
    assert "its runs are mixed" in uwfmil("report", "out", expect=1).err


@pytest.mark.parametrize("keeps_its_time", [True, False])
def test_zeroed_features_and_pixels_are_made_again(expected, keeps_its_time):
    uwfmil(*SWEEP)
    for pack in Path("out/cache").rglob("*.pack"):
        before = pack.stat()
        with pack.open("r+b") as file:
            file.seek(before.st_size // 2)
            file.write(bytes(9000))
        if keeps_its_time:  # then only reading can find it
            os.utime(pack, ns=(before.st_atime_ns, before.st_mtime_ns))
    shutil.rmtree("out/models")
    uwfmil(*SWEEP)
    assert predictions("out") == expected


def test_a_report_never_empties_the_tables(expected, without_rendering):
    shutil.rmtree("out/models")
    uwfmil("report", "out")
    assert predictions("out") == expected
    shutil.rmtree("out/state/outputs")
    assert "left as they are" in uwfmil("report", "out", expect=1).err
    Path("out/state/merged.json").unlink()  # as a new submission leaves it
    assert "left as they are" in uwfmil("report", "out", expect=1).err
    assert predictions("out") == expected and Path("out/report.html").exists()


def test_a_lost_choice_of_precision_is_not_made_anew(expected):
    (record,) = Path("out/state/precision").iterdir()
    used, ledger = record.read_text(), Ledger(Path("out/state"))
    (key,) = (task.key for task in ledger.current()[0].tasks if task.stage == "encode")
    done, other = ledger.read("done", key), "fp32" if used == "bf16" else "bf16"  # as another node would have chosen
    ledger.write("done", key, done | {"result": done["result"] | {"precision": other}})
    record.unlink()
    uwfmil(*SWEEP)
    assert record.read_text() == other


def test_another_cohort_sets_the_first_ones_tables_aside(expected):
    other = write_cohort(Path("other"), 16, size=(400, 320))  # the same names
    ran = uwfmil(*SWEEP, "--data", other)
    (earlier,) = Path("out/earlier").iterdir()
    assert predictions(earlier) == expected != predictions("out") and str(earlier) in ran.err
    uwfmil(*SWEEP, "--data", other, "--set=head.epochs=1")
    assert len(list(Path("out/earlier").iterdir())) == 1
    uwfmil(*SWEEP, "--data", other, "--map=mild=none", "--classes=none,moderate,severe")
    assert len(list(Path("out/earlier").iterdir())) == 2


def test_the_encoder_is_stored_once_and_a_bundle_needs_nothing_else(expected):
    size, model = (
        Path("mae/encoder.safetensors").stat().st_size,
        Path("out", read_csv(Path("out/results.csv"))[0]["model"]),
    )
    assert sorted(path.stat().st_size > size / 2 for path in Path("out/models").rglob("*.*")) == [False, False, True]
    assert "with its encoder" in uwfmil("bundle", model, "--out=one.safetensors").err
    assert b"encoder_at" not in Path("one.safetensors").read_bytes()
    shutil.rmtree("out")
    shutil.rmtree("mae")
    graded = load_model("one.safetensors").predict(Path("data", expected[0]["image"]))
    assert graded.p_none.item() == pytest.approx(float(expected[0]["p_none"]), abs=1e-5)


@pytest.mark.parametrize("fate", ["lost", "empty"])
def test_any_one_state_file(expected, fate):
    uwfmil(*SWEEP)
    shutil.copytree("out", "whole")
    ledger, models = Ledger(Path("out/state")), stamps("out/models")
    files = sorted(path for path in ledger.folder.rglob("*") if path.is_file())
    plan = ledger.folder / "plans" / f"{ledger.current()[0].key}.json"  # an earlier plan lies beside it
    assert len(files) >= 15 and plan in files
    for path in [*files, ledger.folder / "claim"]:
        path.unlink(missing_ok=True)
        if fate == "empty":
            path.touch()
        is_plan = path.name == "current.json" or path == plan
        shown = uwfmil("status", "out", expect=2 if is_plan else 0)
        assert "run the command that made it again" in shown.err if is_plan else "merge" in shown.out
        assert "QWK" in uwfmil(*SWEEP).out
        assert predictions("out") == expected and not status("out")["failures"]
        assert stamps("out/models") == models or path.parent.name == "outputs"
        shutil.rmtree("out")
        shutil.copytree("whole", "out")


def test_a_finished_encoder_is_never_overwritten(shards):
    command = "pretrain", "--shards", shards, "--model=tiny", "--epochs=1", "--set=crops=1", "--device=cpu", "--out=run"
    uwfmil(*command)
    before, record = stamps("run", "encoder.*"), Path("run/run.json").read_text()
    Path("run/run.json").write_text("")
    Path("run/metrics.jsonl").write_text("")
    assert status("run")["done"] == 1
    shutil.rmtree("run/state/done")
    uwfmil(*command)
    assert Path("run/run.json").read_text() == record
    shutil.rmtree("run/state")
    Path("run/checkpoint.safetensors").unlink()
    assert "would overwrite" in uwfmil(*command, expect=2).err
    assert stamps("run", "encoder.*") == before
