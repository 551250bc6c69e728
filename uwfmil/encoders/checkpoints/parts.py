"""Finds the encoder among a checkpoint's tensors, by the tensors that every encoder of a family has."""

import re
from collections import Counter
from collections.abc import Mapping
from typing import NamedTuple

import torch

from uwfmil.core.errors import InputError, listed
from uwfmil.encoders.checkpoints.read import Tensors

WRAPPERS = re.compile(r"(?<![^.])(_orig_mod|_checkpoint_wrapped_module|_fsdp_wrapped_module)\.")
CHUNKS = re.compile(r"(?<![^.])blocks\.\d+\.(?=\d+\.(norm[12]|attn|mlp|ls[12])\.)")  # DINOv2's, under FSDP
# A tensor that marks a family, and how that family's names become timm's.
LANDMARKS: dict[str, dict[str, str]] = {
    "patch_embed.proj.weight": {r"gamma_([12])$": r"ls\1.gamma"},
    "layer1.0.conv1.weight": {},
    "4.0.conv1.weight": {  # a ResNet's children in an nn.Sequential
        r"^0\.": "conv1.",
        r"^1\.": "bn1.",
        r"^4\.": "layer1.",
        r"^5\.": "layer2.",
        r"^6\.": "layer3.",
        r"^7\.": "layer4.",
    },
    "conv_proj.weight": {  # torchvision's ViT
        r"^conv_proj": "patch_embed.proj",
        r"^class_token": "cls_token",
        r"^encoder\.pos_embedding": "pos_embed",
        r"^encoder\.layers\.encoder_layer_": "blocks.",
        r"^encoder\.ln\.": "norm.",
        r"\.ln_": ".norm",
        r"self_attention\.in_proj_": "attn.qkv.",
        r"self_attention\.out_proj": "attn.proj",
        r"mlp\.(0|linear_1)\.": "mlp.fc1.",
        r"mlp\.(3|linear_2)\.": "mlp.fc2.",
    },
}
# Of two copies of a network, DINO and I-JEPA are evaluated on the averaged one, and the others on the trained one.
PREFERRED_COPY = re.compile(r"teacher|target_encoder")
SECONDARY_COPY = re.compile(r"student|momentum|encoder_k|(?<![a-z])ema(?![a-z])|averaged")


class CheckpointPart(NamedTuple):
    """The tensors of a checkpoint that lie under one prefix."""

    prefix: str  # empty, or ending in a dot
    tensors: Tensors  # by their names without it
    outside: list[str]  # the names of the file's other tensors


def without_wrappers(tensors: Tensors) -> Tensors:
    """Takes out of the names what torch.compile, activation checkpointing and FSDP put in."""
    return {CHUNKS.sub("blocks.", WRAPPERS.sub("", name)): value for name, value in tensors.items()}


def _part_under(tensors: Tensors, prefix: str, renames: Mapping[str, str]) -> CheckpointPart:
    inside = {name.removeprefix(prefix): value for name, value in tensors.items() if name.startswith(prefix)}
    for old, new in renames.items():
        inside = {re.sub(old, new, name): value for name, value in inside.items()}
    outside = [name for name in tensors if not name.startswith(prefix)]
    return CheckpointPart(prefix, inside, outside)


def parts_by_landmark(tensors: Tensors) -> list[CheckpointPart]:
    """Every ViT and ResNet in the checkpoint, with timm's names."""
    parts = []
    for landmark, renames in LANDMARKS.items():
        for name in tensors:
            if name == landmark or name.endswith(f".{landmark}"):
                parts.append(_part_under(tensors, name.removesuffix(landmark), renames))
    return parts


def large_parts(tensors: Tensors, min_tensors: int) -> list[CheckpointPart]:
    """Every part with that many tensors, for a family that has no landmark here."""
    sizes: Counter[str] = Counter()
    for name in tensors:
        for start_or_dot in re.finditer(r"^|\.", name):
            sizes[name[: start_or_dot.end()]] += 1
    return [_part_under(tensors, prefix, {}) for prefix, size in sizes.items() if size >= min_tensors]


def choose_part(candidates: list[CheckpointPart], wanted: str | None, encoder_name: str) -> CheckpointPart:
    """`wanted` is the user's `part` setting. Refuses where two different encoders would do."""
    if wanted is not None:
        exact = [part for part in candidates if part.prefix == f"{wanted}.".lstrip(".")]
        containing = [part for part in candidates if f".{wanted}." in f".{part.prefix}"]
        best = exact or containing
    else:
        preferred = [part for part in candidates if PREFERRED_COPY.search(part.prefix)]
        primary = [part for part in candidates if not SECONDARY_COPY.search(part.prefix)]
        best = preferred or primary or candidates

    if best and all(_are_equal(best[0].tensors, other.tensors) for other in best[1:]):
        return best[0]
    names = listed(part.prefix.rstrip(".") or '""' for part in candidates)
    raise InputError(f'{encoder_name} holds the encoders {names}; choose one with part = "..." under [encoders.NAME].')


def _are_equal(one: Tensors, other: Tensors) -> bool:
    return one.keys() == other.keys() and all(torch.equal(one[name], other[name]) for name in one)
