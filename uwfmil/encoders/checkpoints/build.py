"""Builds the encoder of a checkpoint in timm, strictly."""

import contextlib
import re
import sys
from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple

import timm
import torch
from timm.models.vision_transformer import VisionTransformer

from uwfmil.core.errors import InputError, listed
from uwfmil.encoders.checkpoints.parts import Found, by_landmark, by_size, chosen, unwrapped
from uwfmil.encoders.checkpoints.read import Tensors, read_tensors
from uwfmil.encoders.checkpoints.shapes import Blueprint, inferred, unsettled, vit_fittings
from uwfmil.encoders.network import at_a_size_that_runs
from uwfmil.encoders.weights import Weights

# Tensors that the model has no place for are left out, unless their names say that they shape its input or its tokens.
SHAPING = re.compile(r"token|pos_?emb|rel_pos|rope|norm_pre|patch_|attn_pool|adapter|lora|prompt")
HARMLESS = re.compile(r"mask|decoder|head|predict")


class Built(NamedTuple):
    model: Any
    tensors: Tensors  # the encoder's own, as the file has them
    note: str


def build(weights: Weights) -> Built:
    tensors = unwrapped(read_tensors(Path(weights.path)))
    found, blueprint = _named(tensors, weights) if weights.architecture else _unnamed(tensors, weights)
    unused: list[str] = []

    def loaded(**size: int) -> Any:
        model = timm.create_model(blueprint.architecture, num_classes=0, **blueprint.arguments, **size)
        state, unused[:] = _fitted(model, found.tensors, weights.name)
        model.load_state_dict(state, strict=False)  # `_fitted` has been strict, and knows what may be absent
        return model

    model = at_a_size_that_runs(blueprint.architecture, loaded)
    left_out = [found.prefix + name for name in unused] + found.outside
    part = f"the part {found.prefix.rstrip('.')}" if found.prefix else "the whole file"
    others = f" Left out: {listed(_groups(left_out, found.prefix), 8)}." if left_out else ""
    own = {name: value for name, value in found.tensors.items() if name not in unused}
    return Built(model, own, f"took {part} as {blueprint.description}.{others}")


def _unnamed(tensors: Tensors, weights: Weights) -> tuple[Found, Blueprint]:
    if candidates := by_landmark(tensors):
        return (found := chosen(candidates, weights.part, weights.name)), inferred(found, weights)
    if any("embeddings.patch_embedding" in name or "embedder.convolution" in name for name in tensors):
        raise InputError(
            f"{weights.name} is in transformers' layout; put it beside its config.json, and give hf:FOLDER."
        )
    if any(name.endswith("blocks.0.attn.qkv.weight") for name in tensors):
        raise unsettled(weights.name, "has a ViT's blocks, and lacks patch_embed.proj.weight")
    raise unsettled(weights.name, f"holds no ViT or ResNet that uwfmil can tell, but {listed(_groups(tensors, ''), 5)}")


def _named(tensors: Tensors, weights: Weights) -> tuple[Found, Blueprint]:
    name = weights.architecture.removeprefix("timm:")
    if not timm.is_model(name):
        raise InputError(f"timm has no model {name}; see timm.list_models(), or leave architecture out.")
    with torch.device("meta"):
        outline: Any = timm.create_model(name, num_classes=0)
    is_vit = type(outline) is VisionTransformer
    candidates = by_landmark(tensors) if is_vit or hasattr(outline, "layer1") else []
    if not candidates:
        parts = by_size(tensors, len(outline.state_dict()) // 2)
        scores = [_matches(outline, part.tensors) for part in parts]
        candidates = [part for part, score in zip(parts, scores, strict=True) if score and score == max(scores)]
    if not candidates:
        raise InputError(f"{weights.name} holds no tensors of a {name}; check its architecture.")
    found = chosen(candidates, weights.part, weights.name)
    arguments = vit_fittings(found.tensors) if is_vit and "patch_embed.proj.weight" in found.tensors else {}
    return found, Blueprint(name, arguments | ({"num_heads": weights.heads} if weights.heads and is_vit else {}), name)


def _matches(model: Any, tensors: Tensors) -> int:
    try:
        return len(_filtered(model, tensors).keys() & model.state_dict().keys())
    except (KeyError, IndexError, ValueError, AssertionError, RuntimeError):  # a filter, on some other part
        return 0


def _filtered(model: Any, tensors: Tensors) -> Tensors:
    """Through timm's own filter, which renames tensors and resamples positions."""
    maker = timm.models.model_entrypoint(model.pretrained_cfg["architecture"])
    convert = getattr(sys.modules[maker.__module__], "checkpoint_filter_fn", None)
    if tensors.keys() & {"register_tokens", "blocks.0.mlp.w12.weight"}:
        tensors = {"mask_token": torch.zeros(1), **tensors}  # by which timm knows DINOv2; fine-tuning drops it
    with contextlib.redirect_stdout(None):
        return dict(convert(dict(tensors), model) if convert else tensors)


def _fitted(model: Any, tensors: Tensors, name: str) -> tuple[Tensors, list[str]]:
    """The model's state, and the names of the tensors that it has no use for."""
    wanted, state = model.state_dict(), _filtered(model, tensors)
    # Older files have no count of a batch norm's batches, which evaluation never reads.
    if missing := [key for key in wanted if key not in state and not key.endswith("num_batches_tracked")]:
        raise InputError(f"{name} lacks {listed(missing, 4)}; use a whole checkpoint, or check its architecture.")
    for key in (key for key in wanted if key in state and state[key].shape != wanted[key].shape):
        shapes = f"{list(state[key].shape)}, and not {list(wanted[key].shape)}"
        raise InputError(f"In {name}, {key} has the shape {shapes}; check its architecture.")
    tops = {key.partition(".")[0] for key in wanted} - {"head"}
    extra = [key for key in state if key not in wanted]
    shaping = [
        key for key in extra if key.partition(".")[0] in tops or (SHAPING.search(key) and not HARMLESS.search(key))
    ]
    if shaping:
        raise unsettled(name, f"has {listed(shaping, 3)}, which would change the features and have no place here")
    unused = [key for key in tensors if key in extra or key == "mask_token"]
    return {key: value for key, value in state.items() if key in wanted}, unused


def _groups(names: Iterable[str], prefix: str) -> list[str]:
    """Each name cut one step past what it shares with the prefix."""
    taken = prefix.split(".")

    def cut(name: str) -> str:
        steps = name.split(".")
        shared = next((n for n, (one, other) in enumerate(zip(steps, taken, strict=False)) if one != other), 0)
        return ".".join(steps[: shared + 1])

    return list(dict.fromkeys(map(cut, names)))
