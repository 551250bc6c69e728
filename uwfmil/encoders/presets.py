"""Short names for the encoders that studies often use."""

from typing import Literal

from uwfmil.encoders.weights import IMAGENET, Weights


def _retfound(name: str, architecture: str, part: str, pooling: Literal["cls", "mean"]) -> Weights:
    """Each as its makers' fine-tuning script loads, pools and normalises it."""
    origin = Weights(name=name, library="file", repository=f"YukunZhou/{name}", normalisation=IMAGENET)
    return origin.model_copy(update={"architecture": architecture, "part": part, "pooling": pooling})


PRESETS = {
    each.name: each
    for each in (
        Weights(name="vit-b-mae", library="timm", architecture="vit_base_patch16_224.mae", pooling="mean"),
        Weights(name="vit-b-supervised", library="torchvision", architecture="vit_b_16", pooling="cls"),
        Weights(name="vit-b-dino", library="timm", architecture="vit_base_patch16_224.dino", pooling="cls"),
        Weights(name="vit-b-dinov3", library="timm", architecture="vit_base_patch16_dinov3.lvd1689m", pooling="mean"),
        Weights(name="resnet50", library="torchvision", architecture="resnet50", pooling="mean"),
        Weights(name="resnet18", library="torchvision", architecture="resnet18", pooling="mean"),
        *(
            _retfound(f"RETFound_mae_{data}", "vit_large_patch16_224", "model", "mean")
            for data in ("natureCFP", "natureOCT", "meh", "shanghai")
        ),
        *(
            _retfound(f"RETFound_dinov2_{data}", "vit_large_patch14_dinov2", "teacher", "cls")
            for data in ("meh", "shanghai")
        ),
    )
}


def preset(name: str) -> Weights | None:
    """In any case, and with - or _."""
    found = {known.casefold().replace("_", "-"): each for known, each in PRESETS.items()}
    weights = found.get(name.casefold().replace("_", "-"))
    return weights and weights.model_copy(update={"name": name})
