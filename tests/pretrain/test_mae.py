"""The model, the schedule and the crops."""

import math

import numpy as np
import pytest
import torch
from pretexts import timm_start, tiny
from support import noise

from uwfmil.encoders.sources.registry import load_network
from uwfmil.pretrain.backbone.vit import patchify
from uwfmil.pretrain.methods.pretext import Batch, build_pretext, find_crops
from uwfmil.pretrain.schedule import Schedule
from uwfmil.pretrain.settings import Pretraining

CROPS = torch.from_numpy(noise(2, 1, 224, 224))
ORDER = torch.rand(2, 196, generator=torch.Generator().manual_seed(0)).argsort(dim=1)


@torch.no_grad()
def test_the_loss_is_that_of_the_plain_model():
    """Which embeds every patch, puts the tokens back in order, and decodes them all."""
    mae = build_pretext(Pretraining(model="tiny"), None, channels=1)
    vit, image, losses = mae.encoder, CROPS / 127.5 - 1, []
    for one, order in zip(image, ORDER, strict=True):
        tokens = vit._pos_embed(vit.patch_embed(one[None]))[0]
        latent = mae.to_decoder(vit.norm(vit.blocks(tokens[None, [0, *(order[:49] + 1)]])))[0]
        full = mae.mask_token[0].repeat(197, 1)
        full[[0, *(order[:49] + 1)]] = latent
        predicted = mae.to_pixels(mae.decoder_norm(mae.decoder(full[None] + mae.decoder_positions)))[0, 1:]
        target = torch.nn.functional.unfold(one, 16, stride=16).T
        losses.append((predicted - target)[order[49:]].square().mean())
    batch = Batch({"crops": CROPS, "order": ORDER}, torch.ones(2), torch.arange(2), 2)
    found = [mae(batch._replace(weight=weight))["loss"] for weight in torch.eye(2)]
    torch.testing.assert_close(found, losses)


def test_the_default_is_the_papers_vit_s():
    vit = build_pretext(Pretraining(model=Pretraining().model), None, channels=1).encoder
    assert (len(vit.blocks), vit.blocks[0].attn.num_heads, *vit.patch_embed.proj.weight.shape) == (
        12,
        6,
        384,
        1,
        16,
        16,
    )
    assert not vit.pos_embed.requires_grad


@torch.no_grad()
def test_a_start_in_the_first_format_is_folded_to_one_channel(monkeypatch):
    start = timm_start("vit_tiny_patch16_224.augreg_in21k_ft_in1k", monkeypatch)
    mae = build_pretext(tiny(init=start.name, adapt="full"), start, 1, first_format=True)
    expected = load_network(start).module.forward_features((CROPS / 127.5 - 1).expand(-1, 3, -1, -1))
    every = torch.arange(196).expand(2, -1)
    torch.testing.assert_close(mae.encode(patchify(CROPS, 16), every), expected, atol=1e-4, rtol=1e-4)
    assert (mae.recipe["pooling"], mae.recipe["arguments"]["in_chans"]) == ("mean", 1)


def test_the_schedule():
    schedule = Schedule(Pretraining(), 80_005)
    assert (schedule.steps, schedule.remainder) == (5000, 5)
    rates = [schedule.learning_rate(step) for step in (12_499, 25_000, 137_500, 249_999)]
    assert rates == pytest.approx([5e-6, 1e-5, 5e-6, 0], abs=1e-12)
    scaled = Schedule(
        Pretraining(batch_size=2048, learning_rate=1.5e-4, scale_learning_rate=True, warmup_epochs=0), 80_000
    )
    assert math.isclose(scaled.learning_rate(0), 1.2e-3)
    assert [len(scaled.passes(0, ranks, 1)) for ranks in (1, 3, 8)] == [8, 3, 1]
    assert Schedule(Pretraining(batch_size=40, micro_batch=9), 100).passes(1, 2, 16) == [(40, 56), (56, 72), (72, 80)]


def test_the_defaults_suit_the_run():
    assert [Pretraining(epochs=epochs).warmup_epochs for epochs in (50, 2)] == [5, 0.2]
    assert [Pretraining(batch_size=batch).learning_rate for batch in (128, 512)] == [1e-5, 2e-5]
    assert Pretraining(batch_size=512, learning_rate=3e-5, epochs=2, warmup_epochs=1).learning_rate == 3e-5
    adapting = Schedule(Pretraining(init="vit-b-dinov3", epochs=1), 1600)
    shares = [adapting.encoder_rate(step) / adapting.learning_rate(step) for step in (0, 9, 10, 19, 99)]
    assert shares == pytest.approx([0, 0, 0.01, 0.1, 0.1])


def test_crops_that_are_over_30_percent_black_are_drawn_again():
    image = np.zeros((1, 448, 448), np.uint8)
    image[..., 200:] = 11
    corners = find_crops(image, 8, 0.3, np.random.default_rng(0))
    assert len(corners) == 8
    assert all((image[0, y : y + 224, x : x + 224] <= 10).mean() <= 0.3 for y, x in corners)
    assert find_crops(np.full((1, 448, 448), 10), 8, 0.3, np.random.default_rng(0)) == []
    no_blue = np.concatenate([image, image, 0 * image])
    assert find_crops(no_blue, 8, 0.3, np.random.default_rng(0)) == corners
