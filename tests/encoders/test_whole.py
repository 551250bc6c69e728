"""Each source of encoders, as a network that trains whole at a size of the user's."""

import pytest
import timm
import torch
import torchvision
from safetensors.torch import save_file
from support import noise, pinned
from test_encoders import CPU, SMALL_VIT, disturbed
from test_families import TINY, alone, shrink, towers

from uwfmil.encoders.loading import load_encoder
from uwfmil.encoders.settings import Encoding, Use
from uwfmil.encoders.trial import checked_weights

SIZE = 64
USE = Use(Encoding(normalise="auto"), "all", channels=3, size=SIZE)


def trains_apart(weights, size, use=USE):
    """Returns a fresh copy's features of noise, after checking that each copy's gradient is its own."""
    encoder = load_encoder(checked_weights(weights, [use], None), CPU, "fp32", use)
    tuned, other = encoder.tail("auto"), encoder.tail("auto")
    tiles = torch.from_numpy(noise(4, 3, use.size, use.size))
    assert tuned.normalised(tiles).shape == (4, 3, size, size)
    expected = other(tiles).detach()
    assert encoder(tiles)[encoder.pooling].shape == expected.shape

    for _ in range(2):  # some networks keep a part of the graph, unless they know that they train
        tuned.train()(tiles)[:, 0].sum().backward()
    has_gradient = [parameter.grad is not None for parameter in tuned.parameters()]
    assert sum(has_gradient) > 0.8 * len(has_gradient)
    with torch.no_grad():
        for parameter in encoder.untuned.module.parameters():
            parameter.zero_()  # which shows any part that a copy still shares
    assert torch.equal(other(tiles), expected)
    return other.normalised(tiles), expected


@pytest.mark.parametrize(
    ("name", "changes", "size"),
    [
        ("test_convnext.r160_in1k", {}, SIZE),
        ("vit_base_patch16_siglip_224.webli", TINY, SIZE),
        ("vit_small_patch14_dinov2.lvd142m", TINY, 70),
        ("vit_small_patch16_dinov3.lvd1689m", TINY, SIZE),
        ("swin_tiny_patch4_window7_224.ms_in1k", {"embed_dim": 24, "depths": (1, 1, 1, 1)}, SIZE),
        ("cait_xxs24_224.fb_dist_in1k", {"depth": 1}, 224),  # timm cannot resample its positions
    ],
)
def test_timm(name, changes, size, monkeypatch, capsys):
    shrink(monkeypatch, changes)
    save_file({k: v.contiguous() for k, v in disturbed(timm.create_model(name)).state_dict().items()}, "w.safetensors")
    x, found = trains_apart(pinned(f"timm:{name}", "w.safetensors"), size)
    sized = {"img_size": size} if timm.get_pretrained_cfg(name).fixed_input_size else {}
    model = timm.create_model(name, pretrained=True, pretrained_cfg_overlay={"file": "w.safetensors"}, **sized).eval()
    torch.testing.assert_close(found, model.forward_head(model.forward_features(x), pre_logits=True))
    assert (f"is tuned at {size} px" in capsys.readouterr().err) == (size != SIZE)


@pytest.mark.parametrize("name", ["clip", "dinov2", "resnet"])
def test_transformers(name):
    model = {
        "clip": lambda: towers("CLIP"),
        "dinov2": lambda: alone("Dinov2", **SMALL_VIT, patch_size=16),
        "resnet": lambda: alone("ResNet", hidden_sizes=[16, 32], depths=[1, 1]),
    }[name]()
    disturbed(model).save_pretrained("m")
    x, found = trains_apart(pinned("m"), SIZE)
    resized = {"interpolate_pos_encoding": True} if name == "clip" else {}
    expected = getattr(model, "vision_model", model)(pixel_values=x, **resized).pooler_output.flatten(1)
    torch.testing.assert_close(found, expected)


def test_torchvisions_vit(monkeypatch):
    def small(_, image_size=224):
        return torchvision.models.VisionTransformer(image_size, 16, 2, 2, 32, 64)

    monkeypatch.setattr(torchvision.models, "get_model", small)
    torch.save(small("").state_dict(), "w.pth")
    trains_apart(pinned("vit-b-supervised", "w.pth"), SIZE)


def test_a_checkpoint():
    torch.save({"model": timm.create_model("vit_tiny_patch16_224").state_dict()}, "w.pth")
    trains_apart(pinned("w.pth"), SIZE)


def test_a_grey_pretrain_run_starts_from_the_mean_of_the_colours(encoder):
    trains_apart(pinned(str(encoder)), SIZE)
    ours = load_encoder(pinned(str(encoder)), CPU, "fp32", USE._replace(size=224))
    tiles = torch.from_numpy(noise(2, 3, 224, 224))
    torch.testing.assert_close(ours.tail("auto")(tiles), ours(tiles)[ours.pooling], atol=1e-4, rtol=1e-4)


def test_a_vit_trains_with_plain_attention_in_bf16_on_a_cpu_and_predicts_with_the_fused_kind(encoder):
    def run(precision, with_gradient):
        tuned = load_encoder(pinned(str(encoder)), CPU, precision, USE).tail("auto")
        with torch.set_grad_enabled(with_gradient), torch.profiler.profile() as profile:
            features = tuned(torch.from_numpy(noise(2, 3, SIZE, SIZE)))
        return features.detach(), any("flash_attention" in event.name for event in profile.events())

    training, was_fused = run("bf16", True)
    assert not was_fused
    predicting, was_fused = run("bf16", False)
    assert was_fused
    assert torch.cosine_similarity(training, predicting).min() > 0.999
    assert run("fp32", True)[1]
