"""One small model of each family, against a direct forward pass."""

from functools import partial
from pathlib import Path

import pytest
import timm
import torch
import torchvision
import transformers
from safetensors.torch import save_file
from support import cosine, pinned
from test_encoders import CPU, INPUT, SMALL_VIT, TILES, disturbed
from torch import nn
from torch.nn import functional as F

from uwfmil.core.errors import InputError
from uwfmil.encoders.encoder import Encoder
from uwfmil.encoders.settings import Encoding
from uwfmil.encoders.trial import Use, checked_weights
from uwfmil.features.cache import feature_store
from uwfmil.method import Method

TINY = {"embed_dim": 32, "depth": 2, "num_heads": 2}
# A name, what shrinks it, and the pooling that is its own.
TIMM = {
    "vit_base_patch16_siglip_224.webli": (TINY, "own"),
    "vit_base_patch16_siglip_384.webli": (TINY, "own"),
    "vit_large_patch14_clip_336.openai": (TINY, "cls"),
    "deit_tiny_distilled_patch16_224.fb_in1k": ({"depth": 2}, "own"),
    "beit_base_patch16_384.in22k_ft_in22k_in1k": (TINY, "mean"),
    "eva02_tiny_patch14_224.mim_in22k": ({"depth": 2}, "mean"),
    "xcit_nano_12_p16_224.fb_in1k": ({"depth": 2}, "cls"),
    "cait_xxs24_384.fb_dist_in1k": ({"depth": 2}, "cls"),
    "swin_base_patch4_window12_384.ms_in1k": ({"embed_dim": 32, "depths": (1, 1, 1, 1)}, "mean"),
    "maxvit_nano_rw_256.sw_in1k": ({}, "mean"),
    "mixer_s32_224.untrained": ({}, "mean"),
    "test_convnext.r160_in1k": ({}, "mean"),
    "mobilenetv3_small_050.lamb_in1k": ({}, "mean"),
}


def shrink(monkeypatch, changes):
    monkeypatch.setattr(timm, "create_model", partial(timm.create_model, **changes))


@pytest.mark.slow
@pytest.mark.parametrize("name", TIMM)
@torch.no_grad()
def test_each_timm_model_gives_its_own_embedding(name, monkeypatch):
    changes, pooling = TIMM[name]
    shrink(monkeypatch, changes)
    save_file({k: v.contiguous() for k, v in disturbed(timm.create_model(name)).state_dict().items()}, "w.safetensors")
    encoder = Encoder(checked_weights(pinned(f"timm:{name}", "w.safetensors"), [], None), CPU, "fp32", "paper")
    size = 384 if "cait" in name else 224  # timm cannot resample its positions
    sized = {"img_size": size} if timm.get_pretrained_cfg(name).fixed_input_size else {}
    model = timm.create_model(name, pretrained=True, pretrained_cfg_overlay={"file": "w.safetensors"}, **sized).eval()
    x = F.interpolate(INPUT, size, mode="bilinear", antialias=True)
    expected = model.forward_head(model.forward_features(x), pre_logits=True)
    assert (encoder.pooling, encoder.network.size) == (pooling, size)
    torch.testing.assert_close(encoder(TILES)[pooling], expected, atol=1e-3, rtol=1e-3)


def towers(kind, **vision):
    both = {"vision_config": SMALL_VIT | vision, "text_config": SMALL_VIT}
    return getattr(transformers, f"{kind}Model")(getattr(transformers, f"{kind}Config")(**both))


def alone(kind, **changes):
    return getattr(transformers, f"{kind}Model")(getattr(transformers, f"{kind}Config")(**changes))


TRANSFORMERS = {
    "clip": lambda: towers("CLIP"),
    "clip at 336": lambda: towers("CLIP", image_size=336, patch_size=14),
    "siglip": lambda: towers("Siglip"),
    "siglip's tower at 384": lambda: alone("SiglipVision", **SMALL_VIT, image_size=384),
    "beit": lambda: alone("Beit", **SMALL_VIT),
    "swin": lambda: alone("Swin", embed_dim=24, depths=[1, 1, 1, 1]),
    "resnet": lambda: alone("ResNet", hidden_sizes=[16, 32], depths=[1, 1]),
}


@pytest.mark.parametrize("name", TRANSFORMERS)
@torch.no_grad()
def test_each_transformers_model_gives_its_own_embedding(name):
    (model := disturbed(TRANSFORMERS[name]())).save_pretrained("m")
    resized = {"interpolate_pos_encoding": True} if " at " in name else {}
    expected = getattr(model, "vision_model", model)(pixel_values=INPUT, **resized).pooler_output.flatten(1)
    weights = checked_weights(pinned("m"), [Use(Encoding(depths=2))], None)
    encoder = Encoder(weights, CPU, "fp32", "paper")
    torch.testing.assert_close(encoder(TILES)[encoder.pooling], expected, atol=1e-4, rtol=1e-4)
    assert cosine(Encoder(weights, CPU, "bf16", "paper")(TILES)[encoder.pooling], expected).min() > 0.99
    if "clip" in name or "siglip" in name:
        cut_in_two = Encoder(weights, CPU, "fp32", "paper", blocks=1)
        torch.testing.assert_close(cut_in_two.tail("auto")(cut_in_two(TILES)["tokens"]), expected, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize(
    ("name", "use", "message"),
    [
        ("mobilenetv3_small_050.lamb_in1k", Use(blocks=1), "not a ViT"),
        ("mobilenetv3_small_050.lamb_in1k", Use(Encoding(pooling="cls")), "not a ViT"),
        ("vit_base_patch16_siglip_224.webli", Use(Encoding(pooling="cls")), "no CLS token"),
        ("vit_base_patch16_siglip_224.webli", Use(blocks=3), "has 2 blocks"),
        ("vit_base_patch16_siglip_224.webli", Use(Encoding(depths=3)), "cannot give 3 depths"),
        ("xcit_nano_12_p16_224.fb_in1k", Use(blocks=1), "use it frozen"),
    ],
)
def test_what_a_model_cannot_do_is_refused_when_it_is_pinned(name, use, message, monkeypatch):
    shrink(monkeypatch, TIMM[name][0])
    save_file(timm.create_model(name).state_dict(), "w.safetensors")
    with pytest.raises(InputError, match=message):
        checked_weights(pinned(f"timm:{name}", "w.safetensors"), [use], None)


def test_an_answer_is_kept_and_an_own_embedding_has_its_own_features(monkeypatch):
    name = "vit_base_patch16_siglip_224.webli"
    shrink(monkeypatch, TINY)
    save_file(timm.create_model(name).state_dict(), "w.safetensors")
    before = pinned(f"timm:{name}", "w.safetensors")
    after = checked_weights(before, [Use(blocks=1)], Path("cache"))
    # A model or a cache from when this encoder was given a token mean must go on meaning that.
    assert Encoder(before, CPU, "fp32", "paper").pooling == "mean"
    assert len({feature_store(Path(), Method(), weights, "fp32") for weights in (before, after)}) == 2
    monkeypatch.delattr(timm, "create_model")
    assert checked_weights(before, [Use(blocks=1)], Path("cache")) == after


@torch.no_grad()
def test_depths_of_vits_are_evenly_spaced_token_means(encoder):
    ours = Encoder(pinned(str(encoder)), CPU, "fp32", "paper", depths=2)
    vit = ours.network.module
    x = vit._pos_embed(vit.patch_embed(INPUT[:, :1]))
    expected = [vit.norm(vit.blocks[:depth](x))[:, 1:].mean(dim=1) for depth in (2, 4)]
    torch.testing.assert_close(ours(TILES), {"mean": torch.cat(expected, dim=1)}, atol=1e-4, rtol=1e-4)
    (model := disturbed(alone("Dinov2", **SMALL_VIT | {"num_hidden_layers": 6}))).save_pretrained("m")
    states = model(INPUT, output_hidden_states=True).hidden_states
    expected = torch.cat([model.layernorm(states[depth])[:, 1:].mean(dim=1) for depth in (2, 4, 6)], dim=1)
    torch.testing.assert_close(Encoder(pinned("hf:m"), CPU, "fp32", "paper", depths=3)(TILES)["mean"], expected)


@pytest.mark.parametrize("name", ["resnet18", "timm:resnet18.a1_in1k"])
@torch.no_grad()
def test_depths_of_a_resnet_are_its_last_stages(name):
    resnet = disturbed(torchvision.models.resnet18())
    save_file(resnet.state_dict(), "w.safetensors")
    expected = torch.cat(
        [nn.Sequential(*list(resnet.children())[:end])(INPUT).mean(dim=(2, 3)) for end in (6, 7, 8)], 1
    )
    exact, fast = (Encoder(pinned(name, "w.safetensors"), CPU, p, "paper", depths=3) for p in ("fp32", "bf16"))
    torch.testing.assert_close(exact(TILES)["mean"], expected, atol=1e-4, rtol=1e-4)
    assert cosine(fast(TILES)["mean"], expected).min() > 0.999
