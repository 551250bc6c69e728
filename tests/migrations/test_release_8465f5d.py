"""What release 8465f5d stored must open."""

import inspect
import json
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from support import ROOT, stamps, status, uwfmil

import uwfmil as api
from uwfmil.core.arrays import read_arrays
from uwfmil.core.stop import Stop
from uwfmil.pretrain.backbone.build import SIZES, Size
from uwfmil.pretrain.loop.trainer import Pretrainer
from uwfmil.pretrain.ranks import Ranks
from uwfmil.pretrain.settings import Pretraining
from uwfmil.shards.index import read_index

RELEASE = ROOT / "tests" / "released" / "8465f5d"
MAPPED = [f"--map={pair}" for pair in ("none=no", "mild=no", "moderate=yes", "severe=yes")]
# Its tiles left 4 px of the canvas unseen, which is no longer the default.
SWEEP = ("sweep", "--out", "sweep", "--no-report", "--device=cpu", "--workers=1", "--set=tiles.cover=false")
TABLES = ("results", "predictions", "summary", "comparisons", "splits", "rejected")


@pytest.fixture(autouse=True)
def copy_of_the_release(in_scratch_folder):
    shutil.copytree(RELEASE, ".", dirs_exist_ok=True)


def assert_same_table(path, tolerance=1e-12):
    """The release's columns come first, in order, with its values."""
    theirs, ours = pd.read_csv(RELEASE / path), pd.read_csv(path)
    pd.testing.assert_frame_equal(ours.iloc[:, : theirs.shape[1]], theirs, atol=tolerance, rtol=0)


def test_the_fixtures_name_no_machine():
    found = [path for path in RELEASE.rglob("*") if path.is_file()]
    assert len(found) > 100
    assert not [path for path in found if b'"/' in path.read_bytes()[:4000] and path.suffix == ".json"]


@pytest.mark.slow
def test_its_sweep_is_read_reported_and_exported(without_umap):
    assert status("sweep") == json.loads(Path("status.json").read_text())
    assert len(api.load_results("sweep").runs) == 6
    uwfmil("report", "sweep")
    for name in TABLES:
        assert_same_table(f"sweep/{name}.csv")
    assert "Attention, on a fixed scale" in Path("sweep/report.html").read_text()
    assert "Wrote 16 files" in uwfmil("export", "sweep", "--format=pt", "--out", "bags").err


@pytest.mark.slow
def test_its_study_run_again_encodes_nothing_and_refits_only_the_heads_whose_probabilities_changed():
    before = stamps("sweep/models") | stamps("sweep/cache")
    uwfmil(*SWEEP)
    after = stamps("sweep/models") | stamps("sweep/cache")
    assert [path.parent.name for path in after if after[path] != before.get(path)] == ["strong", "strong"]
    assert_same_table("sweep/splits.csv")
    theirs, ours = (pd.read_csv(folder / "sweep/predictions.csv") for folder in (RELEASE, Path()))
    floor = np.where(theirs.variant == "strong", 1e-4, 0)
    np.testing.assert_allclose(ours.p_yes, floor + (1 - 2 * floor) * theirs.p_yes, atol=1e-5, rtol=0)
    assert ours.predicted.tolist() == theirs.predicted.tolist()


@pytest.mark.slow
def test_its_runs_are_repeated_for_a_target_that_needs_their_validation_outputs():
    uwfmil(*SWEEP, "--sensitivity=0.9")
    assert len(pd.read_csv("sweep/validation.csv").groupby(["variant", "fold"])) == 6
    assert_same_table("sweep/predictions.csv", 1e-3)  # other CPUs round differently


@pytest.mark.slow
def test_its_study_run_afresh_gives_its_predictions():
    shutil.rmtree("sweep")
    uwfmil(*SWEEP)
    assert_same_table("sweep/predictions.csv", 1e-3)  # other CPUs round differently


def test_its_models_predict_as_they_did():
    shutil.rmtree("pretrain")
    uwfmil("predict", "sweep", "data/labels.csv", *MAPPED, "--out", "predicted.csv", "--device=cpu")
    assert_same_table("predicted.csv", 1e-5)
    assert pd.read_csv("predicted.csv").unfamiliar.isna().all()
    results = api.load_results("sweep")
    for _, run in results.runs.query("fold == 0").iterrows():
        theirs = results.predictions.query("variant == @run.variant and fold == 0")
        ours = api.load_model(Path("sweep", run.model)).predict([f"data/{name}" for name in theirs.image])
        np.testing.assert_allclose(ours.p_yes, theirs.p_yes, atol=1e-4)


def test_its_shards_and_pretrain_runs_open():
    assert "16 images match" in uwfmil("shard", "--verify").out
    assert status("shards")["done"] == 8
    assert "Epoch 1 of at most 2" in uwfmil("status", "stopped").out
    assert "already done" in uwfmil("pretrain", "recipe.toml", "--device=cpu", "--out", "pretrain").err
    assert "to do  pretrain" in uwfmil("pretrain", "recipe.toml", "--device=cpu", "--out", "stopped", "--dry-run").out


def test_its_runs_keep_their_identity_where_the_defaults_have_moved():
    """With no warm-up or rate named, it used the paper's, whatever its length and batch."""
    run = json.loads(Path("stopped/run.json").read_text())
    run["identity"] |= {"warmup_epochs": 5.0, "learning_rate": 1e-5}
    Path("stopped/run.json").write_text(json.dumps(run))
    flags = ("--model=tiny", "--epochs=2", "--set=crops=4", "--set=max_black=0.6", "--dry-run", "--out", "stopped")
    ran = uwfmil("pretrain", *flags, "--batch-size=2")
    assert "to do  pretrain" in ran.out and not ran.err
    assert "(batch_size, which was 2)" in uwfmil("pretrain", *flags, expect=2).err


@pytest.mark.slow
def test_a_shard_that_it_wrote_is_packed_again_to_the_same_bytes():
    """Its fixtures name no machine, so here the set is given the paths that it would have had."""
    command = ("shard", "data/labels.csv", "--set=size=224", "--set=shard_size=5", "--workers=1")
    uwfmil(*command, "--out", "again")
    origin, theirs = (json.loads(Path(s, "private/state/origin.json").read_text()) for s in ("again", "shards"))
    assert origin["origin"]["settings"] == theirs["origin"]["settings"]
    Path("again/private/state/origin.json").write_text(json.dumps(theirs | {"origin": origin["origin"]}))
    Path("again/train-000001.tar").unlink()
    uwfmil(*command, "--out", "again")
    assert Path("again/train-000001.tar").read_bytes() == Path("shards/train-000001.tar").read_bytes()


def test_its_checkpoint_resumes_to_its_encoder(monkeypatch, capsys):
    monkeypatch.setitem(SIZES, "tiny", Size("vit_tiny_patch16_224", {"embed_dim": 12, "depth": 2}, 32, 1))
    how = Pretraining(model="tiny", epochs=2, batch_size=2, learning_rate=1e-3, warmup_epochs=1, crops=4, max_black=0.6)
    folder = Path("stopped")
    Pretrainer(folder, read_index(Path("shards")), how, None, Ranks(how, "cpu", 1, folder), Stop()).run()
    assert "Resuming in epoch 2, after step 4" in capsys.readouterr().err
    ours, theirs = (read_arrays(Path(run, "encoder.safetensors"), kind="encoder")[0] for run in ("stopped", "pretrain"))
    for name in (name for name in theirs if not name.endswith("qkv.bias")):  # a key's bias moves by rounding alone
        np.testing.assert_allclose(ours[name], theirs[name], atol=1e-4)


def test_its_profile_and_its_json():
    shown = uwfmil("sweep", "--out", "new", "--slurm", "--dry-run", "--profile", "cluster.toml").out
    assert "--time=120" in shown
    theirs = json.loads(Path("check.json").read_text())
    ours = json.loads(uwfmil("check", "uwfmil.toml", "--json", "--no-group-repeats").out)
    assert {name: ours[name] for name in theirs} == theirs


def test_its_python_names():
    def starts_with(function, *names):
        assert list(inspect.signature(function).parameters)[: len(names)] == list(names)

    names = {"InputError", "Model", "Results", "WorkError", "__version__", "load_model", "load_results", "run_study"}
    assert names <= set(api.__all__)
    assert issubclass(api.InputError, ValueError) and issubclass(api.WorkError, RuntimeError)
    starts_with(api.run_study, "study", "data", "out", "settings", "cache", "device", "slurm", "profile", "report")
    starts_with(api.load_model, "path", "dataset", "encoder", "variant", "device", "weights")
    starts_with(api.load_results, "folder")
    starts_with(api.Model.predict, "self", "images")
    starts_with(api.Results, "folder", "runs", "summary", "predictions", "splits", "comparisons")
