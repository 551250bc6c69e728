"""A checkpoint, in any layout, must give the features of the model that was saved in it."""

import argparse
import os
import pathlib
import re
import shutil
from pathlib import Path

import numpy as np
import pytest
import timm
import torch
import torchvision
import transformers
from in_process import without_workers
from safetensors.torch import load_file, save_file
from support import CLASSES, SMALL, cosine, pinned, predictions, uwfmil
from test_encoders import CPU, INPUT, TILES, disturbed
from torch import nn

import uwfmil as api
from uwfmil.core.errors import InputError
from uwfmil.core.keys import hash_file
from uwfmil.encoders.encoder import Encoder
from uwfmil.encoders.pinning import pin
from uwfmil.encoders.settings import Encoding, OwnEncoder
from uwfmil.encoders.sources.registry import source_of
from uwfmil.encoders.trial import Use, checked_weights
from uwfmil.encoders.weights import Weights
from uwfmil.imaging.canvas import load_canvas
from uwfmil.imaging.settings import Images, Tiles
from uwfmil.imaging.tiles import cut


class Config(dict):
    """As EasyDict and Lightning's AttributeDict are."""


class Bomb:
    def __init__(self, *call):
        self.call = call

    def __reduce__(self):
        return self.call


def prefixed(prefix, state):
    return {prefix + name: value for name, value in state.items()}


def made(name="vit_tiny_patch16_224", seed=0, **changes):
    torch.manual_seed(seed)
    return disturbed(timm.create_model(name, **{"num_classes": 0, **changes})).requires_grad_(False)


def opened(content, file="w.pth", **settings):
    if content is not None:
        (save_file if file.endswith(".safetensors") else torch.save)(content, file)
    return checked_weights(pin(OwnEncoder(weights=file, **settings).named(file, Path.cwd())), [], None)


def features(content, file="w.pth", **settings):
    encoder = Encoder(opened(content, file, **settings), CPU, "fp32", "paper")
    return encoder(TILES)[encoder.pooling]


def assert_same(found, expected):
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=1e-4)


@pytest.fixture(scope="module")
def vit():
    model = made()
    return model.state_dict(), model(INPUT), made(seed=1).state_dict()


HEAD = {"head.weight": torch.zeros(5, 192), "head.bias": torch.zeros(5)}
DECODER = {"mask_token": torch.zeros(1, 1, 8), "decoder_pos_embed": torch.zeros(1, 197, 8)}
SETTINGS = {"args": argparse.Namespace(out=pathlib.Path("x")), "best": np.float64(1), "cfg": Config(rate=np.ones(2))}
LAYOUTS = {
    "plain": lambda state, other: state,
    "mae": lambda state, other: {
        "model": state | DECODER,
        "optimizer": {"state": {0: {"exp_avg": torch.zeros(3)}}},
        **SETTINGS,
    },
    "dino": lambda state, other: {
        "student": prefixed("module.backbone.", other),
        "teacher": prefixed("backbone.", state | HEAD),
    },
    "ddp": lambda state, other: prefixed("module._orig_mod.", state | HEAD),
    "compiled blocks": lambda state, other: {re.sub(r"(blocks.\d+.)", r"\1_orig_mod.", k): v for k, v in state.items()},
    "lightning": lambda state, other: {"state_dict": prefixed("net.encoder.", state) | prefixed("fc.", HEAD)},
    "ema": lambda state, other: {"model_ema": other, "model": state},
    "aliased": lambda state, other: prefixed("a.", state) | prefixed("b.", state),
    "in a list": lambda state, other: [state, 7],
    "whole": lambda state, other: made(),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_each_layout_of_one_vit(vit, layout):
    state, expected, other = vit
    assert_same(features(LAYOUTS[layout](state, other)), expected)


def test_other_containers(vit):
    assert_same(features(prefixed("encoder.", vit[0]), "w.safetensors"), vit[1])
    torch.save({"model": vit[0], "args": argparse.Namespace()}, "old.bin", _use_new_zipfile_serialization=False)
    assert_same(features(None, "old.bin"), vit[1])
    assert cosine(features({name: value.half() for name, value in vit[0].items()}, "w.ckpt"), vit[1]).min() > 0.999


def test_it_says_what_it_took_and_left(vit, capsys):
    opened(LAYOUTS["dino"](vit[0], vit[2]))
    opened(LAYOUTS["mae"](vit[0], vit[2]))
    dino, mae = capsys.readouterr().err.splitlines()
    assert "the part teacher.backbone as a ViT of width 192, 12 blocks, 3 heads" in dino
    assert dino.endswith("Left out: teacher.backbone.head, student.")
    assert mae.endswith("Left out: model.mask_token, model.decoder_pos_embed, optimizer.")


def test_a_mean_and_std_that_go_unused_are_named(encoder, capsys):
    weights = pin(OwnEncoder(weights=str(encoder), mean=[0.2], std=[0.1]).named("ours", Path.cwd()))
    checked_weights(weights, [Use(), Use(Encoding(normalise="encoder"))], None)
    assert not capsys.readouterr().err
    checked_weights(weights, [Use()], None)
    assert 'encode.normalise = "encoder" uses its own mean and std' in capsys.readouterr().err
    assert_same(Encoder(weights, CPU, "fp32", "encoder").normalised(TILES), (TILES / 255 - 0.2) / 0.1)


def test_two_encoders_with_no_better_one_must_be_chosen_between(vit):
    both = {"left": vit[2], "right": vit[0]}
    with pytest.raises(InputError, match="left, right; choose one with part"):
        opened(both)
    assert_same(features(both, part="right"), vit[1])


@pytest.mark.parametrize("registers", [0, 4])
def test_dinov2_with_chunks_registers_layer_scale_and_a_gated_mlp(registers):
    """Against transformers' DINOv2, which is not the code that loads it."""
    size = {"hidden_size": 48, "num_hidden_layers": 4, "num_attention_heads": 2, "patch_size": 14, "image_size": 224}
    config = transformers.Dinov2WithRegistersConfig(**size, num_register_tokens=registers, use_swiglu_ffn=True)
    theirs = disturbed(transformers.Dinov2WithRegistersModel(config)).requires_grad_(False)
    theirs.embeddings.register_tokens.normal_()
    theirs.save_pretrained("m")
    renames = {
        "embeddings.position_embeddings": "pos_embed",
        "embeddings.patch_embeddings.projection": "patch_embed.proj",
    }
    renames |= {
        "embeddings.": "",
        "encoder.layer": "blocks",
        "attention.output.dense": "attn.proj",
        "layernorm": "norm",
    }
    renames |= {"attention.attention": "attn", "layer_scale": "ls", "lambda1": "gamma"}
    renames |= {"weights_in": "w12", "weights_out": "w3"}
    state = load_file("m/model.safetensors")
    for old, new in renames.items():
        state = {name.replace(old, new): value for name, value in state.items() if value.numel()}
    for name in [name for name in state if ".query." in name]:
        state[name.replace("query", "qkv")] = torch.cat(
            [state.pop(name.replace("query", p)) for p in ("query", "key", "value")]
        )
    chunked = {re.sub(r"blocks\.(\d)", lambda m: f"blocks.{int(m[1]) // 2}.{m[1]}", k): v for k, v in state.items()}
    content = {"teacher": prefixed("backbone.", chunked) | {"ibot_head.last_layer.weight": torch.zeros(2)}}
    with pytest.raises(InputError, match="number of heads; give heads = N"):
        opened(content)
    assert_same(features(content, heads=2), theirs(INPUT).pooler_output)


@pytest.mark.parametrize(
    "changes",
    [{"global_pool": "avg"}, {"reg_tokens": 2}, {"no_embed_class": True, "init_values": 0.5}, {"qkv_bias": False}],
    ids=str,
)
def test_what_the_tensors_settle(changes):
    model = made(depth=2, mlp_ratio=2.7, **changes)
    assert_same(features(model.state_dict(), heads=3), model(INPUT))


def test_one_channel_and_positions_of_another_size():
    grey = made(in_chans=1)
    assert_same(features(grey.state_dict()), grey(INPUT[:, :1]))
    large = made(img_size=384)
    content = {name: value.clone() for name, value in large.state_dict().items()}
    large.set_input_size(224)
    assert_same(features(content), large(INPUT))


@torch.no_grad()
@pytest.mark.slow
def test_torchvisions_networks():
    for name in ("resnet18", "resnext50_32x4d"):
        resnet = disturbed(torchvision.models.get_model(name))
        backbone = nn.Sequential(*list(resnet.children())[:-1])
        assert_same(features(resnet.state_dict()), backbone(INPUT).flatten(1))
    assert_same(features({"state_dict": prefixed("backbone.", backbone.state_dict())}), backbone(INPUT).flatten(1))
    vit = disturbed(torchvision.models.VisionTransformer(224, 32, 2, 4, 64, 128))
    content, vit.heads = vit.state_dict(), nn.Identity()
    assert_same(features(content, heads=4), vit(INPUT))


@pytest.mark.parametrize("name", ["convnext_atto", "test_efficientnet", "vit_small_patch16_dinov3", "resnet10t"])
def test_any_timm_model_by_its_architecture(name):
    model = made(name, num_classes=3)
    content = {"state_dict": prefixed("model.", model.state_dict()), "epoch": 3}
    with pytest.raises(InputError, match="architecture"):
        opened(content)
    assert_same(
        features(content, architecture=name), model.forward_head(model.forward_features(INPUT), pre_logits=True)
    )


def test_dinov3_as_its_makers_name_it():
    model = made("vit_small_patch16_dinov3_qkvb")
    state = {
        re.sub(r"gamma_(\d)", r"ls\1.gamma", k).replace("reg_token", "storage_tokens"): v
        for k, v in model.state_dict().items()
    }
    for name in [name for name in state if name.endswith("q_bias")]:
        parts = state.pop(name), torch.zeros(384), state.pop(name.replace("q_bias", "v_bias"))
        state[name.replace("q_bias", "qkv.bias")] = torch.cat(parts)
        state[name.replace("q_bias", "qkv.bias_mask")] = torch.ones(1152)
    assert_same(
        features(state | {"mask_token": torch.zeros(1, 384), "rope_embed.periods": torch.ones(16)}), model(INPUT)
    )


@pytest.mark.parametrize(
    ("dropped", "message"),
    [
        ("blocks.7.", r"lacks blocks\.7\.norm1\.weight"),
        ("blocks.11.", r"blocks\.11 onwards may be missing"),
        ("norm.bias", r"lacks norm\.bias"),
        ("blocks.0.attn.qkv.bias", r"lacks blocks\.0\.attn\.qkv\.bias"),
        ("pos_embed", "lacks pos_embed"),
        ("cls_token", "no cls_token"),
        ("patch_embed.proj.weight", r"lacks patch_embed\.proj\.weight"),
    ],
)
def test_a_missing_tensor_is_named(vit, dropped, message):
    with pytest.raises(InputError, match=message):
        opened({name: value for name, value in vit[0].items() if not name.startswith(dropped)})


def test_a_resnet_that_lacks_its_last_block_is_refused():
    state = timm.create_model("resnet18").state_dict()
    with pytest.raises(InputError, match=r"lacks layer4\.1\.conv1"):
        opened({name: value for name, value in state.items() if not name.startswith("layer4.1.")})


@pytest.mark.parametrize("extra", ["blocks.3.attn.qkv.lora_A.weight", "prompt_embeddings"])
def test_a_tensor_that_would_change_the_features_is_not_left_out(vit, extra):
    with pytest.raises(InputError, match=extra):
        opened(vit[0] | {extra: torch.ones(2)})


def test_mocos_small_vit_is_not_given_the_usual_heads():
    state = made("vit_small_patch16_224").state_dict()
    with pytest.raises(InputError, match="number of heads"):
        opened({"state_dict": prefixed("module.base_encoder.", state) | prefixed("module.momentum_encoder.", state)})


def test_no_code_from_a_pickle_runs(vit):
    for call in ((os.system, ("touch ran",)), (exec, ("open('ran', 'w')",))):
        with pytest.raises(InputError, match="would run code"):
            opened({"model": vit[0], "x": Bomb(*call)})
    torch.save({"model": vit[0], "x": Bomb(os.system, ("touch ran",))}, "w.pth", _use_new_zipfile_serialization=False)
    with pytest.raises(InputError, match="more than tensors"):
        opened(None)
    assert_same(features({"model": vit[0], "x": Bomb(np.save, ("ran", 1))}), vit[1])
    assert not list(Path().glob("ran*"))


@pytest.mark.parametrize("file", ["w.pth", "w.safetensors"])
def test_what_is_no_weights_is_refused_by_cause_before_any_task(vit, file, cohort):
    opened(vit[0], file)
    for content, cause in [
        (Path(file).read_bytes()[:100_000], "is cut off"),
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:00\n", "Git LFS pointer"),
        (b"\n<!DOCTYPE html><html>", "web page"),
        (b"", "is empty"),
        (b"Entry not found", "no PyTorch checkpoint"),
    ]:
        Path(file).write_bytes(content)
        assert cause in uwfmil("sweep", "--data", cohort, "--folds=2", "--encoder", file, expect=2).err
    assert (
        "no weights for gone.pth"
        in uwfmil("sweep", "--data", cohort, "--folds=2", "--encoder", "gone.pth", expect=2).err
    )
    assert not Path("runs/sweep/state").exists()


@pytest.mark.slow
@pytest.mark.parametrize("name", ["RETFound_mae_natureCFP", "RETFound_dinov2_meh"])
def test_retfound_in_its_makers_layout(name, monkeypatch):
    """Every block is the same one, so the file is a twenty-fourth of its real size."""
    is_mae = "mae" in name
    model = made("vit_large_patch16_224" if is_mae else "vit_large_patch14_dinov2", depth=1, img_size=224)
    model.blocks = nn.Sequential(*[model.blocks[0]] * 24)
    state = model.state_dict() | {"mask_token": torch.zeros(1, 1024)}
    Path("abc123").mkdir()
    torch.save(
        {"model": state, **SETTINGS} if is_mae else {"teacher": prefixed("backbone.", state)}, f"abc123/{name}.pth"
    )
    asked = []
    monkeypatch.setattr("huggingface_hub.hf_hub_download", lambda *a, **_: asked.append(a) or f"abc123/{a[1]}")
    encoder = Encoder(weights := pinned(name), CPU, "fp32", "encoder")
    assert asked == [(f"YukunZhou/{name}", f"{name}.pth")] and weights.revision == "abc123"
    mean, std = (torch.tensor(v).view(3, 1, 1) for v in ([0.485, 0.456, 0.406], [0.229, 0.224, 0.225]))
    tile = (TILES[:1] / 255 - mean) / std
    tokens = model.forward_features(tile)
    expected = tokens[:, 0]
    if is_mae:
        # A model that an earlier release stored has no such field, and keeps the trained norm.
        stored = Encoder(Weights(**weights.model_dump(exclude={"norm_after_pooling"})), CPU, "fp32", "encoder")
        torch.testing.assert_close(stored(TILES[:1])["mean"], tokens[:, 1:].mean(dim=1), atol=1e-3, rtol=1e-3)
        model.norm = nn.Identity()
        expected = nn.functional.layer_norm(model.forward_features(tile)[:, 1:].mean(dim=1), [1024], eps=1e-6)
    torch.testing.assert_close(encoder(TILES[:1])[encoder.pooling], expected, atol=1e-3, rtol=1e-3)
    assert source_of(weights).packed(weights) is None  # its licence is its makers' to grant


def test_a_gated_model_says_how_to_get_access(monkeypatch):
    def refuse(*_, **__):
        raise OSError from type("Refused", (Exception,), {"response": argparse.Namespace(status_code=403)})()

    monkeypatch.setattr("huggingface_hub.hf_hub_download", refuse)
    with pytest.raises(
        InputError, match=r"licence at https://huggingface.co/YukunZhou/RETFound_mae_meh and run `hf auth"
    ):
        pinned("retfound-mae-meh")


def study_of_a_file(cohort):
    model = made(depth=3, embed_dim=48)
    Path("lab").mkdir()
    torch.save({"model": model.state_dict() | DECODER, "args": argparse.Namespace(data="/secret/place")}, "lab/w.pth")
    Path("lab/s.toml").write_text(
        f'[datasets.d]\nsource = "{cohort}"\nfolds = 2\n[encoders.ours]\nweights = "w.pth"\nheads = 3\n'
        "[variants.tuned]\nfinetune.blocks = 1\nhead.epochs = 1\n[variants.deep]\nencode.depths = 3\n"
    )
    return model, ("sweep", "lab/s.toml", *CLASSES, *SMALL, "--seeds=1", "--set=encode.precision=fp32")


@pytest.mark.slow
@without_workers()
def test_a_file_goes_through_sweep_tuning_export_and_predict(cohort, without_rendering):
    model, command = study_of_a_file(cohort)
    uwfmil(*command)
    page = Path("runs/sweep/report.html").read_text()
    assert f"ours (the file w.pth, SHA-256 {hash_file('lab/w.pth')[:16]})" in page and hash_file("lab/w.pth") in page
    uwfmil("export", "runs/sweep", "--format=pt", "--out=bags")
    pixels = load_canvas(cohort.parent / "images/synthetic-000-L.jpg", Images(size=420)).pixels
    tiles = torch.from_numpy(np.stack(cut(pixels, Tiles())[0]))
    assert_same(torch.load("bags/synthetic-000-L.pt")["features"], model((tiles / 127.5 - 1).expand(-1, 3, -1, -1)))
    assert "to do  head/d/ours/default" in uwfmil(*command, "--set=encoders.ours.pooling=mean", "--dry-run").out
    shutil.rmtree("lab")
    results = api.load_results("runs/sweep")
    assert results.predictions.groupby("variant").p_none.first().nunique() == 3
    for _, run in results.runs.query("fold == 0").iterrows():
        assert b"secret" not in Path(shutil.copy(results.folder / run.model, "m.safetensors")).read_bytes()
        theirs = results.predictions.query("variant == @run.variant and fold == 0").set_index("image")
        ours = api.load_model("m.safetensors").predict(cohort).set_index("image")
        np.testing.assert_allclose(ours.p_none[theirs.index], theirs.p_none, atol=1e-4)


@pytest.mark.xdist_group("slurm")
def test_a_file_gives_the_same_on_slurm(cluster, cohort):
    _, command = study_of_a_file(cohort)
    Path("cluster.toml").write_text("[stages.head]\npack = 4")
    command += ("--no-report", "--set=variants.tuned.datasets=[]")
    uwfmil(*command, "--out=local")
    uwfmil(*command, "--out=queued", "--slurm", "--wait")
    assert predictions("queued") == predictions("local")
