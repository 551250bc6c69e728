"""The defaults that depend on the start, the length of a run and its batch."""

import json
import shutil
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import torch
from pretexts import CPU, tiny, tiny_pretext, trainer_for
from support import ROOT, uwfmil

from uwfmil.core.arrays import write_arrays
from uwfmil.imaging.canvas import load_canvas
from uwfmil.imaging.settings import Images
from uwfmil.pretrain.feed.batches import Feed
from uwfmil.pretrain.loop.export import sweep_settings
from uwfmil.pretrain.schedule import Schedule
from uwfmil.pretrain.settings import Pretraining
from uwfmil.shards.index import read_index
from uwfmil.workflows.pretrain.defaults import suited_to_length
from uwfmil.workflows.pretrain.plan import load_recipe

RELEASE = ROOT / "tests" / "released" / "c35ff6e"


def method_of(**given):
    return load_recipe(None, given).method


@pytest.mark.parametrize(
    ("init", "method"),
    [
        ("vit-b-dinov3", "dino"),
        ("vit-b-dino", "dino"),
        ("hf:facebook/dinov2-small", "dino"),
        ("timm:vit_small_patch16_224.dino", "dino"),
        ("RETFound_dinov2_meh", "dino"),
        ("weights/DINOv2_vits14.pth", "dino"),
        ("vit-b-mae", "mae"),
        ("RETFound_mae_meh", "mae"),
        ("dino/mae_pretrain_vit_base.pth", "mae"),
        ("vit-b-supervised", "mae"),
    ],
)
def test_a_start_goes_on_with_its_own_kind_of_objective(init, method):
    assert method_of(init=init) == method
    assert method_of(init=init, method="mae") == "mae"


def test_a_start_whose_name_says_nothing_is_known_by_its_files():
    Path("model").mkdir()
    Path("model/config.json").write_text('{"model_type": "dinov2"}')
    torch.save({"teacher": {"cls_token": torch.zeros(1)}}, "one.pth")
    torch.save({"model": {"cls_token": torch.zeros(1)}}, "other.pth")
    for method in ("mae", "dino"):
        write_arrays(Path(f"{len(method)}/encoder.safetensors"), {}, {"settings": {"method": method}}, "encoder")
    found = [method_of(init=init) for init in ("model", "one.pth", "other.pth", "3", "4")]
    assert found == ["dino", "dino", "mae", "mae", "dino"]
    assert [method_of(), method_of(init="vit-b-mae", teacher="vit-b-dinov3")] == ["mae", "distil"]


def momentum(images, **given):
    return suited_to_length(Pretraining(method="dino", crops=1, **given), images).teacher_momentum


def test_the_teachers_momentum_follows_the_batch_and_the_length():
    # DINOv2's own, and then what DINO advises for a batch of 256.
    assert [momentum(10**7, batch_size=batch) for batch in (3072, 256)] == pytest.approx([0.994, 0.9995], abs=1e-5)
    steps = np.arange(1000)
    pulls = (1 - momentum(6400, batch_size=64, epochs=10)) * (1 + np.cos(np.pi * steps / 1000)) / 2
    assert pulls.sum() == pytest.approx(10, rel=0.01)
    assert momentum(64, batch_size=64, epochs=40) == 0.9
    assert momentum(64, teacher_momentum=0.994) == 0.994


def test_the_encoder_waits_for_its_share_of_a_long_run():
    schedule = Schedule(Pretraining(init="vit-b-mae"), 80_000)
    shares = [schedule.encoder_rate(step) / schedule.learning_rate(step) for step in (4999, 7499, 9999)]
    assert shares == pytest.approx([0, 0.05, 0.1])


@pytest.mark.parametrize(("warmup_epochs", "best_epoch", "last"), [(5, 1, 33), (5, 40, 45), (30, 0, 45)])
def test_patience_runs_out_only_once_the_rate_has_halved(warmup_epochs, best_epoch, last):
    schedule = Schedule(Pretraining(warmup_epochs=warmup_epochs), 1600)
    assert next(epoch for epoch in range(51) if schedule.is_out_of_patience(epoch, best_epoch)) == last
    assert schedule.learning_rate((last - 5) * schedule.steps) <= 0.5001e-5


def test_a_teachers_outputs_are_kept_where_they_are_used_again_and_fit_on_a_disk():
    def keeps(images, **given):
        return suited_to_length(Pretraining(method="distil", init="a", **given), images).keep_teacher

    assert [keeps(2000), keeps(2000, epochs=1), keeps(80_000)] == [True, False, False]
    assert [keeps(2000, keep_teacher=False), keeps(80_000, keep_teacher=True)] == [False, True]


def test_a_run_of_the_last_release_keeps_its_method_momentum_wait_and_patience(monkeypatch):
    shutil.copytree(RELEASE / "mae-stopped", "mae")
    run = json.loads(Path("mae/run.json").read_text())
    run["identity"]["init"] = "vit-b-dinov3"
    Path("mae/run.json").write_text(json.dumps(run))
    assert load_recipe(None, {"init": "vit-b-dinov3"}, Path("mae")).method == "mae"

    shutil.copytree(RELEASE / "dino-stopped", "dino")
    settings = suited_to_length(load_recipe(RELEASE / "dino.toml", {}, Path("dino")), 12)
    assert settings.teacher_momentum == 0.994

    monkeypatch.setattr("uwfmil.pretrain.loop.checkpoint.PretrainState.restore", lambda *_: False)
    long = tiny(epochs=10_000, crops=1, frozen_share=0.1)
    schedule = trainer_for(RELEASE / "shards", long, "dino").schedule
    assert schedule.encoder_rate(399) == schedule.learning_rate(399)
    assert schedule.is_out_of_patience(epoch=6, best_epoch=1)


def test_colour_shards_are_shown_as_a_sweep_at_another_size_would_show_their_images(cohort):
    uwfmil("shard", cohort, "--set=size=224", "--set=colour=rgb", "--workers=1")
    with mock.patch("uwfmil.workflows.pretrain.plan.start", return_value=False):
        uwfmil("pretrain", "--set=size=448", "--set=colour=grey", "--dry-run")
    index = read_index(Path("shards"))
    pretext = tiny_pretext(size=448, colour="grey", crops=1)
    shown = []
    with mock.patch.object(type(pretext), "draw_views", lambda _, pixels, rng: shown.append(pixels) or []):
        next(Feed(index, "val", pretext).batches(0, [(0, 1)], 0, CPU))
    swept = [load_canvas(path, Images(size=448)).pixels for path in cohort.parent.glob("images/*")]
    assert min(np.abs(shown[0].astype(int) - pixels).mean() for pixels in swept) < 2
    assert sweep_settings(pretext.settings, index) == {"images.size": 448}
