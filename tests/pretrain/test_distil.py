"""Distillation: its targets, its heads, what it keeps of the teacher, and its resuming."""

import os
import signal
from pathlib import Path

import numpy as np
import pytest
import timm
import torch
from pretexts import CPU, assert_same_run, batch_of, distilling, metrics, progress, timm_start, tiny, trainer_for
from safetensors.torch import save_file
from sklearn.linear_model import Ridge
from support import CLASSES, InputError, children, noise, pinned, spawn, uwfmil, wait_for, write_encoder

from uwfmil.encoders.encoder import DTYPES, Encoder
from uwfmil.pretrain.backbone.vit import patchify
from uwfmil.pretrain.loop.step import make_optimiser
from uwfmil.pretrain.methods.distil_head import Moments, TokenHead
from uwfmil.pretrain.methods.distil_views import student_tile, teacher_tile
from uwfmil.pretrain.methods.pretext import build_pretext
from uwfmil.pretrain.methods.teacher import KEPT_OUTPUTS, Teacher

TILES = torch.from_numpy(noise(3, 1, 224, 224))


@pytest.fixture
def teacher():
    return pinned(str(write_encoder(Path("teacher"), seed=1)))


def counting_tiles(monkeypatch):
    counts, compute = [], Teacher._compute
    monkeypatch.setattr(Teacher, "_compute", lambda self, *given: counts.append(len(given[0])) or compute(self, *given))
    return counts


def test_the_targets_are_the_teachers_features_on_the_students_grid(monkeypatch):
    weights = timm_start("vit_small_patch14_reg4_dinov2.lvd142m", monkeypatch)
    swept = Encoder(weights, CPU, "fp32", "encoder")(TILES)
    teacher = Teacher(weights, CPU, "fp32")
    own, coarser = teacher.tokens(TILES, 16).float(), teacher.tokens(TILES, 14).float()
    torch.testing.assert_close(own[:, 0], swept["cls"], atol=4e-3, rtol=0)
    torch.testing.assert_close(own[:, 1:].mean(dim=1), swept["mean"], atol=4e-3, rtol=0)
    assert coarser.shape == (3, 197, 48)
    # The top right corner stays the top right corner.
    assert torch.cosine_similarity(coarser[0, 14], own[0, 1:]).argmax() == 15


def test_a_teacher_that_is_no_vit_is_refused():
    save_file(timm.create_model("test_resnet").state_dict(), "cnn.safetensors")
    with pytest.raises(InputError, match="--teacher takes a ViT"):
        Teacher(pinned("timm:test_resnet.r160_in1k", "cnn.safetensors"), CPU, "fp32")


def test_kept_tokens_are_the_fresh_ones_and_a_damaged_file_is_made_again(teacher, monkeypatch):
    fresh = Teacher(teacher, CPU, "fp32").tokens(TILES, 14)
    counts = counting_tiles(monkeypatch)
    keeping = Teacher(teacher, CPU, "fp32", Path("kept"))
    keeping.tokens(TILES[1:2], 14)
    assert torch.equal(keeping.tokens(TILES, 14), fresh)
    assert torch.equal(keeping.tokens(TILES, 14), fresh)
    next(Path("kept").iterdir()).write_bytes(b"")
    assert torch.equal(keeping.tokens(TILES, 14), fresh)
    assert counts == [1, 2, 1]
    another = Teacher(pinned(str(write_encoder(Path("another"), seed=2))), CPU, "fp32", Path("kept"))
    assert not torch.equal(another.tokens(TILES, 14), fresh)


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
@pytest.mark.parametrize("folder", [None, Path("kept")])
def test_the_students_autocast_does_not_reach_the_teacher(teacher, precision, folder):
    expected = Teacher(teacher, CPU, precision).tokens(TILES[:2], 7)
    with torch.autocast("cpu", DTYPES[precision]):
        assert torch.equal(Teacher(teacher, CPU, precision, folder).tokens(TILES[:2], 7), expected)


def test_each_of_the_students_patches_is_paired_with_the_one_that_shows_the_same_retina(teacher, encoder, monkeypatch):
    """A stand-in for the ViT gives each patch's mean, which the teacher's tile must match place by place."""
    monkeypatch.setattr("uwfmil.pretrain.methods.distil_views.MAX_GAIN", 1)
    monkeypatch.setattr("uwfmil.pretrain.methods.distil_views.MAX_GAMMA", 1)
    settings = tiny(method="distil", init="a", crops=16)
    student = build_pretext(settings, pinned(str(encoder)), 1, teacher=Teacher(teacher, CPU, "fp32"))

    def means(tiles):
        return torch.nn.functional.pad(patchify(tiles, 16).float().mean(dim=3), (0, 0, 1, 0))

    monkeypatch.setattr(student, "tokens", means)
    views = batch_of(student).views
    assert len(views["places"].unique(dim=0)) == 8
    torch.testing.assert_close(*student._paired_tokens(views | {"targets": means(views["teacher"])})["patch"])


def test_half_of_the_tiles_are_at_the_sweeps_scale_and_the_rest_zoom_in_or_out():
    canvas, rng = np.full((1, 1024, 1024), 60, np.uint8), np.random.default_rng(0)
    canvas[:, 492:532, 592:632] = 200  # in the middle of the crop
    areas = np.array([(teacher_tile(canvas, (400, 500), 2, rng) > 130).sum() for _ in range(100)])
    assert 0.4 < (areas == 1600).mean() < 0.65 and 380 < areas.min() < 500 and 5000 < areas.max() < 6600
    for _ in range(20):
        assert teacher_tile(canvas[:, :300, :300], (76, 0), 30, rng).shape == (1, 224, 224)
    assert student_tile(np.zeros((1, 224, 224), np.uint8), 14, rng)[0].max() == 0  # the frame stays black


def test_the_student_sees_half_of_the_colour_tiles_in_grey():
    red, rng = np.zeros((3, 224, 224), np.uint8), np.random.default_rng(0)
    red[0] = 200
    pixels = np.array([student_tile(red, 14, rng)[0][:, 0, 0] for _ in range(100)])
    is_grey = (pixels == pixels[:, :1]).all(axis=1)
    assert 0.4 < is_grey.mean() < 0.65
    assert np.median(pixels[is_grey]) == pytest.approx(0.299 * 200, abs=6)
    assert not pixels[~is_grey, 1:].any()


def test_a_head_is_fitted_as_ridge_regression_would_fit_it():
    rng = np.random.default_rng(0)
    student = rng.normal(5, 2, (30, 4, 6))
    teacher = student @ rng.normal(size=(6, 3)) + rng.normal(size=(30, 4, 3)) + 50 * rng.normal(size=(4, 3))
    ours, theirs = torch.tensor(student), torch.tensor(teacher)
    head = TokenHead(6, 3, places=4)
    head.fit(Moments.of(ours[:7], theirs[:7]).plus(Moments.of(ours[7:], theirs[7:])))

    inputs = student.reshape(-1, 6) / np.sqrt(student.reshape(-1, 6).var(axis=0).mean())
    wanted = (teacher - teacher.mean(axis=0)).reshape(-1, 3)
    wanted /= wanted.std(axis=0)
    missed = Ridge(alpha=6).fit(inputs, wanted).predict(inputs) - wanted
    assert head(ours.float(), theirs.float()).mean().item() == pytest.approx(np.square(missed).mean(), rel=1e-4)


@pytest.mark.parametrize(
    ("name", "adapt"), [("vit_base_patch16_siglip_224.webli", "full"), ("vit_base_patch16_dinov3.lvd1689m", "lora")]
)
def test_every_weight_that_trains_gets_a_gradient(name, adapt, teacher, monkeypatch):
    """Several ranks would wait for ever on one that got none."""
    settings = tiny(method="distil", init="a", adapt=adapt, crops=1)
    student = build_pretext(settings, timm_start(name, monkeypatch), 1, teacher=Teacher(teacher, CPU, "fp32"))
    student(student.random_batch(1, 0, CPU))["loss"].backward()
    groups = make_optimiser(student).param_groups
    assert all(parameter.grad is not None for group in groups for parameter in group["params"])


@pytest.mark.parametrize(("keeps", "tiles"), [(True, 24), (False, 24 + 2 * 24)])
def test_the_teacher_sees_each_kept_tile_once(shards, encoder, teacher, keeps, tiles, monkeypatch):
    settings = tiny(method="distil", init="a", epochs=2, crops=1, batch_size=6, keep_teacher=keeps)
    trainer = trainer_for(shards, settings, start=pinned(str(encoder)), teacher=teacher)
    counts = counting_tiles(monkeypatch)
    trainer.score_the_start()
    assert trainer.pretext.heads["patch"].teacher_means.any()
    for _ in range(2):
        trainer.train_epoch()
        trainer.progress.start_next_epoch()
    assert sum(counts) == tiles
    assert Path("out", KEPT_OUTPUTS).exists() == keeps
    assert not any("teacher." in name for name in trainer.pretext.trained_state())


@pytest.mark.xdist_group("pretrain")
def test_two_ranks_resume_bit_for_bit_and_agree_with_one(shards, encoder, cohort, teacher):
    command = (*distilling(shards, encoder, teacher.name), "--probe", cohort, *CLASSES, "--set=probe_images=16")
    assert "exported with" in uwfmil(*command, "--processes=2", "--out", "whole").out
    losses = [line["train_loss"] for line in metrics("whole")[1:]]
    assert losses[1] < losses[0]
    assert Path("whole/views.png").stat().st_size > 5000 and not Path("whole", KEPT_OUTPUTS).exists()

    command += ("--processes=2", "--out", "out")
    process = spawn(*command)
    wait_for(lambda: progress() >= (0, 2), "the second step")
    os.kill(children(process)[1], signal.SIGKILL)
    assert process.wait() == 1 and progress() < (2, 0)
    for lost in sorted(Path("out", KEPT_OUTPUTS).iterdir())[::3]:
        lost.unlink()
    uwfmil(*command)
    assert_same_run("out", "whole")

    settings = tiny(method="distil", init="a", epochs=2, batch_size=6, crops=2, keep_teacher=True, micro_batch=4)
    trainer_for(shards, settings, "one", pinned(str(encoder)), teacher=teacher).run()
    assert [line["train_loss"] for line in metrics("one")] == pytest.approx(losses, rel=1e-3)

    write_encoder(Path("teacher"), seed=2)
    assert "(teacher weights)" in uwfmil(*command, expect=2).err
