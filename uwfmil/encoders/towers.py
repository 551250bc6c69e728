"""The image network of a transformers model: the model itself, or the vision tower of CLIP and its like."""

import inspect
from typing import Any

import torch
import transformers
from torch import Tensor, nn

from uwfmil.core.errors import InputError, listed
from uwfmil.encoders.network import Network, last_maps, token_depths
from uwfmil.encoders.weights import TILE, Weights

# Classifier checkpoints have no pooler layer, and a ViT's is never used here.
OPTIONAL_TENSORS = ("pooler.dense", "mask_token")
FINAL_NORM_NAMES = ("layernorm", "post_layernorm", "norm")


def load_tower(weights: Weights) -> Any:
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    config = transformers.AutoConfig.from_pretrained(weights.path, trust_remote_code=False)
    if config.model_type == "vit_mae":
        config.mask_ratio = 0.0  # it masks in evaluation mode too
    model, report = transformers.AutoModel.from_pretrained(
        weights.path, config=config, output_loading_info=True, dtype=torch.float32, trust_remote_code=False
    )
    missing = sorted(name for name in report["missing_keys"] if not _is_optional(name))
    if missing:
        raise InputError(f"The weights of {weights.name} lack {listed(missing, 3)}; use a whole checkpoint.")
    tower = getattr(model, "vision_model", model).eval()
    if "pixel_values" not in inspect.signature(tower.forward).parameters:
        raise InputError(f"{weights.name} is not an image encoder; choose a vision model.")
    return tower


def _is_optional(tensor_name: str) -> bool:
    return any(part in tensor_name for part in OPTIONAL_TENSORS)


def from_transformers(tower: Any, normalisation: Any, wanted_size: int = TILE) -> Network:
    size, hidden = _first_size_that_runs(tower, wanted_size)
    patch = getattr(tower.config, "patch_size", None)
    if hidden.ndim == 3 and isinstance(patch, int):  # [tiles, tokens, width]
        prefix = hidden.shape[1] - (size // patch) ** 2
        if prefix >= 0:
            return _vit_network(tower, normalisation, prefix, size)
    # It has stages, and no one set of tokens.
    return Network(tower, _pooled_output, normalisation, at_depths=_stage_maps, size=size)


def _first_size_that_runs(tower: Any, wanted_size: int) -> tuple[int, Tensor]:
    """The wanted size, or else its own; and its last hidden state at that size."""
    own_size = getattr(tower.config, "image_size", TILE)
    if not isinstance(own_size, int):
        own_size = own_size[0]
    for size in dict.fromkeys((wanted_size, own_size)):
        try:
            with torch.no_grad():
                return size, _forward(tower, torch.zeros(1, 3, size, size)).last_hidden_state
        except (RuntimeError, TypeError, ValueError) as error:
            reason = " ".join(str(error).split())[:150]
    raise InputError(f"This {tower.config.model_type} model does not run on tiles ({reason}); try its timm version.")


def _forward(tower: Any, x: Tensor, **options: Any) -> Any:
    config = tower.config
    accepted = inspect.signature(tower.forward).parameters
    if "interpolate_pos_encoding" in accepted and config.image_size != x.shape[-1]:
        options["interpolate_pos_encoding"] = True
    if config.model_type == "vit_mae":  # it shuffles the patches even with no masking, unless given their order
        patches = (x.shape[-1] // config.patch_size) ** 2
        options["noise"] = torch.arange(patches, device=x.device, dtype=torch.float32).expand(len(x), -1)
    return tower(pixel_values=x, **options)


def _pooled_output(tower: Any, x: Tensor) -> Tensor:
    return _forward(tower, x).pooler_output.flatten(1)


def _stage_maps(tower: Any, x: Tensor, count: int) -> list[Tensor]:
    output = _forward(tower, x, output_hidden_states=True)
    maps = getattr(output, "reshaped_hidden_states", None) or output.hidden_states
    return last_maps(maps[1:], count)  # the first is the stem's


def _vit_network(tower: Any, normalisation: Any, prefix: int, size: int) -> Network:
    is_clip = hasattr(tower, "post_layernorm") and prefix > 0  # which normalises its CLS token alone

    def run(module: Any, x: Tensor) -> Tensor:
        tokens = _forward(module, x).last_hidden_state
        if is_clip:
            return _final_norm(module)(tokens)
        return tokens

    network = Network(
        module=tower,
        run=run,
        normalisation=normalisation,
        pooling="cls" if prefix and tower.config.model_type != "vit_mae" else "mean",
        prefix=prefix,
        has_cls=prefix > 0,
        blocks=_blocks(tower),
        norm=_final_norm(tower),
        own_pool=_own_pool(tower),
        size=size,
    )
    network.at_depths = token_depths(network)
    return network


def _final_norm(tower: Any) -> nn.Module:
    for name in FINAL_NORM_NAMES:
        if hasattr(tower, name):
            return getattr(tower, name)
    return nn.Identity()


def _blocks(tower: Any) -> list[nn.Module]:
    """Each family has its own name for them, so they are found by their number."""
    depth = getattr(tower.config, "num_hidden_layers", 0)
    for module in tower.modules():
        if isinstance(module, nn.ModuleList) and len(module) == depth:
            return list(module)
    return []


def _own_pool(tower: Any) -> nn.Module | None:
    """BEiT's mean and norm, or SigLIP's attention."""
    if getattr(tower.config, "use_mean_pooling", False):
        return tower.pooler
    return getattr(tower, "head", None)
