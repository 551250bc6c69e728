"""Starting from another encoder: each kind of ViT, its adapters and its export."""

import json
from pathlib import Path

import pytest
import torch
import transformers
from pretexts import CPU, batch_of, shaken, timm_start, tiny_pretext
from safetensors.torch import save_file
from support import InputError, noise, pinned
from torchvision.models import VisionTransformer

from uwfmil.encoders.encoder import Encoder
from uwfmil.encoders.trial import checked_weights
from uwfmil.pretrain.backbone.adapters import merged_state
from uwfmil.pretrain.backbone.vit import patchify
from uwfmil.pretrain.loop.export import write_encoder
from uwfmil.pretrain.loop.step import make_optimiser
from uwfmil.shards.index import Index

TILES = torch.from_numpy(noise(2, 1, 224, 224))
TIMM = {
    "plain": ("vit_small_patch16_224.dino", {}),
    "registers": ("vit_small_patch14_reg4_dinov2.lvd142m", {}),
    "gated": ("vit_giant_patch14_dinov2.lvd142m", {}),
    "late norm": ("vit_base_patch16_224.mae", {"global_pool": "avg"}),
    "clip": ("vit_base_patch16_clip_quickgelu_224.openai", {}),
    "no cls": ("vit_base_patch16_siglip_224.webli", {}),
    "rotary": ("vit_base_patch16_dinov3.lvd1689m", {}),
    "rotary with biases": ("vit_small_patch16_dinov3_qkvb.lvd1689m", {}),
    "separate projections": ("eva02_base_patch14_224.mim_in22k", {}),
}
TRANSFORMERS = {
    "ViT": {"image_size": 384},
    "ViTMAE": {},
    "Dinov2": {"image_size": 518},
    "Dinov2WithRegisters": {"use_swiglu_ffn": True},
    "DINOv3ViT": {"num_register_tokens": 4},
    "CLIPVision": {},
    "SiglipVision": {},
}


def transformers_start(kind):
    sizes = {"hidden_size": 48, "num_hidden_layers": 2, "num_attention_heads": 3, "intermediate_size": 100}
    config = getattr(transformers, f"{kind}Config")(**sizes, **TRANSFORMERS.get(kind, {}))
    shaken(getattr(transformers, f"{kind}Model")(config)).save_pretrained("start")
    Path("start/preprocessor_config.json").write_text(
        json.dumps({"image_mean": [0.4, 0.5, 0.6], "image_std": [0.2] * 3})
    )
    return checked_weights(pinned("hf:start"), [], None)


def torchvision_start(monkeypatch):
    monkeypatch.setattr("torchvision.models.get_model", lambda _: VisionTransformer(224, 16, 2, 3, 48, 96))
    save_file(shaken(VisionTransformer(224, 16, 2, 3, 48, 96)).state_dict(), "start.safetensors")
    return pinned("vit-b-supervised", "start.safetensors")


@pytest.fixture(params=[*TIMM, *TRANSFORMERS, "torchvision", "a run"])
def start(request, monkeypatch, encoder):
    if request.param in TIMM:
        name, arguments = TIMM[request.param]
        return checked_weights(timm_start(name, monkeypatch, **arguments), [], None)
    if request.param in TRANSFORMERS:
        return transformers_start(request.param)
    return torchvision_start(monkeypatch) if request.param == "torchvision" else pinned(str(encoder))


def exported(pretext):
    write_encoder(pretext, Index(Path(), [], {}), Path("run/encoder.safetensors"))
    return pinned("run")


def features(weights, normalise="paper"):
    encoder = Encoder(weights, CPU, "fp32", normalise)
    return encoder(TILES)[encoder.pooling]


def test_every_kind_of_vit_is_exported_as_it_came_and_then_as_it_trained(start):
    for method in ("mae", "dino"):
        pretext = tiny_pretext(start, method=method, crops=1, learning_rate=0.01, teacher_momentum=0.5)
        for normalise in ("paper", "encoder"):
            as_it_came = exported(tiny_pretext(start, method=method, normalise=normalise))
            # The recipes best and tuned ask for `auto`, and must get the input that it trained on.
            torch.testing.assert_close(features(as_it_came, "auto"), features(start, normalise), atol=2e-4, rtol=0)
        sums = pretext(batch_of(pretext))
        sums["loss"].backward()
        # Several ranks would wait for ever on a weight that gets no gradient.
        assert [name for name, each in pretext.named_parameters() if each.requires_grad and each.grad is None] == []
        make_optimiser(pretext).step()
        pretext.after_step({name: value.detach() for name, value in sums.items()}, 2, 0, 10)
        trained = features(exported(pretext))
        torch.testing.assert_close(trained, pretext.features(TILES), atol=2e-4, rtol=0)
        assert not torch.allclose(trained, features(start), atol=2e-3)


@torch.no_grad()
@pytest.mark.parametrize("kind", ["registers", "rotary"])
def test_a_patch_keeps_its_position_wherever_it_is_in_the_order(kind, monkeypatch):
    mae = tiny_pretext(timm_start(TIMM[kind][0], monkeypatch))
    order, rows = torch.stack([torch.randperm(mae.patch_count) for _ in TILES]), torch.arange(2)[:, None]
    found = mae.encode(patchify(TILES, mae.patch_size)[rows, order], order)
    expected = mae.encoder.forward_features((TILES / 127.5 - 1).expand(-1, 3, -1, -1))
    torch.testing.assert_close(found[:, 5:], expected[:, 5:][rows, order], atol=1e-4, rtol=0)


@pytest.mark.parametrize("adapt", ["lora", "full"])
def test_what_trains(adapt, encoder):
    pretext = tiny_pretext(pinned(str(encoder)), adapt=adapt, tuned_blocks=2, crops=1, learning_rate=0.01)
    before = {name: value.clone() for name, value in merged_state(pretext.encoder).items()}
    pretext(batch_of(pretext))["loss"].backward()
    make_optimiser(pretext).step()
    change = {name: value - before[name] for name, value in merged_state(pretext.encoder).items()}
    moved = {name for name, value in change.items() if value.any()}
    if adapt == "full":
        assert moved == set(before) - {"pos_embed"}
        return
    tuned = {name for name in before if name.startswith(("blocks.2", "blocks.3")) or "norm" in name}
    assert moved == tuned | {"blocks.0.attn.qkv.weight", "blocks.1.attn.qkv.weight"}
    ranks = [torch.linalg.matrix_rank(part, atol=1e-5).item() for part in change["blocks.0.attn.qkv.weight"].chunk(3)]
    assert [0 < rank <= 4 for rank in ranks] == [True, False, True] and ranks[1] == 0
    assert "encoder.blocks.0.mlp.fc1.weight" not in pretext.trained_state()  # a checkpoint need not hold it


def test_it_can_train_on_the_starts_own_input():
    start = transformers_start("Dinov2")
    found = tiny_pretext(start, normalise="encoder").features(TILES)
    torch.testing.assert_close(found, features(start, "encoder"), atol=2e-4, rtol=0)


def test_what_cannot_be_adapted_is_refused(encoder, monkeypatch):
    with pytest.raises(InputError, match="takes one channel"):
        tiny_pretext(pinned(str(encoder)), channels=3)
    with pytest.raises(InputError, match="has 4 blocks"):
        tiny_pretext(pinned(str(encoder)), tuned_blocks=5)
    with pytest.raises(InputError, match="is not a ViT that can be adapted"):
        tiny_pretext(timm_start("beit_base_patch16_224.in22k_ft_in22k", monkeypatch))
    monkeypatch.setitem(TRANSFORMERS, "ViT", {"hidden_act": "relu"})  # every weight fits, and the copy is wrong
    with pytest.raises(InputError, match="is not a ViT that can be adapted"):
        tiny_pretext(transformers_start("ViT"))
