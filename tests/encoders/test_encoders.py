"""Features must be those of a direct forward pass, pooled by hand."""

from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import timm
import torch
import torchvision
import transformers
from huggingface_hub import errors
from PIL import Image
from safetensors.torch import load_file, save_file
from support import cosine, noise, pinned
from torchvision import transforms

from uwfmil.core.errors import InputError, WorkError
from uwfmil.encoders import pinning as fetching
from uwfmil.encoders.encoder import Encoder
from uwfmil.encoders.sources.registry import parse_encoder
from uwfmil.features.encode import encode_bags
from uwfmil.imaging.canvas import load_canvas
from uwfmil.imaging.settings import Images, Tiles
from uwfmil.imaging.tiles import cut

CPU = torch.device("cpu")
TILES = torch.from_numpy(noise(2, 1, 224, 224))
INPUT = ((TILES / 255 - 0.5) / 0.5).expand(-1, 3, -1, -1)


def disturbed(model):
    """Fresh norms are the identity, and would hide the loss of a trained one."""
    with torch.no_grad():
        for parameter in model.parameters():
            if parameter.ndim == 1:
                parameter.add_(0.2 * torch.randn_like(parameter))
    return model.eval()


# The paper's table, written out again so that a slip in ours shows.
PAPER = {
    "vit-b-mae": ("timm", "vit_base_patch16_224.mae", "mean"),
    "vit-b-supervised": ("torchvision", "vit_b_16", "cls"),
    "vit-b-dino": ("timm", "vit_base_patch16_224.dino", "cls"),
    "vit-b-dinov3": ("timm", "vit_base_patch16_dinov3.lvd1689m", "mean"),
    "resnet50": ("torchvision", "resnet50", "mean"),
    "resnet18": ("torchvision", "resnet18", "mean"),
}


def generated(preset):
    """The preset's architecture with generated weights on disk, and its features by hand."""
    library, architecture, pooling = PAPER[preset]
    torch.manual_seed(0)
    if library == "timm":
        model = disturbed(timm.create_model(architecture))
        save_file(model.state_dict(), path := "w.safetensors")
        tokens = model.forward_features(INPUT)
        return path, tokens[:, 0] if pooling == "cls" else tokens[:, -196:].mean(dim=1)
    model = disturbed(torchvision.models.get_model(architecture))
    torch.save(model.state_dict(), path := "w.pth")
    model.fc = model.heads = torch.nn.Identity()
    return path, model(INPUT)


@pytest.mark.slow
@pytest.mark.parametrize("preset", PAPER)
@torch.no_grad()
def test_presets(preset):
    path, expected = generated(preset)
    weights = pinned(preset, path)
    assert (weights.library, weights.architecture) == PAPER[preset][:2]
    encoder = Encoder(weights, CPU, "fp32", "paper")
    torch.testing.assert_close(encoder(TILES)[encoder.pooling], expected, atol=1e-3, rtol=1e-3)
    if preset in ("vit-b-dinov3", "vit-b-supervised"):
        cut_in_two = Encoder(weights, CPU, "fp32", "paper", blocks=2)
        torch.testing.assert_close(cut_in_two.tail("auto")(cut_in_two(TILES)["tokens"]), expected, atol=1e-3, rtol=1e-3)


def test_weights_with_a_tensor_missing_are_refused():
    state = timm.create_model("resnet18").state_dict()
    del state["layer4.1.conv2.weight"]
    save_file(state, "w.safetensors")
    for name in ("timm:resnet18.a1_in1k", "resnet18"):
        with pytest.raises(InputError, match=r"layer4\.1\.conv2"):
            Encoder(pinned(name, "w.safetensors"), CPU, "fp32", "paper")


SMALL_VIT = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 64}


@pytest.mark.parametrize(("kind", "prefix"), [("ViTMAE", 1), ("ViT", 1), ("Dinov2WithRegisters", 5), ("DINOv3ViT", 1)])
@torch.no_grad()
def test_transformers_models_are_whole_unmasked_and_can_be_cut(kind, prefix):
    model = disturbed(getattr(transformers, f"{kind}Model")(getattr(transformers, f"{kind}Config")(**SMALL_VIT)))
    model.save_pretrained("m")
    model.config.mask_ratio = 0.0
    tokens = model(INPUT).last_hidden_state
    encoder, cut_in_two = (Encoder(pinned("hf:m"), CPU, "fp32", "paper", blocks) for blocks in (0, 1))
    torch.testing.assert_close(encoder(TILES), {"cls": tokens[:, 0], "mean": tokens[:, prefix:].mean(dim=1)})
    assert torch.equal(encoder(TILES)["mean"], encoder(TILES)["mean"])
    torch.testing.assert_close(cut_in_two.tail("cls")(cut_in_two(TILES)["tokens"]), tokens[:, 0])
    state = load_file("m/model.safetensors")
    del state[next(name for name in state if "layer" in name and name.endswith("weight"))]
    save_file(state, "m/model.safetensors")
    with pytest.raises(InputError, match="lack"):
        Encoder(pinned("hf:m"), CPU, "fp32", "paper")


def plain_features(name, tiles):
    if name.startswith("timm"):
        return timm.create_model(name[5:], pretrained=True, num_classes=0).eval()(tiles)
    return transformers.AutoModel.from_pretrained(name[3:]).eval()(tiles).last_hidden_state[:, 0]


@pytest.mark.parametrize("name", ["timm:resnet18.a1_in1k", "hf:facebook/dinov2-small"])
@torch.no_grad()
def test_real_weights_on_real_images_against_the_plain_pipeline(name, hub, real_data):
    weights, paths = hub(name), [real_data / "optos-native" / f"image_{n}.jpg" for n in (1610, 1713)]
    plain = transforms.Compose([transforms.Resize((1024, 1024)), transforms.Grayscale(3), transforms.ToTensor()])
    images = [(plain(Image.open(path).convert("RGB")) - 0.5) / 0.5 for path in paths]
    places = range(0, 785, 196)
    expected = plain_features(
        name, torch.stack([i[:, y : y + 224, x : x + 224] for i in images for y in places for x in places])
    )

    def ours(precision, fast):
        encoder = Encoder(weights, CPU, precision, "paper")
        bags = [cut(load_canvas(path, Images(fast_decode=fast)).pixels, Tiles()) for path in paths]
        return torch.cat([features[encoder.pooling] for features, _ in encode_bags(encoder, bags)])

    assert cosine(ours("fp32", False), expected).min() >= 0.9999
    assert cosine(ours("bf16", True), expected).mean() >= 0.997


@torch.no_grad()
def test_an_encoders_own_normalisation_in_colour(hub):
    tiles = torch.from_numpy(noise(2, 3, 224, 224))
    normalised = transforms.Normalize((0.485, 0.456, 0.406), (0.229, 0.224, 0.225))(tiles / 255)
    ours = Encoder(hub("timm:resnet18.a1_in1k"), CPU, "fp32", "encoder")(tiles)["mean"]
    torch.testing.assert_close(ours, plain_features("timm:resnet18.a1_in1k", normalised), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_features_do_not_depend_on_batch_or_order(encoder, precision):
    images = [noise(1, 420, 616, seed=seed) for seed in range(3)]
    images[0][:, :224], images[2][:, 196:] = 0, 0
    model = Encoder(pinned(str(encoder)), CPU, precision, "paper")

    def encoded(order):
        return {
            i: f["mean"]
            for i, (f, _) in zip(order, encode_bags(model, [cut(images[i], Tiles()) for i in order]), strict=True)
        }

    together = encoded([0, 1, 2])
    assert all(torch.equal(together[i], other[i]) for other in (encoded([2, 1]), encoded([0])) for i in other)
    direct = model(torch.from_numpy(np.stack(cut(images[2], Tiles())[0])))["mean"]
    assert cosine(together[2], direct).min() > 0.9999


def test_features_that_overflow_are_an_error(encoder):
    model = Encoder(pinned(str(encoder)), CPU, "fp16", "paper")
    model.network.blocks[0].mlp.fc1.bias.data.fill_(6e4)
    model.network.blocks[0].mlp.fc2.weight.data.fill_(1)
    with pytest.raises(WorkError, match="not finite"):
        list(encode_bags(model, [cut(noise(1, 224, 224), Tiles())]))


@pytest.mark.parametrize(("precision", "remedy"), [("fp16", "set encode.precision"), ("fp32", "check its weights")])
def test_a_wider_precision_is_advised_only_where_there_is_one(encoder, precision, remedy):
    model = Encoder(pinned(str(encoder)), CPU, precision, "paper")
    model.network.blocks[0].mlp.fc1.bias.data.fill_(float("nan"))
    with pytest.raises(WorkError, match=remedy):
        list(encode_bags(model, [cut(noise(1, 224, 224), Tiles())]))


def test_a_pin_is_kept_without_the_network_and_changed_weights_are_noticed(monkeypatch):
    Path("w").write_bytes(b"one")
    wanted = parse_encoder("vit-b-dino", Path())
    monkeypatch.setattr(fetching, "_download", lambda weights: weights.model_copy(update={"path": "w"}))
    first = fetching.pin(wanted, Path("cache"))
    monkeypatch.delattr(fetching, "_download")
    assert fetching.pin(wanted, Path("cache")) == first
    Path("w").write_bytes(b"other")
    with pytest.raises(WorkError, match="changed after"):
        fetching.verified(first)
    assert fetching.pin(wanted, Path("cache")).sha256 != first.sha256


@pytest.mark.parametrize(
    ("status", "remedy"),
    [(403, "accept the model's licence"), (404, "no such model"), (None, "where there is a network")],
)
def test_each_failure_to_fetch_has_its_remedy(monkeypatch, status, remedy):
    def refuse(*_, **__):
        cause = OSError()
        cause.response = SimpleNamespace(status_code=status)
        raise errors.LocalEntryNotFoundError("not cached") from cause

    monkeypatch.setattr("huggingface_hub.snapshot_download", refuse)
    monkeypatch.setattr("huggingface_hub.hf_hub_download", refuse)
    for name in ("vit-b-dinov3", "timm:resnet18.a1_in1k", "hf:facebook/dinov2-small"):
        with pytest.raises(InputError, match=f"{remedy}.*--weights"):
            pinned(name)


def test_torchvision_presets_ask_for_the_first_imagenet_weights(monkeypatch, tmp_path):
    asked = []
    monkeypatch.setenv("TORCH_HOME", str(tmp_path))
    monkeypatch.setattr(
        torch.hub,
        "download_url_to_file",
        lambda url, path, **k: (asked.append(k["hash_prefix"]), Path(path).write_text("w")),
    )
    assert pinned("resnet50").path.endswith("resnet50-0676ba61.pth")
    assert asked == ["0676ba61"]
