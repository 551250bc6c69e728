"""Vision models in transformers' layout, on the Hub or in a folder."""

import json
from pathlib import Path
from typing import TYPE_CHECKING

from uwfmil.core.errors import InputError, require_extra
from uwfmil.core.files import Json
from uwfmil.encoders.sources.base import Source, from_hub
from uwfmil.encoders.weights import Weights

if TYPE_CHECKING:
    from uwfmil.encoders.network import Network

CONFIG, PREPROCESSING = "config.json", "preprocessor_config.json"
PICKLED = "pytorch_model*.bin"  # all that older repositories have; transformers reads it as tensors alone
# Known to run at our size, and to embed as a CLS token or a mean, so planning need not load them.
PLAIN = ("vit", "vit_mae", "dinov2", "dinov2_with_registers", "dinov3_vit", "resnet", "convnext")


class TransformersSource(Source):
    library, form = "hf", "hf:REPO"

    def recognise(self, name: str, base: Path) -> Weights | None:
        prefix, _, rest = name.partition(":")
        if not (prefix == "hf" and rest):
            place = (base / Path(name).expanduser()).absolute()
            folder = place.parent if place.name in ("model.safetensors", "pytorch_model.bin") else place
            is_ours = (folder / CONFIG).is_file() and _read(folder / CONFIG).get("model_type")
            return Weights(name=name, library=self.library, path=str(folder)) if is_ours else None
        local = str((base / rest).absolute()) if (base / rest / CONFIG).is_file() else ""
        return Weights(name=name, library=self.library, architecture=rest, path=local)

    def fetch(self, weights: Weights) -> Weights:
        patterns = ["model*.safetensors", "model.safetensors.index.json", CONFIG, PREPROCESSING]
        folder = from_hub(weights.architecture, weights.revision, patterns)
        if not any(folder.glob("*.safetensors")):
            from_hub(weights.architecture, folder.name, [PICKLED, "pytorch_model.bin.index.json"])
        return weights.model_copy(update={"path": str(folder), "revision": folder.name})

    def files(self, weights: Weights) -> list[Path]:
        require_extra("transformers", "hf", weights.name)
        folder = Path(weights.path)
        if not (tensors := sorted(folder.glob("*.safetensors")) or sorted(folder.glob(PICKLED))):
            raise InputError(f"{weights.name} has no weights that transformers reads; write them with save_pretrained.")
        return tensors + [folder / name for name in (CONFIG, PREPROCESSING) if (folder / name).exists()]

    def build_name(self, weights: Weights) -> str:
        return ""  # config.json says it all, and is hashed

    def page(self, weights: Weights) -> str:
        return weights.architecture

    def must_be_asked(self, weights: Weights) -> bool:
        return _read(Path(weights.path, CONFIG)).get("model_type") not in PLAIN

    def load(self, weights: Weights) -> "Network":
        from uwfmil.encoders.towers import from_transformers, load_tower

        recipe = _read(Path(weights.path, PREPROCESSING))
        normalisation = (recipe["image_mean"], recipe["image_std"]) if "image_mean" in recipe else None
        return from_transformers(load_tower(weights), normalisation)


def _read(path: Path) -> Json:
    try:
        return json.loads(path.read_bytes()) if path.exists() else {}
    except ValueError:
        raise InputError(f"{path} is not JSON; download it again.") from None
