"""Local sweeps: their files, and what running one again does."""

import contextlib
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from in_process import without_workers
from sklearn import metrics
from support import CLASSES, SMALL, children, predictions, spawn, stamps, status, uwfmil, wait_for, write_encoder

from uwfmil import load_results
from uwfmil.cohort.synthetic import GRADES, draw_eye
from uwfmil.core.spreadsheet import read_csv, write_csv
from uwfmil.features.packs import read_offsets

QUICK = (*CLASSES, *SMALL, "--seeds=1", "--folds=2", "--no-report", "--out", "out", "--workers=1")


def changed(before):
    """How many images have been prepared and encoded anew, and how many models written."""
    new = [path for path, stamp in stamps("out", "*.*").items() if before.get(path) != stamp]
    packs = ([path for path in new if f"out/cache/{kind}/" in str(path)] for kind in ("prepared", "features"))
    images = [sum(len(read_offsets(pack)) for pack in each) for each in packs]
    return [*images, sum("out/models/" in str(path) and path.suffix == ".safetensors" for path in new)]


@without_workers()
def test_a_second_run_redoes_only_what_has_changed(own_cohort):
    command = ("sweep", "--data", own_cohort, "--encoder", write_encoder(Path("mae")), *QUICK)
    first = uwfmil(*command)
    assert "graded (none" in first.err
    assert "QWK" in first.out
    assert changed({}) == [32, 32, 2]
    original, image = predictions("out"), own_cohort.parent / "images" / "synthetic-003-L.jpg"

    def again(*extra):
        before = stamps("out", "*.*")
        return uwfmil(*command, *extra).err, changed(before)

    everything = stamps("out", "*.csv")
    assert "already done" in again()[0]
    os.utime(image)
    assert "already done" in again()[0]
    assert stamps("out", "*.csv") == everything
    assert again("--seeds=2")[1] == [0, 0, 2]
    assert again("--set=head.learning_rate=0.002", "--set=variants.cls.encode.pooling=cls")[1] == [0, 0, 4]
    assert again("--set=head.learning_rate=0.001")[1] == [0, 0, 0]  # the default, spelt out
    assert predictions("out") == original
    assert again("--set=tiles.overlap=0.2")[1] == [0, 32, 2]
    draw_eye(999, size=(420, 336)).save(image)
    assert again()[1] == [1, 1, 2]
    write_encoder(Path("mae"), seed=1)
    assert again()[1] == [0, 32, 2]
    shutil.rmtree("out/cache")
    assert "already done" in again()[0]
    Path("out").rename("moved")
    assert "already done" in uwfmil(*command, "--out", "moved").err


@without_workers()
def test_the_saved_predictions_reproduce_the_tables(cohort, encoder):
    uwfmil("sweep", "--data", cohort, "--encoder", encoder, *QUICK, "--seeds=2")
    results = load_results("out")
    for _, run in results.runs.iterrows():
        rows = results.predictions.query("seed == @run.seed and fold == @run.fold")
        truth, predicted = (rows[column].map(GRADES.index) for column in ("label", "predicted"))
        p = rows[[f"p_{grade}" for grade in GRADES]]
        assert run.qwk == pytest.approx(
            metrics.cohen_kappa_score(truth, predicted, weights="quadratic", labels=range(4))
        )
        assert run.auroc == pytest.approx(metrics.roc_auc_score(truth, p, multi_class="ovr", average="weighted"))
        assert set(rows.image) == set(results.splits.query("fold == @run.fold and split == 'test'").image)
        assert np.isnan(run.aupr)
        assert Path("out", run.model).is_file()
    summary = results.summary.set_index("metric").loc["auroc"]
    assert (summary["mean"], summary["std"], summary.n) == pytest.approx(
        (results.runs.auroc.mean(), results.runs.auroc.std(ddof=1), 4)
    )
    assert (results.splits.groupby(["fold", "patient"]).split.nunique() == 1).all()


def with_given_split(table, test_labels):
    rows = read_csv(table)
    for number, row in enumerate(rows):
        row |= (
            {"label": "01"[number // 2 % 2], "split": "train"}
            if number < 24
            else {"label": test_labels[number - 24], "split": "test"}
        )
    write_csv(table, list(rows[0]), rows)


@without_workers()
def test_test_labels_change_no_prediction_and_one_class_is_undefined(own_cohort, encoder):
    variants = (
        "--set=variants.strong.recipe=strong",
        "--set=variants.c.head.calibrate=true",
        "--set=variants.s.head.standardise=true",
    )
    found = []
    for out, labels in (("one", "00110011"), ("other", "11111111")):
        with_given_split(own_cohort, labels)
        uwfmil(
            "sweep", "--data", own_cohort, "--encoder", encoder, *QUICK[2:], *variants, "--out", out, "--cache", "cache"
        )
        runs = read_csv(Path(out, "results.csv"))
        found.append(
            (
                [{**row, "label": ""} for row in predictions(out)],
                [(run["best_epoch"], run["threshold"]) for run in runs],
            )
        )
    assert found[0] == found[1]
    assert {(run["auroc"], "one class only" in run["note"]) for run in runs} == {("", True)}
    assert {row["n"] for row in read_csv(Path("other/summary.csv")) if row["metric"] == "auroc"} == {"0"}


@without_workers()
def test_fine_tuning_gives_the_same_from_cached_and_recomputed_blocks(cohort, encoder):
    tuned = ("--set=head.epochs=1", "--set=variants.kept.finetune.blocks=1")
    ran = uwfmil(
        "sweep",
        "--data",
        cohort,
        "--encoder",
        encoder,
        *QUICK,
        *tuned,
        "--set=variants.redone.finetune={blocks=1, cache=false}",
    )
    assert "MB; it will be cached" in ran.err
    default, kept, redone = (
        [row["p_none"] for row in predictions("out") if row["variant"] == v] for v in ("default", "kept", "redone")
    )
    assert kept == redone != default


def test_ctrl_c_and_a_killed_worker_lose_no_finished_work(cohort, encoder):
    slow = ("--set=head.epochs=300", "--set=head.patience=300", "--set=sweep.checkpoint_seconds=0.1", "--seeds=2")
    command = ("sweep", "--data", cohort, "--encoder", encoder, *QUICK, *slow, "--cache", "cache")
    uwfmil(*command, "--out", "whole")

    def training(models):
        # A head removes its checkpoint only after writing its model, so only a newer one is the next head's.
        written = stamps("out/models").values()
        with contextlib.suppress(FileNotFoundError):  # removed between the listing and the look at it
            return len(written) >= models and max(stamps("out/state/checkpoints").values(), default=0) > max(written)

    process = spawn(*command)
    wait_for(lambda: training(1), "the second head")
    (worker,) = children(process)
    assert status("out")["running"] == 1
    process.send_signal(signal.SIGINT)
    assert (process.wait(), Path(f"/proc/{worker}").exists()) == (130, False)
    finished = stamps("out/models")
    said = uwfmil("status", "out").out
    assert said.count(": cancelled") == 2 and " more: cancelled" in said  # the one with a log, and the rest together

    process = spawn(*command)
    wait_for(lambda: training(2), "the third head")
    os.kill(children(process)[0], signal.SIGKILL)
    out, err = process.communicate()
    assert (process.returncode, "(3 of 4)" in out, "seed1/fold0" in err) == (1, True, True)
    assert [task["cause"] for task in status("out")["failures"]] == ["killed", "exception"]
    assert "seed1/fold0" in uwfmil("logs", "out").out

    uwfmil(*command)
    assert predictions("out") == predictions("whole")
    assert finished.items() <= stamps("out/models").items()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--data", "nowhere"], "no file or folder"),
        (["--data", "empty"], "holds no images"),
        (["--data", "one"], "only the class a"),
        (["--encoder", "resnet81"], "did you mean resnet18"),
        (["--encoder", "timm:nonsense"], "timm has no pretrained model"),
        (["--set=head.epoch=3"], "did you mean epochs"),
        (["--set=variants.x.head.poling=max"], "did you mean pooling"),
        (["--set=head.dropout=2"], "less than 1"),
        (["--set=head"], "has no value"),
        (["--encoder", "resnet18", "--set=finetune.blocks=1"], "not a ViT"),
        (["--seeds=0"], "1 or more"),
        (["--folds=9"], "too rare"),
        (["--device=cuda"], "torch sees none"),
        (["--slurm"], "not on PATH"),
        (["--out", "file"], "is a file"),
        (["missing.toml"], "There is no file"),
        (["newer.toml"], "study format 99"),
    ],
)
def test_bad_input_gets_one_sentence_and_starts_nothing(cohort, encoder, arguments, message, monkeypatch):
    monkeypatch.setenv("PATH", "/nowhere")
    monkeypatch.setattr("uwfmil.workflows.launch.gpu_names", list)
    Path("empty").mkdir()
    shutil.copytree(cohort.parent / "images", "one/a")
    Path("file").touch()
    Path("newer.toml").write_text("version = 99")
    last = uwfmil("sweep", "--data", cohort, "--folds=2", "--encoder", encoder, *arguments, expect=2).err.splitlines()[
        -1
    ]
    assert last.startswith("uwfmil: ")
    assert message in last
    assert not list(Path().glob("runs/sweep/state/*"))


@without_workers()
def test_help_and_status_do_not_import_torch(cohort, encoder):
    uwfmil("sweep", "--data", cohort, "--encoder", encoder, *QUICK)
    script = "import sys, atexit; atexit.register(lambda: print('torch' in sys.modules)); import uwfmil.__main__"
    for arguments in (["--help"], ["status", "out"], ["cancel", "out"], ["logs", "out"]):
        ran = subprocess.run([sys.executable, "-c", script, *arguments], capture_output=True, text=True, check=True)
        assert ran.stdout.endswith("False\n")


def test_too_little_disk_is_refused_before_any_work(cohort, encoder, monkeypatch):
    usage = shutil.disk_usage(".")
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage._replace(free=1000))
    refusal = uwfmil("sweep", "--data", cohort, "--encoder", encoder, *QUICK, expect=2).err
    assert "put the cache elsewhere with --cache" in refusal
    assert "choose another --out" in uwfmil("shard", cohort.parent / "images", "--out", "packed", expect=2).err
    assert not [*Path().glob("out/state/*"), *Path().glob("packed/**/*.tar")]
