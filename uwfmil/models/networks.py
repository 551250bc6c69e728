"""Builds each library's networks from pinned weights, strictly, and says where their parts are."""

import inspect
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from uwfmil.core.arrays import read_arrays
from uwfmil.core.errors import InputError, listed
from uwfmil.core.tensors import to_tensors
from uwfmil.models.names import TILE, Weights
from uwfmil.models.weights import hf_preprocessing

IMAGENET = ((0.485, 0.456, 0.406), (0.229, 0.224, 0.225))


@dataclass
class Network:
    module: nn.Module
    run: Callable[[Any, Tensor], Tensor]  # to [tiles, tokens, width] after the final norm, or to [tiles, width]
    normalisation: tuple[Sequence[float], Sequence[float]] | None
    pooling: str = "mean"
    channels: int = 3
    prefix: int = 0  # CLS and register tokens
    has_cls: bool = False
    blocks: list[nn.Module] = field(default_factory=list)
    norm: nn.Module = field(default_factory=nn.Identity)
    pooled_norm: nn.Module = field(default_factory=nn.Identity)  # some ViTs were trained to normalise after pooling


def load_network(weights: Weights) -> Network:
    loader = {"timm": _timm, "torchvision": _torchvision, "hf": _transformers, "mae": _pretrained_here}
    try:
        network = loader[weights.library](weights)
    except InputError:
        raise
    except (RuntimeError, ValueError, KeyError, OSError) as error:
        reason = " ".join(str(error).split())[:200]
        raise InputError(
            f"The weights of {weights.name} do not load ({reason}); check that they are this model's."
        ) from None
    network.module.eval().requires_grad_(False)
    return network


def create_timm(weights: Weights) -> Any:
    import timm

    config = timm.models.get_pretrained_cfg(weights.architecture)
    if config is None:
        raise InputError(f"timm has no model {weights.architecture}; check the name, or upgrade timm.")
    size = {"img_size": TILE} if config.fixed_input_size else {}
    # The classifier and pooling stay as published: changing either makes timm load loosely, or swap the norm.
    overlay = {"file": weights.path, "custom_load": False}
    return timm.create_model(weights.architecture, pretrained=True, pretrained_cfg_overlay=overlay, **size)


def _timm(weights: Weights) -> Network:
    model = create_timm(weights)
    return _from_timm(model, (model.pretrained_cfg["mean"], model.pretrained_cfg["std"]), channels=3)


def _pretrained_here(weights: Weights) -> Network:
    import timm

    arrays, about = read_arrays(Path(weights.path), kind="encoder")
    model = timm.create_model(about["architecture"], **about["arguments"])
    model.load_state_dict(to_tensors(arrays))
    return _from_timm(model, ([about["input"]["mean"]], [about["input"]["std"]]), channels=1)


def _from_timm(model: Any, normalisation: Any, channels: int) -> Network:
    if not all(hasattr(model, name) for name in ("num_prefix_tokens", "blocks", "norm")):
        return Network(model, lambda m, x: m.forward_head(m.forward_features(x), pre_logits=True), normalisation)
    has_cls = getattr(model, "cls_token", None) is not None
    return Network(
        model,
        lambda m, x: m.forward_features(x),
        normalisation,
        pooling="cls" if has_cls and model.global_pool == "token" else "mean",
        channels=channels,
        prefix=model.num_prefix_tokens,
        has_cls=has_cls,
        blocks=list(model.blocks),
        norm=model.norm,
        pooled_norm=getattr(model, "fc_norm", None) or nn.Identity(),
    )


def _torchvision(weights: Weights) -> Network:
    import torchvision
    from safetensors.torch import load_file

    model = torchvision.models.get_model(weights.architecture)
    is_plain = weights.path.endswith(".safetensors")
    model.load_state_dict(load_file(weights.path) if is_plain else torch.load(weights.path, "cpu", weights_only=True))
    if hasattr(model, "fc"):
        model.fc = nn.Identity()
        return Network(model, lambda m, x: m(x), IMAGENET)

    def tokens(vit: Any, x: Tensor) -> Tensor:
        return vit.encoder(torch.cat([vit.class_token.expand(len(x), -1, -1), vit._process_input(x)], dim=1))

    layers = list(model.encoder.layers)
    return Network(model, tokens, IMAGENET, "cls", prefix=1, has_cls=True, blocks=layers, norm=model.encoder.ln)


def _transformers(weights: Weights) -> Network:
    model = _load_transformers(weights)
    recipe, config = hf_preprocessing(Path(weights.path)), model.config
    normalisation = (recipe["image_mean"], recipe["image_std"]) if "image_mean" in recipe else None
    tokens = [name for name, _ in model.named_parameters() if name.endswith("cls_token")]
    if not tokens:
        return Network(model, lambda m, x: m(pixel_values=x).pooler_output.flatten(1), normalisation)
    accepted = inspect.signature(model.forward).parameters
    resized = "interpolate_pos_encoding" in accepted and config.image_size != TILE
    patches = (TILE // config.patch_size) ** 2

    def run(module: Any, x: Tensor) -> Tensor:
        extra: dict[str, Any] = {"interpolate_pos_encoding": True} if resized else {}
        if config.model_type == "vit_mae":  # it shuffles the patches even with no masking, unless given their order
            extra["noise"] = torch.arange(patches, device=x.device, dtype=torch.float32).expand(len(x), -1)
        return module(pixel_values=x, **extra).last_hidden_state

    with torch.no_grad():
        prefix = run(model.eval(), torch.zeros(1, 3, TILE, TILE)).shape[1] - patches
    stacks = [m for m in model.modules() if isinstance(m, nn.ModuleList) and len(m) == config.num_hidden_layers]
    return Network(
        model,
        run,
        normalisation,
        pooling="mean" if config.model_type == "vit_mae" else "cls",
        prefix=prefix,
        has_cls=True,
        blocks=list(stacks[0]) if stacks else [],
        norm=getattr(model, "layernorm", None) or getattr(model, "norm", None) or nn.Identity(),
    )


def _load_transformers(weights: Weights) -> Any:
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
