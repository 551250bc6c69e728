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
        **{rf"^{3 + number}\.": f"layer{number}." for number in range(1, 5)},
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
# Of two copies of a network, DINO and I-JEPA are judged by the averaged one, and the others by the trained one.
JUDGED = re.compile(r"teacher|target_encoder")
SHADOWS = re.compile(r"student|momentum|encoder_k|(?<![a-z])ema(?![a-z])|averaged")


class Found(NamedTuple):
    prefix: str
    tensors: Tensors  # without it
    outside: list[str]  # the names of the file's other tensors


def unwrapped(tensors: Tensors) -> Tensors:
    return {CHUNKS.sub("blocks.", WRAPPERS.sub("", name)): value for name, value in tensors.items()}


def under(tensors: Tensors, prefix: str, renames: Mapping[str, str] | None = None) -> Found:
    inside = {name.removeprefix(prefix): value for name, value in tensors.items() if name.startswith(prefix)}
    for old, new in (renames or {}).items():
        inside = {re.sub(old, new, name): value for name, value in inside.items()}
    return Found(prefix, inside, [name for name in tensors if not name.startswith(prefix)])


def by_landmark(tensors: Tensors) -> list[Found]:
    return [
        under(tensors, name.removesuffix(landmark), renames)
        for landmark, renames in LANDMARKS.items()
        for name in tensors
        if name == landmark or name.endswith(f".{landmark}")
    ]


def by_size(tensors: Tensors, least: int) -> list[Found]:
    """Every part with that many tensors, for a family that has no landmark here."""
    prefixes = Counter(name[: dot.end()] for name in tensors for dot in re.finditer(r"^|\.", name))
    return [under(tensors, prefix) for prefix, count in prefixes.items() if count >= least]


def chosen(candidates: list[Found], part: str | None, name: str) -> Found:
    names = listed(each.prefix.rstrip(".") or '""' for each in candidates)
    if part is not None:
        left = [each for each in candidates if each.prefix == f"{part}.".lstrip(".")]
        left = left or [each for each in candidates if f".{part}." in f".{each.prefix}"]
    else:
        left = [each for each in candidates if JUDGED.search(each.prefix)]
        left = left or [each for each in candidates if not SHADOWS.search(each.prefix)] or candidates
    if not left or not all(_same(left[0].tensors, other.tensors) for other in left[1:]):
        raise InputError(f'{name} holds the encoders {names}; choose one with part = "..." under [encoders.NAME].')
    return left[0]


def _same(one: Tensors, other: Tensors) -> bool:
    return one.keys() == other.keys() and all(torch.equal(one[name], other[name]) for name in one)
