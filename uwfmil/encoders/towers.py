"""The image network of a transformers model: the model itself, or the vision tower of CLIP and its like."""

import inspect
from dataclasses import replace
from typing import Any

import torch
import transformers
from torch import Tensor, nn

from uwfmil.core.errors import InputError, listed
from uwfmil.encoders.network import Network, map_means, token_depths
from uwfmil.encoders.weights import TILE, Weights

UNUSED = ("pooler.dense", "mask_token")  # classifier checkpoints have no pooler layer, and a ViT's is never used here


def load_tower(weights: Weights) -> Any:
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    config = transformers.AutoConfig.from_pretrained(weights.path, trust_remote_code=False)
    if config.model_type == "vit_mae":
        config.mask_ratio = 0.0  # it masks in evaluation mode too
    model, report = transformers.AutoModel.from_pretrained(
        weights.path, config=config, output_loading_info=True, dtype=torch.float32, trust_remote_code=False
    )
    if missing := [key for key in report["missing_keys"] if not any(part in key for part in UNUSED)]:
        raise InputError(f"The weights of {weights.name} lack {listed(sorted(missing), 3)}; use a whole checkpoint.")
    tower = getattr(model, "vision_model", model).eval()
    if "pixel_values" not in inspect.signature(tower.forward).parameters:
        raise InputError(f"{weights.name} is not an image encoder; choose a vision model.")
    return tower


def from_transformers(tower: Any, normalisation: Any) -> Network:
    config = tower.config
    own_size = getattr(config, "image_size", TILE)
    for size in dict.fromkeys((TILE, own_size if isinstance(own_size, int) else own_size[0])):
        try:
            with torch.no_grad():
                output = _forward(tower, torch.zeros(1, 3, size, size))
            break
        except (RuntimeError, TypeError, ValueError) as error:
            reason = " ".join(str(error).split())[:150]
    else:
        raise InputError(f"This {config.model_type} model does not run on tiles ({reason}); try its timm version.")
    depth, patch = getattr(config, "num_hidden_layers", 0), getattr(config, "patch_size", None)
    stacks = [each for each in tower.modules() if isinstance(each, nn.ModuleList) and len(each) == depth]
    tokens = output.last_hidden_state
    prefix = tokens.shape[1] - (size // patch) ** 2 if tokens.ndim == 3 and isinstance(patch, int) else -1
    if prefix < 0:  # it has stages, and no one set of tokens
        return Network(tower, _pooled_output, normalisation, at_depths=_stage_means, size=size)
    return _of_tokens(tower, normalisation, prefix, list(stacks[0]) if stacks else [], size)


def _forward(tower: Any, x: Tensor, **extra: Any) -> Any:
    config = tower.config
    accepted = inspect.signature(tower.forward).parameters
    if "interpolate_pos_encoding" in accepted and config.image_size != x.shape[-1]:
        extra["interpolate_pos_encoding"] = True
    if config.model_type == "vit_mae":  # it shuffles the patches even with no masking, unless given their order
        patches = (x.shape[-1] // config.patch_size) ** 2
        extra["noise"] = torch.arange(patches, device=x.device, dtype=torch.float32).expand(len(x), -1)
    return tower(pixel_values=x, **extra)


def _pooled_output(tower: Any, x: Tensor) -> Tensor:
    return _forward(tower, x).pooler_output.flatten(1)


def _stage_means(tower: Any, x: Tensor, count: int) -> list[Tensor]:
    output = _forward(tower, x, output_hidden_states=True)
    return map_means((getattr(output, "reshaped_hidden_states", None) or output.hidden_states)[1:], count)


def _of_tokens(tower: Any, normalisation: Any, prefix: int, blocks: list[nn.Module], size: int) -> Network:
    names = ("layernorm", "post_layernorm", "norm")
    norm = next((getattr(tower, name) for name in names if hasattr(tower, name)), nn.Identity())
    is_clip = hasattr(tower, "post_layernorm") and prefix > 0  # which normalises its CLS token alone

    def run(module: Any, x: Tensor) -> Tensor:
        tokens = _forward(module, x).last_hidden_state
        return norm(tokens) if is_clip else tokens

    pools = tower.pooler if getattr(tower.config, "use_mean_pooling", False) else getattr(tower, "head", None)
    pooling = "cls" if prefix and tower.config.model_type != "vit_mae" else "mean"
    network = Network(tower, run, normalisation, pooling, prefix=prefix, has_cls=prefix > 0, blocks=blocks, norm=norm)
    own_pool = (lambda tokens: pools(tokens)) if pools is not None else None
    return replace(network, own_pool=own_pool, at_depths=token_depths(network), size=size)
