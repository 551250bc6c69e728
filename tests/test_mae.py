"""The model, the schedule and the crops."""

import math
import shutil
from pathlib import Path

import numpy as np
import pytest
import timm
import torch
from safetensors.torch import save_file
from support import noise, pinned

from uwfmil.core.errors import WorkError
from uwfmil.pretrain.crops import Crops, draw_crops, load
from uwfmil.pretrain.mae import build_mae
from uwfmil.pretrain.schedule import Schedule
from uwfmil.pretrain.settings import Pretraining
from uwfmil.shards.index import read_index

CROPS = torch.from_numpy(noise(2, 224, 224))
ORDER = torch.rand(2, 196, generator=torch.Generator().manual_seed(0)).argsort(dim=1)


@torch.no_grad()
def test_the_loss_is_that_of_the_plain_model():
    """Which embeds every patch, puts the tokens back in order, and decodes them all."""
    mae, _ = build_mae("tiny", None, False)
    vit, image, losses = mae.encoder, CROPS[:, None] / 127.5 - 1, []
    for one, order in zip(image, ORDER, strict=True):
        tokens = vit._pos_embed(vit.patch_embed(one[None]))[0]
        latent = mae.to_decoder(vit.norm(vit.blocks(tokens[None, [0, *(order[:49] + 1)]])))[0]
        full = mae.mask_token[0].repeat(197, 1)
        full[[0, *(order[:49] + 1)]] = latent
        predicted = mae.to_pixels(mae.decoder_norm(mae.decoder(full[None] + mae.decoder_positions)))[0, 1:]
        target = torch.nn.functional.unfold(one, 16, stride=16).T
        losses.append((predicted - target)[order[49:]].square().mean())
    torch.testing.assert_close(mae(CROPS, ORDER, 49), torch.stack(losses))


def test_the_default_is_the_papers_vit_s():
    vit = build_mae(Pretraining().model, None, False)[0].encoder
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
def test_init_folds_published_weights_to_one_channel():
    name = "vit_tiny_patch16_224.augreg_in21k_ft_in1k"
    published = timm.create_model(name).eval()
    save_file(published.state_dict(), "w.safetensors")
    mae, _ = build_mae("tiny", pinned(f"timm:{name}", "w.safetensors"), False)
    expected = published.forward_features((CROPS[:, None] / 127.5 - 1).expand(-1, 3, -1, -1))
    every = torch.arange(196).expand(2, -1)
    torch.testing.assert_close(mae.encode(mae.patchify(CROPS) / 127.5 - 1, every), expected, atol=1e-4, rtol=1e-4)


def test_the_schedule():
    schedule = Schedule(Pretraining(), 80_005)
    assert (schedule.steps, schedule.remainder) == (5000, 5)
    rates = [schedule.learning_rate(step) for step in (12_499, 25_000, 137_500, 249_999)]
    assert rates == pytest.approx([5e-6, 1e-5, 5e-6, 0], abs=1e-12)
    scaled = Schedule(
        Pretraining(batch_size=2048, learning_rate=1.5e-4, scale_learning_rate=True, warmup_epochs=0), 80_000
    )
    assert math.isclose(scaled.learning_rate(0), 1.2e-3)
    assert [scaled.passes(ranks) for ranks in (1, 3, 8)] == [8, 3, 1]


def test_crops_that_are_over_30_percent_black_are_drawn_again():
    image = np.zeros((448, 448), np.uint8)
    image[:, 200:] = 11
    crops = draw_crops(image, 8, 0.3, np.random.default_rng(0))
    assert len(crops) == 8
    assert all((crop <= 10).mean() <= 0.3 for crop in crops)
    assert draw_crops(np.full((448, 448), 10), 8, 0.3, np.random.default_rng(0)) == []


def test_each_epoch_sees_each_image_once_in_a_new_order_on_any_ranks(shards):
    index, how = read_index(shards), Pretraining(batch_size=20)
    data, schedule = Crops(index, "train", how, 196), Schedule(how, index.count("train"))
    orders = [data.image_order(epoch).tolist() for epoch in (1, 2, 1)]
    assert orders[0] == orders[2] != orders[1]
    assert sorted(orders[1]) == list(range(index.count("train")))
    whole = data.batch(1, *schedule.span(1, 0, 1))
    parts = [data.batch(1, *schedule.span(1, rank, 3)) for rank in range(3)]
    assert all(torch.equal(torch.cat(pieces), tensor) for tensor, *pieces in zip(whole, *parts, strict=True))
    assert data.batch(1, 5, 5).weight.tolist() == [0]


def test_damage_that_appears_during_a_run_is_named(shards):
    index = read_index(Path(shutil.copytree(shards, "s")))
    with Path("s/val-000000.tar").open("r+b") as file:
        file.seek(1000)
        file.write(b"damage")
    with pytest.raises(WorkError, match=r"^Damaged shards: val-000000\.tar"):
        list(load(Crops(index, "val", Pretraining(), 196), [(0, 0, 8)], 1, False))
