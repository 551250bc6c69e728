"""What release c35ff6e stored must open, and its recorded predictions must hold."""

import json
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from in_process import module_without_workers  # noqa: F401
from support import ROOT, stamps, status, uwfmil

import uwfmil as api
from uwfmil.core.arrays import read_arrays

RELEASE = ROOT / "tests" / "released" / "c35ff6e"
SWEEP = ("sweep", "--out", "sweep", "--no-report", "--device=cpu", "--workers=1")
TABLES = ("results", "predictions", "validation", "summary", "comparisons", "splits", "rejected")


@pytest.fixture(autouse=True)
def copy_of_the_release(in_scratch_folder):
    shutil.copytree(RELEASE, ".", dirs_exist_ok=True)


def assert_same_table(path, tolerance):
    """The release's columns come first, in order, with its values."""
    theirs = pd.read_csv(RELEASE / path)
    ours = pd.read_csv(path).iloc[:, : theirs.shape[1]]
    pd.testing.assert_frame_equal(ours, theirs, atol=tolerance, rtol=0)


@pytest.mark.slow
def test_its_sweep_is_read_reported_and_exported(without_umap):
    assert status("sweep") == json.loads(Path("status.json").read_text())
    assert len(api.load_results("sweep").runs) == 8
    uwfmil("report", "sweep")
    for name in TABLES:
        assert_same_table(f"sweep/{name}.csv", 1e-12)
    uwfmil("export", "sweep", "--format=pt", "--out", "bags")
    assert len(list(Path("bags").glob("*.pt"))) == 32


@pytest.mark.slow
def test_its_study_run_again_encodes_nothing_and_trains_no_attention_head():
    kept = ("sweep/cache", "sweep/models/clinic/mae/default", "sweep/models/clinic/mae/tuned")
    before = [stamps(folder, "*.pack") | stamps(folder) for folder in kept]
    uwfmil(*SWEEP)
    assert [stamps(folder, "*.pack") | stamps(folder) for folder in kept] == before
    assert_same_table("sweep/predictions.csv", 1e-3)


@pytest.mark.slow
def test_its_paper_strong_and_fine_tuned_predictions_are_made_again_from_nothing():
    shutil.rmtree("sweep")
    uwfmil(*SWEEP)
    assert_same_table("sweep/splits.csv", 0)
    assert_same_table("sweep/predictions.csv", 1e-3)  # other CPUs round differently


@pytest.mark.slow
def test_its_heads_resume_from_their_checkpoints():
    shutil.rmtree("sweep/state/outputs")
    shutil.copytree("head-checkpoints", "sweep/state/checkpoints", dirs_exist_ok=True)
    assert uwfmil(*SWEEP).err.count("Resuming in epoch 2") == 6
    assert_same_table("sweep/predictions.csv", 1e-3)


@pytest.mark.parametrize(("model", "table"), [("sweep", "sweep"), ("model.safetensors", "model")])
def test_its_models_predict_as_they_did(model, table):
    shutil.rmtree("mae")
    uwfmil("predict", model, "data/labels.csv", "--out", f"predicted-by-{table}.csv", "--device=cpu")
    assert_same_table(f"predicted-by-{table}.csv", 1e-5)


def test_each_run_s_model_gives_that_run_s_predictions():
    results = api.load_results("sweep")
    columns = ["p_none", "p_mild", "p_moderate", "p_severe"]
    for _, run in results.runs.query("fold == 0").iterrows():
        theirs = results.predictions.query("variant == @run.variant and fold == 0")
        ours = api.load_model(Path("sweep", run.model)).predict([f"data/{name}" for name in theirs.image])
        np.testing.assert_allclose(ours[columns], theirs[columns], atol=1e-4)


@pytest.mark.slow
def test_train_run_again_keeps_its_model_and_refits_the_heads_that_lack_their_validation_outputs():
    flags = ("--referable=moderate", "--sensitivity=0.9", "--set=images.size=100", "--set=tiles.cover=false")
    uwfmil("train", *flags, "--out=model.safetensors", "--device=cpu", "--workers=1")
    (kept,) = Path("model.training/earlier").iterdir()
    assert kept.read_bytes() == (RELEASE / "model.safetensors").read_bytes()
    outputs = [read_arrays(path)[0] for path in Path("model.training/state/outputs").iterdir()]
    assert ["held_outputs" in arrays for arrays in outputs] == [True, True]


def test_its_card_is_printed_as_it_was_written():
    assert Path("card.md").read_text() in uwfmil("card", "model.safetensors").out


def test_its_shards_and_runs_open():
    assert "16 images match" in uwfmil("shard", "--verify").out
    assert status("model.training")["done"] == 7
    for method in ("mae", "dino"):
        assert "Epoch 1 of at most 2" in uwfmil("status", f"{method}-stopped").out
        assert "already done" in uwfmil("pretrain", f"{method}.toml", "--device=cpu", "--out", method).err
