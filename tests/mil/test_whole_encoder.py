"""Tuning a whole encoder from pixels."""

import copy
import math

import numpy as np
import pytest
import torch
from pixel_files import CNN, SIZE, TRAIN, VIT, generated, state_of, tuned_method, whole_trainer
from support import noise
from torch.nn import functional as F
from torchvision.transforms import functional as vision

from uwfmil.core.errors import Interrupted
from uwfmil.core.stop import Stop
from uwfmil.encoders.whole import WholeNetwork
from uwfmil.mil import cpu_tuning
from uwfmil.mil.augmentation import augmented, draw_colours, draw_moves, moved, recoloured
from uwfmil.mil.learning_rates import encoder_rates


def normalised(tiles, model):
    return vision.normalize(tiles / 255, model.pretrained_cfg["mean"], model.pretrained_cfg["std"])


def test_it_equals_a_plain_loop_with_adamw_a_schedule_and_clipping():
    weights, plain = generated(CNN)
    finetune = {"augment": "none", "learning_rate": 1e-4, "weight_decay": 1, "warmup": 0.4}
    ours = whole_trainer(weights, head={"epochs": 1}, finetune=finetune)
    start = copy.deepcopy(plain)
    plain.fc = torch.nn.Sequential(copy.deepcopy(ours.model.head.norm), copy.deepcopy(ours.model.head.classifier))
    body = [each for name, each in plain.named_parameters() if not name.startswith("fc.")]
    groups = [
        {"params": plain.fc.parameters(), "lr": 2e-4, "weight_decay": 0},
        {"params": [each for each in body if each.ndim > 1], "weight_decay": 1},
        {"params": [each for each in body if each.ndim == 1], "weight_decay": 0},
    ]
    optimiser = torch.optim.AdamW(groups, 1e-4)
    shares = [0.5, 1, 1, 0.75, 0.25, 0]
    schedule = torch.optim.lr_scheduler.LambdaLR(optimiser, shares.__getitem__)
    for rows in np.random.default_rng([0, 0]).permutation(TRAIN).reshape(-1, 16):
        x = normalised(torch.cat([bag.tiles for bag in ours.bags.read(rows)]), plain)
        optimiser.zero_grad()
        (F.mse_loss(plain(x)[:, 0], torch.tensor(rows % 3 - 1.0).float()) / 2).backward()
        torch.nn.utils.clip_grad_norm_(plain.parameters(), 1)
        optimiser.step()
        schedule.step()

    held_out = ours.fit().held_out.outputs
    tuned = ours.model.tail.module
    for name in ("layer1.0.conv1.weight", "layer4.0.conv2.weight", "bn1.running_var"):
        before, expected, found = (model.state_dict()[name] for model in (start, plain, tuned))
        assert (found - expected).norm() < 0.03 * (before - expected).norm()
    x = normalised(torch.cat([bag.tiles for bag in ours.bags.read(ours.problem.val.rows)]), plain)
    assert held_out == pytest.approx(plain.eval()(x).detach().numpy(), abs=2e-3)


@pytest.mark.parametrize("architecture", [CNN, VIT])
def test_it_resumes_to_the_same_bits_after_every_window(architecture, monkeypatch):
    features = WholeNetwork.features  # with dropout, as some networks have
    monkeypatch.setattr(WholeNetwork, "features", lambda self, x: F.dropout(features(self, x), 0.1, self.training))
    weights, _ = generated(architecture)
    whole = whole_trainer(weights, head={"epochs": 2})
    expected = whole.fit()
    stop = Stop()
    stop.request()
    for _ in range(4):
        with pytest.raises(Interrupted):
            whole_trainer(weights, stop, head={"epochs": 2}).fit()
    resumed = whole_trainer(weights, head={"epochs": 2})
    found = resumed.fit()
    torch.testing.assert_close(state_of(resumed), state_of(whole), atol=0, rtol=0)
    assert found.about == expected.about and found.decision == expected.decision


def test_the_best_epoch_comes_back_with_its_batch_norms(monkeypatch):
    ours = whole_trainer(generated(CNN)[0], head={"epochs": 2})
    states = []
    monkeypatch.setattr(ours, "_beats_the_best", lambda _: states.append(state_of(ours)) or len(states) == 1)
    ours.fit()
    assert len(ours.state) > len(ours.parameters) and not torch.equal(states[0][-3], states[1][-3])
    torch.testing.assert_close(state_of(ours), states[0], atol=0, rtol=0)


def test_a_tie_on_validation_goes_to_the_later_epoch(monkeypatch):
    ours = whole_trainer(generated(CNN)[0], head={"epochs": 3})
    scores = iter([1.0, 1.0, 0.9])
    monkeypatch.setattr(type(ours.problem.target), "score", lambda *_: {"qwk": next(scores)})
    assert ours.fit().about["best_epoch"] == 2


@pytest.mark.parametrize(("architecture", "least"), [(CNN, 4), (VIT, 1)])
def test_a_cpu_takes_fewer_tiles_the_more_memory_each_needs(architecture, least, monkeypatch):
    weights, _ = generated(architecture)
    small, large = (whole_trainer(weights, images={"size": size}).backoff.max_tiles for size in (64, 128))
    assert small / large == pytest.approx(4, rel=0.15)
    monkeypatch.setattr(cpu_tuning, "MAX_KEPT_BYTES", 1)
    assert whole_trainer(weights).backoff.max_tiles == least


def test_a_vit_that_runs_out_of_memory_takes_the_same_steps(monkeypatch, capsys):
    weights, _ = generated(VIT)
    expected = whole_trainer(weights, head={"epochs": 1}).fit().held_out.outputs
    forward = WholeNetwork.forward

    def small(self, tiles):
        if len(tiles) > 5:
            raise torch.OutOfMemoryError
        return forward(self, tiles)

    monkeypatch.setattr(WholeNetwork, "forward", small)
    assert whole_trainer(weights, head={"epochs": 1}).fit().held_out.outputs == pytest.approx(expected, abs=1e-3)
    assert "fine-tuning now takes 4 tiles" in capsys.readouterr().err


def test_too_few_tiles_leave_the_batch_norms_statistics_alone():
    ours = whole_trainer(generated(CNN)[0], head={"batch_size": 1})
    before = state_of(ours)
    ours.train_window(np.arange(2), np.arange(2), np.random.default_rng(0))
    changed = [not torch.equal(old, new) for old, new in zip(before, state_of(ours), strict=True)]
    assert changed[-1] is False and not any(changed[len(ours.parameters) :]) and any(changed[4:])


def test_a_prediction_is_the_same_for_every_flip_unless_sides_matter():
    weights, _ = generated(CNN)
    tile = torch.from_numpy(noise(1, 3, SIZE, SIZE))
    flipping, upright = (whole_trainer(weights, finetune={"augment": kind}).model.tail for kind in ("full", "upright"))
    expected = torch.stack([upright(tile.flip(axes)) for axes in ((), (2,), (3,), (2, 3))]).mean(dim=0)
    torch.testing.assert_close(flipping(tile.flip(3)), expected)
    assert not torch.allclose(upright(tile), expected, atol=1e-3)


def test_each_kind_of_network_gets_its_own_rates():
    cnn, vit = (whole_trainer(generated(name)[0]) for name in (CNN, VIT))
    assert vit.about["tuning"] == {"learning_rate": 1e-4, "layer_decay": 0.75, "input_size": SIZE}
    rate_of = {parameter: group["peak_lr"] for group in vit.groups for parameter in group["params"]}
    module = vit.model.tail.module
    found = [rate_of[each] for each in (module.pos_embed, module.blocks[-2].attn.qkv.weight, module.norm.weight)]
    assert found == pytest.approx([1e-4 * 0.75 ** len(module.blocks), 0.75e-4, 1e-4])

    def rate_at(size):
        for parameter in cnn.model.tail.parameters():
            torch.nn.init.constant_(parameter, size)
        return encoder_rates(tuned_method().finetune, cnn.model.tail)

    assert [rate_at(0.015), rate_at(0.25)] == [(1e-4, 1), (1e-3, 1)]


def test_moves_are_torchs_own_affine_maps():
    tiles = torch.from_numpy(noise(5, 3, 40, 40))
    moves = torch.tensor(draw_moves(5, np.random.default_rng(0), upright=False)).float()
    expected = F.grid_sample(tiles.float(), F.affine_grid(moves, list(tiles.shape), False), align_corners=False)
    torch.testing.assert_close(moved(tiles, moves, "zeros"), expected, atol=0.01, rtol=0)

    linear = draw_moves(2000, np.random.default_rng(0), upright=False)[:, :, :2]
    zooms = np.abs(np.linalg.det(linear)) ** -0.5
    assert (zooms.min(), zooms.max()) == pytest.approx((0.9, 1.1), abs=0.01)
    assert (np.linalg.det(linear) < 0).mean() == pytest.approx(0.5, abs=0.05)
    assert np.arctan2(linear[:, 1, 0], linear[:, 1, 1]).std() == pytest.approx(math.pi / 3**0.5, rel=0.05)


@pytest.mark.parametrize("channels", [1, 3])
def test_colours_are_torchvisions(channels):
    x = 60 + torch.from_numpy(noise(1, channels, 16, 16)) / 4
    brightness, contrast, saturation = np.random.default_rng(1).uniform(0.8, 1.2, 3)
    expected = vision.adjust_saturation(x / 255, saturation)
    expected = 255 * vision.adjust_brightness(vision.adjust_contrast(expected, contrast), brightness)
    found = recoloured(x, torch.tensor(draw_colours(1, channels, np.random.default_rng(1))).float())
    assert (found - expected).abs().max() < 0.55


def test_upright_tiles_keep_their_sides_and_inner_tiles_get_no_frame():
    tiles = torch.full((50, 1, 32, 32), 60, dtype=torch.uint8)
    tiles[..., :16, :16] = 200
    upright = augmented(tiles, np.random.default_rng(0), upright=True, are_whole_images=True)
    assert (upright[:, 0, 8, 8] > 120).all() and (upright[:, 0, 8, 24] < 120).all()
    assert augmented(tiles, np.random.default_rng(0), upright=False, are_whole_images=False).min() > 30
