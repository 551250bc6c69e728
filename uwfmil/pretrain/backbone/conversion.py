"""Any ViT that uwfmil loads, as the name, arguments and weights of a timm model, so that one code runs them all."""

from typing import Any, NamedTuple

import torch
from timm.layers import GluMlp
from timm.models.eva import Eva
from timm.models.vision_transformer import VisionTransformer
from torch import Tensor, nn

from uwfmil.core.files import Json
from uwfmil.encoders.network import Network
from uwfmil.encoders.weights import TILE

PLAIN, GATED = "vit_base_patch16_224", "vit_giant_patch14_dinov2"  # the arguments set every size
ROTARY, ROTARY_GATED = "vit_small_patch16_dinov3", "vit_small_plus_patch16_dinov3"
ACTIVATIONS = {
    **dict.fromkeys(("QuickGELU", "QuickGELUActivation"), "quick_gelu"),
    **dict.fromkeys(("GELUTanh", "PytorchGELUTanh"), "gelu_tanh"),
}
PROJECTIONS = (("q_proj", "query"), ("k_proj", "key"), ("v_proj", "value"))


class Converted(NamedTuple):
    architecture: str
    arguments: Json
    state: dict[str, Tensor]


def as_timm(network: Network) -> Converted:
    """It trusts that the network is a usual ViT. The caller compares the two."""
    is_timm = type(network.module) in (VisionTransformer, Eva)
    architecture, arguments, state = _described(network.module) if is_timm else _translated(network)
    width, channels, patch, _ = state["patch_embed.proj.weight"].shape
    sizes: Json = {"img_size": TILE, "patch_size": patch, "in_chans": channels, "embed_dim": width, "num_classes": 0}
    for module in network.blocks[0].modules():
        if activation := ACTIVATIONS.get(type(module).__name__):
            arguments["act_layer"] = activation
    if "blocks.0.mlp.fc1.weight" in state:
        sizes["mlp_ratio"] = _ratio(len(state["blocks.0.mlp.fc1.weight"]), width)
    return Converted(architecture, {**sizes, "depth": len(network.blocks), **arguments}, state)


def _ratio(hidden: int, width: int) -> float:
    """timm rounds the product down."""
    return hidden / width if hidden % width == 0 else (hidden + 0.5) / width


def _described(vit: Any) -> Converted:
    """Its name gives its family. The rest is read off the module, which may have been made with other arguments."""
    state = {name: value for name, value in vit.state_dict().items() if not name.startswith("head.")}
    block, registers = vit.blocks[0], 0 if vit.reg_token is None else vit.reg_token.shape[1]
    arguments = {
        "num_heads": block.attn.num_heads,
        "global_pool": vit.global_pool,
        "class_token": vit.cls_token is not None,
        "no_embed_class": vit.no_embed_class,
        "init_values": 1.0 if {"blocks.0.ls1.gamma", "blocks.0.gamma_1"} & state.keys() else None,
    }
    name, normalises_late = getattr(vit, "pretrained_cfg", {}).get("architecture"), "fc_norm.weight" in state
    if type(vit) is Eva:
        arguments |= {"num_reg_tokens": registers, "use_fc_norm": normalises_late, "dynamic_img_size": True}
        return Converted(name or ROTARY, arguments | {"qkv_bias": _has_query_bias(state)}, state)
    arguments |= {"reg_tokens": registers, "fc_norm": normalises_late, "pre_norm": "norm_pre.weight" in state}
    arguments |= {"qkv_bias": _has_query_bias(state), "qk_norm": "blocks.0.attn.q_norm.weight" in state}
    return Converted(GATED if isinstance(block.mlp, GluMlp) else name or PLAIN, arguments, state)


def _has_query_bias(state: dict[str, Tensor]) -> bool:
    return any(f"blocks.0.attn.{name}" in state for name in ("qkv.bias", "q_bias", "q_proj.bias"))


def _translated(network: Network) -> Converted:
    """From transformers or torchvision, by structure: the names of their parts change between versions."""
    module, first = network.module, network.blocks[0]
    config: Any = getattr(module, "config", None)
    is_rotary = config is not None and config.model_type == "dinov3_vit"
    state = _embeddings(network, is_rotary) | _named("norm", network.norm)
    for number, block in enumerate(network.blocks):
        state |= {f"blocks.{number}.{name}": value for name, value in _block(block, is_rotary).items()}
    arguments = {
        "num_heads": config.num_attention_heads if config else first.num_heads,
        "global_pool": "token" if network.has_cls else "avg",
        "class_token": network.has_cls,
        "no_embed_class": True,
        "init_values": 1.0 if _layer_scales(first) else None,
        "qkv_bias": True,
    }
    if hasattr(getattr(module, "head", None), "probe"):
        state, arguments["global_pool"] = state | _attention_pool(module.head), "map"
    registers = network.prefix - network.has_cls
    if is_rotary:
        is_gated = "blocks.0.mlp.fc1_g.weight" in state
        if is_gated:
            arguments["mlp_ratio"] = _ratio(config.intermediate_size, config.hidden_size)
        return Converted(ROTARY_GATED if is_gated else ROTARY, arguments | {"num_reg_tokens": registers}, state)
    is_gated = len(state["blocks.0.mlp.fc1.weight"]) != state["blocks.0.mlp.fc2.weight"].shape[1]
    arguments |= {"reg_tokens": registers, "fc_norm": False, "pre_norm": "norm_pre.weight" in state}
    return Converted(GATED if is_gated else PLAIN, arguments, state)


def _named(name: str, module: nn.Module) -> dict[str, Tensor]:
    return {f"{name}.{part}": value for part, value in module.state_dict().items()}


@torch.no_grad()
def _embeddings(network: Network, is_rotary: bool) -> dict[str, Tensor]:
    """On a zero image, the tokens are the prefix and the positions, however the library resamples and adds them."""
    stem = next(each for each in network.module.modules() if isinstance(each, nn.Conv2d))
    pre_norm = getattr(network.module, "pre_layrnorm", None)  # as CLIP spells it
    seen: list[Tensor] = []
    with (pre_norm or network.blocks[0]).register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0])):
        network.run(network.module, torch.zeros(1, stem.in_channels, TILE, TILE))
    first, tokens = int(network.has_cls), seen[0]
    found = {"cls_token": tokens[:, :first], "reg_token": tokens[:, first : network.prefix]}
    if not is_rotary:
        found["pos_embed"] = tokens[:, network.prefix :] - (0 if stem.bias is None else stem.bias)
    state = {name: value for name, value in found.items() if value.numel()} | _named("patch_embed.proj", stem)
    return state | (_named("norm_pre", pre_norm) if pre_norm else {})


def _attention_pool(head: Any) -> dict[str, Tensor]:
    """SigLIP's."""
    state = {"latent": head.probe} | _named("proj", head.attention.out_proj) | _named("norm", head.layernorm)
    for part in ("weight", "bias"):
        query, *rest = getattr(head.attention, f"in_proj_{part}").chunk(3)
        state |= {f"q.{part}": query, f"kv.{part}": torch.cat(rest)}
    return {f"attn_pool.{name}": value for name, value in (state | _named("mlp", head.mlp)).items()}


def _layer_scales(block: nn.Module) -> list[Tensor]:
    return [value for name, value in block.named_parameters() if name.endswith("lambda1")]


def _block(block: nn.Module, is_rotary: bool) -> dict[str, Tensor]:
    linears = {name: each for name, each in block.named_modules() if isinstance(each, nn.Linear)}
    weight, bias = _query_key_value(block, linears)
    projection, *inner, outer = linears.values()
    norm1, norm2 = (each for each in block.modules() if isinstance(each, nn.LayerNorm))
    state = _named("norm1", norm1) | _named("norm2", norm2) | _named("attn.proj", projection) | _named("mlp.fc2", outer)
    scales = ("gamma_1", "gamma_2") if is_rotary else ("ls1.gamma", "ls2.gamma")
    state |= {"attn.qkv.weight": weight, **dict(zip(scales, _layer_scales(block), strict=False))}
    if is_rotary:
        state["attn.q_bias"], _, state["attn.v_bias"] = bias.chunk(3)
    else:
        state["attn.qkv.bias"] = bias
    if is_rotary and len(inner) == 2:
        return state | _named("mlp.fc1_g", inner[0]) | _named("mlp.fc1_x", inner[1])
    state["mlp.fc1.weight"], state["mlp.fc1.bias"] = _joined(inner)
    return state


def _query_key_value(block: nn.Module, linears: dict[str, nn.Linear]) -> tuple[Tensor, Tensor]:
    """Takes their layers out of `linears`."""
    for each in block.modules():
        if isinstance(each, nn.MultiheadAttention):
            return each.in_proj_weight, each.in_proj_bias
    names = [next(name for name in linears if name.endswith(endings)) for endings in PROJECTIONS]
    return _joined([linears.pop(name) for name in names])


def _joined(layers: list[nn.Linear]) -> tuple[Tensor, Tensor]:
    biases = [torch.zeros(layer.out_features) if layer.bias is None else layer.bias.detach() for layer in layers]
    return torch.cat([layer.weight.detach() for layer in layers]), torch.cat(biases)
