"""Works out the timm model that a set of tensors was saved from, as far as their shapes show it."""

import math
import re
from typing import Any, NamedTuple

from torch import nn

from uwfmil.core.errors import InputError
from uwfmil.encoders.checkpoints.parts import CheckpointPart
from uwfmil.encoders.checkpoints.read import Tensors
from uwfmil.encoders.weights import Weights

# By width and depth. No tensor shows a ViT's heads, so for any other size the user is asked.
STANDARD_HEADS = {
    (192, 12): 3,
    (384, 12): 6,
    (768, 12): 12,
    (1024, 24): 16,
    (1280, 32): 16,
    (1408, 40): 16,
    (1536, 40): 24,
}
# By the outputs and inputs of layer1.0.conv2, and whether there is a conv3. Each has the blocks in its four stages.
RESNETS = {
    (64, 64, False): {"resnet18": (2, 2, 2, 2), "resnet34": (3, 4, 6, 3)},
    (64, 64, True): {"resnet50": (3, 4, 6, 3), "resnet101": (3, 4, 23, 3), "resnet152": (3, 8, 36, 3)},
    (128, 4, True): {"resnext50_32x4d": (3, 4, 6, 3), "resnext101_32x4d": (3, 4, 23, 3)},
    (256, 8, True): {"resnext101_32x8d": (3, 4, 23, 3)},
    (256, 4, True): {"resnext101_64x4d": (3, 4, 23, 3)},
    (128, 128, True): {"wide_resnet50_2": (3, 4, 6, 3), "wide_resnet101_2": (3, 4, 23, 3)},
}
# By width, depth, and whether the MLP is gated.
DINOV3_SIZES = {
    (384, 12, False): "small",
    (384, 12, True): "small_plus",
    (768, 12, False): "base",
    (1024, 24, False): "large",
    (1280, 32, True): "huge_plus",
}


class Blueprint(NamedTuple):
    """How to make a model with timm.create_model."""

    architecture: str  # timm's name
    arguments: dict[str, Any]
    description: str  # for the user


def needs_architecture(name: str, reason: str) -> InputError:
    return InputError(f'{name} {reason}; name its timm model with architecture = "..." under [encoders.NAME].')


def infer_blueprint(part: CheckpointPart, weights: Weights) -> Blueprint:
    tensors = part.tensors
    is_vit = "patch_embed.proj.weight" in tensors and _has(tensors, r"^blocks\.\d+\.attn\.qkv\.weight")
    if not is_vit:
        return _resnet(tensors, weights)
    if "storage_tokens" in tensors:
        return _dinov3(tensors, weights)
    return _vit(part, weights)


def vit_overrides(tensors: Tensors) -> dict[str, Any]:
    """The arguments that fine-tuning or a lab's own training changes in a ViT of any size."""
    arguments: dict[str, Any] = {"in_chans": tensors["patch_embed.proj.weight"].shape[1]}
    if _has(tensors, r"^fc_norm\."):
        arguments |= {"global_pool": "avg", "fc_norm": True}
    return arguments


def _has(tensors: Tensors, pattern: str) -> bool:
    return any(re.search(pattern, name) for name in tensors)


def _count_blocks(tensors: Tensors, stack: str) -> int:
    """By the highest number among STACK.0, STACK.1 and so on."""
    count = 0
    for name in tensors:
        match = re.match(rf"{stack}\.(\d+)\.", name)
        if match:
            count = max(count, int(match[1]) + 1)
    return count


def _resnet(tensors: Tensors, weights: Weights) -> Blueprint:
    if "conv1.weight" not in tensors or "layer1.0.conv2.weight" not in tensors:
        raise needs_architecture(weights.name, "is not a plain ViT or ResNet, or lacks conv1 or layer1.0.conv2")
    outputs, inputs = tensors["layer1.0.conv2.weight"].shape[:2]
    family = RESNETS.get((outputs, inputs, _has(tensors, r"\.conv3\.")), {})
    found = [_count_blocks(tensors, f"layer{number}") for number in range(1, 5)]
    # The smallest that has room for them all, so that blocks which are missing get named.
    for name, blocks in family.items():
        if all(count <= room for count, room in zip(found, blocks, strict=True)):
            return Blueprint(name, {"in_chans": tensors["conv1.weight"].shape[1]}, description=name)
    raise needs_architecture(weights.name, "is a ResNet of no standard size")


def _dinov3(tensors: Tensors, weights: Weights) -> Blueprint:
    width = len(tensors["patch_embed.proj.weight"])
    is_gated = _has(tensors, r"mlp\.w1\.")
    size = DINOV3_SIZES.get((width, _count_blocks(tensors, "blocks"), is_gated))
    if size is None:
        raise needs_architecture(weights.name, "is a DINOv3 of no standard size")
    name = f"vit_{size}_patch16_dinov3"
    if _has(tensors, "qkv.bias$"):
        name += "_qkvb"
    return Blueprint(name, {}, description=name)


def _vit(part: CheckpointPart, weights: Weights) -> Blueprint:
    tensors = part.tensors
    if "cls_token" not in tensors or _has(tensors, r"^norm_pre\.|^attn_pool\.|^dist_token|rel(ative)?_pos|rope"):
        raise needs_architecture(weights.name, "has no cls_token, or has parts that a plain ViT has not")
    if "pos_embed" not in tensors:
        raise InputError(f"{weights.name} lacks pos_embed; use a whole checkpoint, or name its architecture.")

    width, _, patch, _ = tensors["patch_embed.proj.weight"].shape
    depth = _count_blocks(tensors, "blocks")
    heads = _heads(part, weights, width, depth)
    registers = tensors.get("register_tokens", tensors.get("reg_token"))  # [1, registers, width]
    positions = tensors["pos_embed"].shape[1]
    has_only_patch_positions = math.isqrt(positions) ** 2 == positions
    arguments = {
        **vit_overrides(tensors),
        **_mlp_arguments(tensors, width),
        "embed_dim": width,
        "depth": depth,
        "patch_size": patch,
        "num_heads": heads,
        "reg_tokens": 0 if registers is None else registers.shape[1],
        # timm's filter moves DINOv2's CLS position into the token where there are registers.
        "no_embed_class": has_only_patch_positions or "register_tokens" in tensors,
        "qkv_bias": _has(tensors, r"^blocks\.\d+\.attn\.qkv\.bias"),
        "qk_norm": _has(tensors, r"\.q_norm\."),
        "init_values": 1.0 if _has(tensors, r"\.ls1\.gamma") else None,
    }
    description = f"a ViT of width {width}, {depth} blocks, {heads} heads and {patch} px patches"
    return Blueprint("vit_base_patch16_224", arguments, description)


def _mlp_arguments(tensors: Tensors, width: int) -> dict[str, Any]:
    from timm.layers import SwiGLUPacked

    def widest(pattern: str, axis: int) -> int:
        sizes = [value.shape[axis] for name, value in tensors.items() if re.match(pattern, name)]
        return max(sizes, default=4 * width)

    first_outputs = widest(r"blocks\.\d+\.mlp\.(fc1|w12)\.weight", 0)
    second_inputs = widest(r"blocks\.\d+\.mlp\.(fc2|w3)\.weight", 1)
    arguments: dict[str, Any] = {"mlp_ratio": (first_outputs + 0.5) / width}  # timm rounds the product down
    if first_outputs == 2 * second_inputs:  # half of them gate the other half
        arguments |= {"mlp_layer": SwiGLUPacked, "act_layer": nn.SiLU}
    return arguments


def _heads(part: CheckpointPart, weights: Weights, width: int, depth: int) -> int:
    if weights.heads:
        if width % weights.heads:
            raise InputError(
                f"{weights.name} has width {width}, which {weights.heads} heads do not divide; check heads."
            )
        return weights.heads
    query_norm = part.tensors.get("blocks.0.attn.q_norm.weight")  # [the width of one head]
    if query_norm is not None:
        return width // len(query_norm)
    is_moco = width == 384 and "base_encoder" in part.prefix  # whose ViT-S has 12 heads, and not 6
    if (width, depth) in STANDARD_HEADS and not is_moco:
        return STANDARD_HEADS[width, depth]

    message = (
        f"{weights.name} is a ViT of width {width} and {depth} blocks, whose tensors do not show its number of heads; "
        'give heads = N, or architecture = "TIMM_NAME", under [encoders.NAME] in a study.'
    )
    for standard_width, standard_depth in STANDARD_HEADS:
        if standard_width == width and standard_depth > depth:
            message += f" A standard one has {standard_depth} blocks, so blocks.{depth} onwards may be missing."
    raise InputError(message)
