"""What an encoder's name means. No weights are touched here."""

from pathlib import Path
from typing import Literal

from uwfmil.core.config import Settings
from uwfmil.core.errors import InputError, choices

TILE = 224  # what every encoder is shown
ENCODER_FILE = "encoder.safetensors"
RUN_FILE = "run.json"


class Weights(Settings):
    """An encoder, and once pinned, the exact bytes behind it."""

    name: str
    library: Literal["timm", "torchvision", "hf", "mae"]
    architecture: str
    pooling: Literal["cls", "mean"] | None = None  # None leaves it to the network
    revision: str | None = None
    sha256: str = ""
    path: str = ""
    stamp: str = ""

    def identity(self) -> tuple[str, str, str]:
        """What decides the features. A folder's name and place do not."""
        return self.library, self.architecture if self.library in ("timm", "torchvision") else "", self.sha256


PRESETS = {
    "vit-b-mae": ("timm", "vit_base_patch16_224.mae", "mean"),
    "vit-b-supervised": ("torchvision", "vit_b_16", "cls"),
    "vit-b-dino": ("timm", "vit_base_patch16_224.dino", "cls"),
    "vit-b-dinov3": ("timm", "vit_base_patch16_dinov3.lvd1689m", "mean"),
    "resnet50": ("torchvision", "resnet50", "mean"),
    "resnet18": ("torchvision", "resnet18", "mean"),
}


def parse_encoder(name: str, base: Path) -> Weights:
    """Folders are relative to `base`."""
    if name in PRESETS:
        return Weights.model_validate(dict(zip(Weights.model_fields, (name, *PRESETS[name]), strict=False)))
    prefix, _, rest = name.partition(":")
    if prefix == "timm" and rest:
        return Weights(name=name, library="timm", architecture=rest)
    if prefix == "hf" and rest:
        local = str((base / rest).absolute()) if (base / rest / "config.json").is_file() else ""
        return Weights(name=name, library="hf", architecture=rest, path=local)
    place = (base / Path(name).expanduser()).absolute()
    if place.suffix == ".safetensors" and place.is_file():
        return Weights(name=name, library="mae", architecture="", pooling="mean", path=str(place))
    if (place / RUN_FILE).is_file() or (place / ENCODER_FILE).is_file():
        return Weights(name=name, library="mae", architecture="", pooling="mean", path=str(place / ENCODER_FILE))
    raise InputError(
        f"{name} is not an encoder; {choices(name, PRESETS)}, timm:NAME, hf:REPO or the folder of a pretrain run."
    )
