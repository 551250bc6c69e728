"""Vision models in transformers' layout."""

import json
from pathlib import Path
from typing import TYPE_CHECKING

from uwfmil.core.errors import InputError, require_extra
from uwfmil.core.files import Json
from uwfmil.encoders.sources.base import Source, absolute_path, from_hub
from uwfmil.encoders.weights import Weights

if TYPE_CHECKING:
    from uwfmil.encoders.network import Network

CONFIG = "config.json"
PREPROCESSING = "preprocessor_config.json"
PICKLED = "pytorch_model*.bin"  # all that older repositories have; transformers reads it as tensors alone
# These run at our size, and embed as a CLS token or a mean, so planning need not load them.
KNOWN_MODEL_TYPES = ("vit", "vit_mae", "dinov2", "dinov2_with_registers", "dinov3_vit", "resnet", "convnext")


class TransformersSource(Source):
    """A model that transformers saved: on the Hub, or in a folder."""

    library = "hf"
    name_format = "hf:REPO"

    def recognise(self, name: str, base: Path) -> Weights | None:
        prefix, _, repository = name.partition(":")
        if prefix == "hf" and repository:
            folder = (base / repository).absolute()
            path = str(folder) if (folder / CONFIG).is_file() else ""
            return Weights(name=name, library=self.library, architecture=repository, path=path)

        folder = absolute_path(name, base)
        if folder.name in ("model.safetensors", "pytorch_model.bin"):
            folder = folder.parent
        if (folder / CONFIG).is_file() and _read_config(folder / CONFIG).get("model_type"):
            return Weights(name=name, library=self.library, path=str(folder))
        return None

    def fetch(self, weights: Weights) -> Weights:
        patterns = ["model*.safetensors", "model.safetensors.index.json", CONFIG, PREPROCESSING]
        folder = from_hub(weights.architecture, weights.revision, patterns)
        if not any(folder.glob("*.safetensors")):
            from_hub(weights.architecture, folder.name, [PICKLED, "pytorch_model.bin.index.json"])
        return weights.model_copy(update={"path": str(folder), "revision": folder.name})

    def files(self, weights: Weights) -> list[Path]:
        require_extra("transformers", "hf", weights.name)
        folder = Path(weights.path)
        tensor_files = sorted(folder.glob("*.safetensors")) or sorted(folder.glob(PICKLED))
        if not tensor_files:
            raise InputError(f"{weights.name} has no weights that transformers reads; write them with save_pretrained.")
        configs = [folder / name for name in (CONFIG, PREPROCESSING) if (folder / name).exists()]
        return tensor_files + configs

    def architecture_key(self, weights: Weights) -> str:
        return ""  # config.json says it all, and is hashed

    def hub_repository(self, weights: Weights) -> str:
        return weights.architecture

    def needs_loading_to_check(self, weights: Weights) -> bool:
        return _read_config(Path(weights.path, CONFIG)).get("model_type") not in KNOWN_MODEL_TYPES

    def learnt_from_a_teacher(self, weights: Weights) -> bool:
        model_type = _read_config(Path(weights.path, CONFIG)).get("model_type", "") if weights.path else ""
        return "dino" in model_type or super().learnt_from_a_teacher(weights)

    def load(self, weights: Weights, size: int) -> "Network":
        from uwfmil.encoders.towers import from_transformers, load_tower

        preprocessing = _read_config(Path(weights.path, PREPROCESSING))
        normalisation = None
        if "image_mean" in preprocessing:
            normalisation = (preprocessing["image_mean"], preprocessing["image_std"])
        return from_transformers(load_tower(weights), normalisation, size)


def _read_config(path: Path) -> Json:
    if not path.exists():
        return {}
    try:
        return json.loads(path.read_bytes())
    except ValueError:
        raise InputError(f"{path} is not JSON; download it again.") from None
