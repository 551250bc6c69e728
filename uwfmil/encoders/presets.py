"""Short names for the encoders that studies often use."""

from typing import Literal

from uwfmil.encoders.weights import IMAGENET, Weights


def _retfound(name: str, architecture: str, part: str, pooling: Literal["cls", "mean"]) -> Weights:
    """As its makers' fine-tuning script loads, pools and normalises it."""
    return Weights(
        name=name,
        library="file",
        repository=f"YukunZhou/{name}",
        architecture=architecture,
        part=part,
        pooling=pooling,
        normalisation=IMAGENET,
        norm_after_pooling=pooling == "mean",
    )


_PRESETS = (
    Weights(name="vit-b-mae", library="timm", architecture="vit_base_patch16_224.mae", pooling="mean"),
    Weights(name="vit-b-supervised", library="torchvision", architecture="vit_b_16", pooling="cls"),
    Weights(name="vit-b-dino", library="timm", architecture="vit_base_patch16_224.dino", pooling="cls"),
    Weights(name="vit-b-dinov3", library="timm", architecture="vit_base_patch16_dinov3.lvd1689m", pooling="mean"),
    Weights(name="resnet50", library="torchvision", architecture="resnet50", pooling="mean"),
    Weights(name="resnet18", library="torchvision", architecture="resnet18", pooling="mean"),
    _retfound("RETFound_mae_natureCFP", "vit_large_patch16_224", "model", "mean"),
    _retfound("RETFound_mae_natureOCT", "vit_large_patch16_224", "model", "mean"),
    _retfound("RETFound_mae_meh", "vit_large_patch16_224", "model", "mean"),
    _retfound("RETFound_mae_shanghai", "vit_large_patch16_224", "model", "mean"),
    _retfound("RETFound_dinov2_meh", "vit_large_patch14_dinov2", "teacher", "cls"),
    _retfound("RETFound_dinov2_shanghai", "vit_large_patch14_dinov2", "teacher", "cls"),
)
PRESETS = {weights.name: weights for weights in _PRESETS}


def preset(name: str) -> Weights | None:
    """The name can be in any case, and with - or _."""
    for weights in _PRESETS:
        if _plain(weights.name) == _plain(name):
            return weights.model_copy(update={"name": name})
    return None


def _plain(name: str) -> str:
    return name.casefold().replace("_", "-")
