"""The pretrain runs and shards that release c35ff6e left can be carried on."""

import shutil
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
from pretexts import metrics, trainer_for
from support import ROOT, stamps, uwfmil

from uwfmil.cluster.step import Needs
from uwfmil.core.arrays import read_arrays
from uwfmil.pretrain.backbone.build import SIZES, Size
from uwfmil.shards.index import read_index
from uwfmil.workflows.shard.steps.pack import PackStep

RELEASE = ROOT / "tests" / "released" / "c35ff6e"


def copy(*names):
    for name in names:
        shutil.copytree(RELEASE / name, name)


@pytest.mark.parametrize("method", ["mae", "dino"])
def test_a_stopped_run_resumes_to_the_encoder_of_the_finished_one(method, monkeypatch, capsys):
    monkeypatch.setitem(SIZES, "tiny", Size("vit_tiny_patch16_224", {"embed_dim": 12, "depth": 2}, 32, 1))
    out = f"{method}-stopped"
    copy("shards", out)
    # A worker would not have the narrowed model, so the step that the command plans is trained here.
    with mock.patch("uwfmil.workflows.pretrain.plan.start", return_value=False) as start:
        uwfmil("pretrain", RELEASE / f"{method}.toml", "--device=cpu", "--out", out)
    step = start.call_args.args[2].tasks[0].step
    trainer_for(step.shards, step.settings, out).run()

    assert "Resuming in epoch 2" in capsys.readouterr().err
    for name in ("train_loss", "val_loss"):
        assert metrics(out)[-1][name] == pytest.approx(metrics(RELEASE / method)[-1][name], rel=1e-4)
    ours, _ = read_arrays(Path(out, "encoder.safetensors"), kind="encoder")
    theirs, _ = read_arrays(RELEASE / method / "encoder.safetensors", kind="encoder")
    first_epoch, _ = read_arrays(Path(out, "epochs/epoch-001.safetensors"), kind="encoder")
    assert ours.keys() == theirs.keys()
    names = [name for name in theirs if not name.endswith("qkv.bias")]  # a key's bias moves by rounding alone

    def distance(weights):
        return np.linalg.norm(np.concatenate([(weights[name] - theirs[name]).ravel() for name in names]))

    assert distance(ours) < 0.01 * distance(first_epoch)


def test_its_shards_stay_as_they_are_when_their_command_is_run_again(monkeypatch):
    monkeypatch.setattr(PackStep, "default_needs", Needs("thread"))
    copy("shards", "data")
    before = stamps("shards", "*.tar")
    uwfmil("shard", "data/unlabelled.csv", "--format=jpeg", "--set=size=224", "--set=shard_size=5")
    assert stamps("shards", "*.tar") == before
    assert read_index(Path("shards")).key == read_index(RELEASE / "shards").key
