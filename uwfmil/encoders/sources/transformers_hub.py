"""Vision models in transformers' layout, on the Hub or in a folder."""

import inspect
import json
from pathlib import Path
from typing import TYPE_CHECKING, Any

from uwfmil.core.errors import InputError, listed, require_extra
from uwfmil.encoders.sources.base import Source, from_hub
from uwfmil.encoders.weights import TILE, Weights

if TYPE_CHECKING:
    from torch import Tensor

    from uwfmil.encoders.network import Network

CONFIG, PREPROCESSING = "config.json", "preprocessor_config.json"


class TransformersSource(Source):
    library, form = "hf", "hf:REPO"

    def recognise(self, name: str, base: Path) -> Weights | None:
        prefix, _, rest = name.partition(":")
        if not (prefix == "hf" and rest):
            return None
        local = str((base / rest).absolute()) if (base / rest / CONFIG).is_file() else ""
        return Weights(name=name, library=self.library, architecture=rest, path=local)

    def fetch(self, weights: Weights) -> Weights:
        patterns = ["model*.safetensors", "model.safetensors.index.json", CONFIG, PREPROCESSING]
        folder = from_hub(weights.architecture, weights.revision, patterns)
        return weights.model_copy(update={"path": str(folder), "revision": folder.name})

    def files(self, weights: Weights) -> list[Path]:
        require_extra("transformers", "hf", weights.name)
        folder = Path(weights.path)
        if not (tensors := sorted(folder.glob("*.safetensors"))):
            raise InputError(f"{weights.name} has no .safetensors weights; convert them with save_pretrained.")
        return tensors + [folder / name for name in (CONFIG, PREPROCESSING) if (folder / name).exists()]

    def build_name(self, weights: Weights) -> str:
        return ""  # config.json says it all, and is hashed

    def may_have_tokens(self, weights: Weights) -> bool:
        return True

    def load(self, weights: Weights) -> "Network":
        import torch

        from uwfmil.encoders.network import Network

        model, path = _whole_model(weights), Path(weights.path, PREPROCESSING)
        recipe, config = json.loads(path.read_bytes()) if path.exists() else {}, model.config
        normalisation = (recipe["image_mean"], recipe["image_std"]) if "image_mean" in recipe else None
        if not any(name.endswith("cls_token") for name, _ in model.named_parameters()):
            return Network(model, lambda m, x: m(pixel_values=x).pooler_output.flatten(1), normalisation)
        accepted = inspect.signature(model.forward).parameters
        resized = "interpolate_pos_encoding" in accepted and config.image_size != TILE
        patches = (TILE // config.patch_size) ** 2

        def run(module: Any, x: "Tensor") -> "Tensor":
            extra: dict[str, Any] = {"interpolate_pos_encoding": True} if resized else {}
            if config.model_type == "vit_mae":  # it shuffles the patches even with no masking, unless given their order
                extra["noise"] = torch.arange(patches, device=x.device, dtype=torch.float32).expand(len(x), -1)
            return module(pixel_values=x, **extra).last_hidden_state

        with torch.no_grad():
            prefix = run(model.eval(), torch.zeros(1, 3, TILE, TILE)).shape[1] - patches
        stacks = [m for m in model.modules() if type(m) is torch.nn.ModuleList and len(m) == config.num_hidden_layers]
        norm = getattr(model, "layernorm", None) or getattr(model, "norm", None) or torch.nn.Identity()
        pooling, blocks = "mean" if config.model_type == "vit_mae" else "cls", list(stacks[0]) if stacks else []
        return Network(model, run, normalisation, pooling, prefix=prefix, has_cls=True, blocks=blocks, norm=norm)


def _whole_model(weights: Weights) -> Any:
    import torch
    import transformers

    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    config = transformers.AutoConfig.from_pretrained(weights.path, trust_remote_code=False)
    if config.model_type == "vit_mae":
        config.mask_ratio = 0.0  # it masks in evaluation mode too
    model, report = transformers.AutoModel.from_pretrained(
        weights.path, config=config, output_loading_info=True, dtype=torch.float32, trust_remote_code=False
    )
    if model.main_input_name != "pixel_values":
        raise InputError(f"{weights.name} is not an image encoder; choose a vision model.")
    # Classifier checkpoints have no pooler layer, and a ViT's is never used here.
    unused = ("pooler.dense", "mask_token")
    if missing := [key for key in report["missing_keys"] if not any(part in key for part in unused)]:
        raise InputError(f"The weights of {weights.name} lack {listed(sorted(missing), 3)}; use a whole checkpoint.")
    return model
