"""The encoder of the recipe best, against direct forward passes."""

import pytest
import timm
import torch
from safetensors.torch import save_file
from support import noise, pinned
from test_families import TINY, shrink
from torch.nn import functional as F

from uwfmil.encoders import trial
from uwfmil.encoders.encoder import Encoder
from uwfmil.encoders.feature_blocks import block_columns
from uwfmil.encoders.multiscale import MultiscaleEncoder
from uwfmil.encoders.settings import Encoding, Use

CPU = torch.device("cpu")
TILES = torch.from_numpy(noise(2, 3, 224, 224))


def saved(name):
    model = timm.create_model(name).eval()
    save_file({key: value.contiguous() for key, value in model.state_dict().items()}, "w.safetensors")
    return model, pinned(f"timm:{name}", "w.safetensors")


def by_block(encoder):
    features = encoder(TILES)["multiscale"]
    columns = block_columns(encoder.feature_blocks)
    assert columns[-1].stop == features.shape[1]
    return {block[:3]: features[:, own] for block, own in zip(encoder.feature_blocks, columns, strict=True)}


@torch.no_grad()
def test_a_cnn_gives_each_stage_s_mean_and_maximum_in_colour_and_in_half_size_grey():
    model, weights = saved("test_resnet.r160_in1k")
    found = by_block(MultiscaleEncoder(weights, CPU, "fp32", "paper", channels=3))
    colour = TILES / 127.5 - 1
    grey = (colour * torch.tensor([0.299, 0.587, 0.114]).view(3, 1, 1)).sum(dim=1, keepdim=True)
    half = F.interpolate(grey, 112, mode="bilinear", antialias=True).expand(-1, 3, -1, -1)
    assert len(found) == 16
    for view, x in {"colour": colour, "half-size grey": half}.items():
        for depth, stage in enumerate(model.forward_intermediates(x, 4, intermediates_only=True), 1):
            torch.testing.assert_close(found[view, f"depth {depth}", "mean"], stage.mean((2, 3)), atol=1e-4, rtol=0)
            torch.testing.assert_close(found[view, f"depth {depth}", "max"], stage.amax((2, 3)), atol=1e-4, rtol=0)


@torch.no_grad()
def test_a_vit_of_few_blocks_gives_them_all_and_its_class_token(monkeypatch):
    shrink(monkeypatch, TINY)
    _, weights = saved("vit_small_patch14_dinov2.lvd142m")
    encoder = MultiscaleEncoder(weights, CPU, "fp32", "paper", channels=3)
    found = by_block(encoder)
    plain = Encoder(weights, CPU, "fp32", "paper")(TILES)
    assert [maps.shape[-1] for maps in encoder.feature_maps(TILES)] == [16, 16, 1, 8, 8, 1]
    torch.testing.assert_close(found["colour", "embedding", "mean"], plain["cls"])
    torch.testing.assert_close(found["colour", "depth 2", "mean"], plain["mean"])


def test_a_network_that_gives_no_maps_gives_its_embedding(monkeypatch):
    shrink(monkeypatch, {"depth": 1})
    _, weights = saved("xcit_nano_12_p16_224.fb_in1k")
    found = by_block(MultiscaleEncoder(weights, CPU, "fp32", "paper", channels=3))
    torch.testing.assert_close(
        found["colour", "embedding", "mean"], Encoder(weights, CPU, "fp32", "paper")(TILES)["cls"]
    )


def test_an_encoder_of_one_channel_is_shown_grey(encoder):
    found = by_block(MultiscaleEncoder(pinned(str(encoder)), CPU, "fp32", "auto", channels=3))
    assert {view for view, _, _ in found} == {"grey", "half-size grey"}


def test_a_lower_precision_gives_nearly_the_same(encoder):
    weights = pinned(str(encoder))
    exact, rough = (MultiscaleEncoder(weights, CPU, each, "auto", 3)(TILES)["multiscale"] for each in ("fp32", "bf16"))
    assert rough.dtype == torch.float32
    assert torch.cosine_similarity(exact, rough).min() > 0.99


@pytest.mark.parametrize(("normalise", "loads"), [("auto", 0), ("encoder", 1)])
def test_planning_loads_a_published_cnn_only_if_it_could_be_refused(normalise, loads, monkeypatch):
    _, weights = saved("test_resnet.r160_in1k")
    tried = []
    monkeypatch.setattr(trial, "_try_use", lambda *given: tried.append(given) or {})
    trial.checked_weights(weights, [Use(Encoding(multiscale=True, normalise=normalise), channels=3)], None)
    assert len(tried) == loads
