"""The timm model that a set of tensors was saved from, as far as their shapes tell."""

import math
import re
from typing import Any, NamedTuple

import numpy as np
from torch import nn

from uwfmil.core.errors import InputError
from uwfmil.encoders.checkpoints.parts import Found
from uwfmil.encoders.checkpoints.read import Tensors
from uwfmil.encoders.weights import Weights

# By width and depth. No tensor shows a ViT's heads, so only these sizes go without asking.
USUAL_HEADS = {
    (192, 12): 3,
    (384, 12): 6,
    (768, 12): 12,
    (1024, 24): 16,
    (1280, 32): 16,
    (1408, 40): 16,
    (1536, 40): 24,
}
# By the shape of layer1.0.conv2 and whether there is a conv3; then the blocks in each stage.
RESNETS = {
    (64, 64, False): {"resnet18": (2, 2, 2, 2), "resnet34": (3, 4, 6, 3)},
    (64, 64, True): {"resnet50": (3, 4, 6, 3), "resnet101": (3, 4, 23, 3), "resnet152": (3, 8, 36, 3)},
    (128, 4, True): {"resnext50_32x4d": (3, 4, 6, 3), "resnext101_32x4d": (3, 4, 23, 3)},
    (256, 8, True): {"resnext101_32x8d": (3, 4, 23, 3)},
    (256, 4, True): {"resnext101_64x4d": (3, 4, 23, 3)},
    (128, 128, True): {"wide_resnet50_2": (3, 4, 6, 3), "wide_resnet101_2": (3, 4, 23, 3)},
}
DINOV3 = {(384, 12, False): "small", (384, 12, True): "small_plus", (768, 12, False): "base"}
DINOV3 |= {(1024, 24, False): "large", (1280, 32, True): "huge_plus"}


class Blueprint(NamedTuple):
    architecture: str  # timm's name
    arguments: dict[str, Any]
    description: str


def unsettled(name: str, reason: str) -> InputError:
    return InputError(f'{name} {reason}; name its timm model with architecture = "..." under [encoders.NAME].')


def _count(tensors: Tensors, stack: str) -> int:
    return 1 + max((int(match[1]) for name in tensors if (match := re.match(rf"{stack}\.(\d+)\.", name))), default=-1)


def _has(tensors: Tensors, pattern: str) -> bool:
    return any(re.search(pattern, name) for name in tensors)


def inferred(found: Found, weights: Weights) -> Blueprint:
    if "patch_embed.proj.weight" in found.tensors and _has(found.tensors, r"^blocks\.\d+\.attn\.qkv\.weight"):
        return _dinov3(found.tensors, weights) if "storage_tokens" in found.tensors else _vit(found, weights)
    return _resnet(found.tensors, weights)


def _resnet(tensors: Tensors, weights: Weights) -> Blueprint:
    if not {"conv1.weight", "layer1.0.conv2.weight"} <= tensors.keys():
        raise unsettled(weights.name, "is not a plain ViT or ResNet, or lacks conv1 or layer1.0.conv2")
    family = RESNETS.get((*tensors["layer1.0.conv2.weight"].shape[:2], _has(tensors, r"\.conv3\.")), {})  # type: ignore[arg-type]
    found = [_count(tensors, f"layer{number}") for number in range(1, 5)]
    # The smallest that has room for them all, so that blocks which are missing get named.
    name = next((name for name, blocks in family.items() if all(np.less_equal(found, blocks))), None)
    if name is None:
        raise unsettled(weights.name, "is a ResNet of no usual size")
    return Blueprint(name, {"in_chans": tensors["conv1.weight"].shape[1]}, name)


def _dinov3(tensors: Tensors, weights: Weights) -> Blueprint:
    size = DINOV3.get((len(tensors["patch_embed.proj.weight"]), _count(tensors, "blocks"), _has(tensors, r"mlp\.w1\.")))
    if size is None:
        raise unsettled(weights.name, "is a DINOv3 of no usual size")
    name = f"vit_{size}_patch16_dinov3{'_qkvb' if _has(tensors, 'qkv.bias$') else ''}"
    return Blueprint(name, {}, name)


def vit_fittings(tensors: Tensors) -> dict[str, Any]:
    """What fine-tuning or a lab's own training changes in a ViT of any size."""
    fittings: dict[str, Any] = {"in_chans": tensors["patch_embed.proj.weight"].shape[1]}
    if _has(tensors, r"^fc_norm\."):
        fittings |= {"global_pool": "avg", "fc_norm": True}
    return fittings


def _vit(found: Found, weights: Weights) -> Blueprint:
    tensors = found.tensors
    if _has(tensors, r"^norm_pre\.|^attn_pool\.|^dist_token|rel(ative)?_pos|rope") or "cls_token" not in tensors:
        raise unsettled(weights.name, "has no cls_token, or has parts that a plain ViT has not")
    if "pos_embed" not in tensors:
        raise InputError(f"{weights.name} lacks pos_embed; use a whole checkpoint, or name its architecture.")
    (width, _, patch, _), depth = tensors["patch_embed.proj.weight"].shape, _count(tensors, "blocks")
    registers = next((tensors[name].shape[1] for name in ("register_tokens", "reg_token") if name in tensors), 0)
    places, heads = tensors["pos_embed"].shape[1], _heads(found, weights, width, depth)
    arguments = {
        **vit_fittings(tensors),
        **_mlp(tensors, width),
        "embed_dim": width,
        "depth": depth,
        "patch_size": patch,
        "num_heads": heads,
        "reg_tokens": registers,
        # timm's filter moves DINOv2's CLS position into the token where there are registers.
        "no_embed_class": "register_tokens" in tensors or math.isqrt(places) ** 2 == places,
        "qkv_bias": _has(tensors, r"^blocks\.\d+\.attn\.qkv\.bias"),
        "qk_norm": _has(tensors, r"\.q_norm\."),
        "init_values": 1.0 if _has(tensors, r"\.ls1\.gamma") else None,
    }
    description = f"a ViT of width {width}, {depth} blocks, {heads} heads and {patch} px patches"
    return Blueprint("vit_base_patch16_224", arguments, description)


def _mlp(tensors: Tensors, width: int) -> dict[str, Any]:
    from timm.layers import SwiGLUPacked

    def widest(pattern: str, axis: int) -> int:
        return max((value.shape[axis] for name, value in tensors.items() if re.match(pattern, name)), default=4 * width)

    hidden, inner = widest(r"blocks\.\d+\.mlp\.(fc1|w12)\.weight", 0), widest(r"blocks\.\d+\.mlp\.(fc2|w3)\.weight", 1)
    gated = {"mlp_layer": SwiGLUPacked, "act_layer": nn.SiLU} if hidden == 2 * inner else {}
    return {"mlp_ratio": (hidden + 0.5) / width, **gated}  # timm rounds the product down


def _heads(found: Found, weights: Weights, width: int, depth: int) -> int:
    if weights.heads:
        if width % weights.heads:
            raise InputError(
                f"{weights.name} has width {width}, which {weights.heads} heads do not divide; check heads."
            )
        return weights.heads
    if (norm := found.tensors.get("blocks.0.attn.q_norm.weight")) is not None:
        return width // len(norm)
    is_moco = width == 384 and "base_encoder" in found.prefix  # whose ViT-S has 12 heads, and not 6
    if (width, depth) in USUAL_HEADS and not is_moco:
        return USUAL_HEADS[width, depth]
    usual = next((blocks for size, blocks in USUAL_HEADS if size == width and blocks > depth), None)
    short = f" A usual one has {usual} blocks, so blocks.{depth} onwards may be missing." if usual else ""
    raise InputError(
        f"{weights.name} is a ViT of width {width} and {depth} blocks, whose tensors do not show its number of heads; "
        f'give heads = N, or architecture = "TIMM_NAME", under [encoders.NAME] in a study.{short}'
    )
