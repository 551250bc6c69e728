"""Builds the encoder of a checkpoint in timm, and loads it strictly."""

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
from uwfmil.encoders.checkpoints.parts import (
    CheckpointPart,
    choose_part,
    large_parts,
    parts_by_landmark,
    without_wrappers,
)
from uwfmil.encoders.checkpoints.read import Tensors, read_tensors
from uwfmil.encoders.checkpoints.shapes import Blueprint, infer_blueprint, needs_architecture, vit_overrides
from uwfmil.encoders.network import create_at_size
from uwfmil.encoders.weights import TILE, Weights

# Tensors that the model does not have are left out, unless their names say that they shape its input or its tokens.
SHAPES_FEATURES = re.compile(r"token|pos_?emb|rel_pos|rope|norm_pre|patch_|attn_pool|adapter|lora|prompt")
ONLY_FOR_TRAINING = re.compile(r"mask|decoder|head|predict")


class Built(NamedTuple):
    """The encoder of a checkpoint, loaded."""

    model: Any
    tensors: Tensors  # the encoder's own, as the file has them
    note: str  # what was taken, and what was left out


def build(weights: Weights, size: int = TILE) -> Built:
    tensors = without_wrappers(read_tensors(Path(weights.path)))
    if weights.architecture:
        part, blueprint = _find_named_architecture(tensors, weights)
    else:
        part, blueprint = _find_any_architecture(tensors, weights)
    unused: list[str] = []

    def create(**sizing: int) -> Any:
        nonlocal unused
        model = timm.create_model(blueprint.architecture, num_classes=0, **blueprint.arguments, **sizing)
        state, unused = _checked_state(model, part.tensors, weights.name)
        model.load_state_dict(state, strict=False)  # `_checked_state` has been strict, and knows what may be absent
        return model

    model = create_at_size(blueprint.architecture, create, size)

    taken = f"the part {part.prefix.rstrip('.')}" if part.prefix else "the whole file"
    note = f"took {taken} as {blueprint.description}."
    left_out = [part.prefix + name for name in unused] + part.outside
    if left_out:
        note += f" Left out: {listed(_shortened(left_out, part.prefix), 8)}."
    used = {name: value for name, value in part.tensors.items() if name not in unused}
    return Built(model, used, note)


def _find_any_architecture(tensors: Tensors, weights: Weights) -> tuple[CheckpointPart, Blueprint]:
    candidates = parts_by_landmark(tensors)
    if candidates:
        part = choose_part(candidates, weights.part, weights.name)
        return part, infer_blueprint(part, weights)
    if any("embeddings.patch_embedding" in name or "embedder.convolution" in name for name in tensors):
        raise InputError(
            f"{weights.name} is in transformers' layout; put it beside its config.json, and give hf:FOLDER."
        )
    if any(name.endswith("blocks.0.attn.qkv.weight") for name in tensors):
        raise needs_architecture(weights.name, "has a ViT's blocks, and lacks patch_embed.proj.weight")
    contents = listed(_shortened(tensors, ""), 5)
    raise needs_architecture(weights.name, f"holds no ViT or ResNet that uwfmil knows, but {contents}")


def _find_named_architecture(tensors: Tensors, weights: Weights) -> tuple[CheckpointPart, Blueprint]:
    name = weights.architecture.removeprefix("timm:")
    if not timm.is_model(name):
        raise InputError(f"timm has no model {name}; see timm.list_models(), or leave architecture out.")
    with torch.device("meta"):  # for its names alone
        empty_model: Any = timm.create_model(name, num_classes=0)
    is_vit = type(empty_model) is VisionTransformer
    is_resnet = hasattr(empty_model, "layer1")

    candidates = parts_by_landmark(tensors) if is_vit or is_resnet else []
    if not candidates:
        candidates = _best_matching_parts(empty_model, tensors)
    if not candidates:
        raise InputError(f"{weights.name} holds no tensors of a {name}; check its architecture.")
    part = choose_part(candidates, weights.part, weights.name)

    arguments = {}
    if is_vit and "patch_embed.proj.weight" in part.tensors:
        arguments = vit_overrides(part.tensors)
    if is_vit and weights.heads:
        arguments["num_heads"] = weights.heads
    return part, Blueprint(name, arguments, description=name)


def _best_matching_parts(model: Any, tensors: Tensors) -> list[CheckpointPart]:
    parts = large_parts(tensors, min_tensors=len(model.state_dict()) // 2)
    counts = [_count_matching(model, part.tensors) for part in parts]
    return [part for part, count in zip(parts, counts, strict=True) if count and count == max(counts)]


def _count_matching(model: Any, tensors: Tensors) -> int:
    try:
        return len(_through_timm_filter(model, tensors).keys() & model.state_dict().keys())
    except (KeyError, IndexError, ValueError, AssertionError, RuntimeError):  # the filter was given some other part
        return 0


def _through_timm_filter(model: Any, tensors: Tensors) -> Tensors:
    """timm has a filter for each family, which renames tensors and resamples positions."""
    entry_point = timm.models.model_entrypoint(model.pretrained_cfg["architecture"])
    family_filter = getattr(sys.modules[entry_point.__module__], "checkpoint_filter_fn", None)
    if tensors.keys() & {"register_tokens", "blocks.0.mlp.w12.weight"}:
        tensors = {"mask_token": torch.zeros(1), **tensors}  # by which timm knows DINOv2; fine-tuning drops it
    if family_filter is None:
        return dict(tensors)
    with contextlib.redirect_stdout(None):
        return dict(family_filter(dict(tensors), model))


def _checked_state(model: Any, tensors: Tensors, encoder_name: str) -> tuple[Tensors, list[str]]:
    """The state to load into the model, and the names of the tensors that it has no use for."""
    wanted = model.state_dict()
    state = _through_timm_filter(model, tensors)

    # Older files have no count of a batch norm's batches, which evaluation never reads.
    missing = [name for name in wanted if name not in state and not name.endswith("num_batches_tracked")]
    if missing:
        raise InputError(
            f"{encoder_name} lacks {listed(missing, 4)}; use a whole checkpoint, or check its architecture."
        )
    for name in wanted:
        if name in state and state[name].shape != wanted[name].shape:
            shapes = f"{list(state[name].shape)}, and not {list(wanted[name].shape)}"
            raise InputError(f"In {encoder_name}, {name} has the shape {shapes}; check its architecture.")

    extra = [name for name in state if name not in wanted]
    modules = {name.partition(".")[0] for name in wanted} - {"head"}
    needed = [name for name in extra if _would_change_features(name, modules)]
    if needed:
        raise needs_architecture(
            encoder_name, f"has {listed(needed, 3)}, which would change the features and which this model lacks"
        )
    unused = [name for name in tensors if name in extra or name == "mask_token"]
    return {name: value for name, value in state.items() if name in wanted}, unused


def _would_change_features(tensor_name: str, modules: set[str]) -> bool:
    """For a tensor that the model does not have. `modules` are the model's top-level names."""
    if tensor_name.partition(".")[0] in modules:
        return True
    return bool(SHAPES_FEATURES.search(tensor_name)) and not ONLY_FOR_TRAINING.search(tensor_name)


def _shortened(names: Iterable[str], prefix: str) -> list[str]:
    """For a message: each dotted name cut one step past what it shares with the prefix, and listed once."""
    prefix_steps = prefix.split(".")

    def shorten(name: str) -> str:
        steps = name.split(".")
        for depth, (step, prefix_step) in enumerate(zip(steps, prefix_steps, strict=False)):
            if step != prefix_step:
                return ".".join(steps[: depth + 1])
        return steps[0]

    return list(dict.fromkeys(map(shorten, names)))
