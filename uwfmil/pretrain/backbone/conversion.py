"""Describes any ViT that uwfmil loads as a timm model, so that one forward pass (vit.py) runs them all."""

from typing import Any, NamedTuple

import torch
from timm.layers import GluMlp
from timm.models.eva import Eva
from timm.models.vision_transformer import VisionTransformer
from torch import Tensor, nn

from uwfmil.core.files import Json
from uwfmil.encoders.network import Network
from uwfmil.encoders.weights import TILE

# A timm architecture for each kind of block. The arguments then set every size.
PLAIN = "vit_base_patch16_224"
GATED = "vit_giant_patch14_dinov2"
ROTARY = "vit_small_patch16_dinov3"
ROTARY_GATED = "vit_small_plus_patch16_dinov3"

ACTIVATIONS = {
    "QuickGELU": "quick_gelu",
    "QuickGELUActivation": "quick_gelu",
    "GELUTanh": "gelu_tanh",
    "PytorchGELUTanh": "gelu_tanh",
}
QKV_NAMES = (("q_proj", "query"), ("k_proj", "key"), ("v_proj", "value"))

StateDict = dict[str, Tensor]


class Converted(NamedTuple):
    """What timm needs to create a model, and the weights to load into it."""

    architecture: str
    arguments: Json
    state: StateDict


def as_timm(network: Network) -> Converted:
    """It assumes that the network is a plain ViT. The caller checks that the two give the same output."""
    if type(network.module) in (VisionTransformer, Eva):
        architecture, arguments, state = _from_timm(network.module)
    else:
        architecture, arguments, state = _from_another_library(network)

    width, channels, patch, _ = state["patch_embed.proj.weight"].shape
    sizes: Json = {"img_size": TILE, "patch_size": patch, "in_chans": channels, "embed_dim": width, "num_classes": 0}
    if "blocks.0.mlp.fc1.weight" in state:
        sizes["mlp_ratio"] = _mlp_ratio(len(state["blocks.0.mlp.fc1.weight"]), width)
    sizes["depth"] = len(network.blocks)
    for module in network.blocks[0].modules():
        if type(module).__name__ in ACTIVATIONS:
            arguments["act_layer"] = ACTIVATIONS[type(module).__name__]
    return Converted(architecture, sizes | arguments, state)


def _mlp_ratio(hidden: int, width: int) -> float:
    if hidden % width == 0:
        return hidden / width
    return (hidden + 0.5) / width  # timm rounds the product down


def _from_timm(vit: Any) -> Converted:
    """Its name gives its family. The rest is read off the module, which may have been made with other arguments."""
    state = {name: value for name, value in vit.state_dict().items() if not name.startswith("head.")}
    first_block = vit.blocks[0]
    architecture = getattr(vit, "pretrained_cfg", {}).get("architecture")
    registers = 0 if vit.reg_token is None else vit.reg_token.shape[1]
    has_layer_scale = "blocks.0.ls1.gamma" in state or "blocks.0.gamma_1" in state
    has_query_bias = any(f"blocks.0.attn.{name}" in state for name in ("qkv.bias", "q_bias", "q_proj.bias"))
    arguments = {
        "num_heads": first_block.attn.num_heads,
        "global_pool": vit.global_pool,
        "class_token": vit.cls_token is not None,
        "no_embed_class": vit.no_embed_class,
        "init_values": 1.0 if has_layer_scale else None,
    }
    if type(vit) is Eva:
        arguments |= {
            "num_reg_tokens": registers,
            "use_fc_norm": "fc_norm.weight" in state,
            "dynamic_img_size": True,
            "qkv_bias": has_query_bias,
        }
        return Converted(architecture or ROTARY, arguments, state)

    arguments |= {
        "reg_tokens": registers,
        "fc_norm": "fc_norm.weight" in state,
        "pre_norm": "norm_pre.weight" in state,
        "qkv_bias": has_query_bias,
        "qk_norm": "blocks.0.attn.q_norm.weight" in state,
    }
    if isinstance(first_block.mlp, GluMlp):
        architecture = GATED
    return Converted(architecture or PLAIN, arguments, state)


def _from_another_library(network: Network) -> Converted:
    """From transformers or torchvision. It goes by structure, since their names change between versions."""
    first_block = network.blocks[0]
    config: Any = getattr(network.module, "config", None)
    is_rotary = config is not None and config.model_type == "dinov3_vit"
    registers = network.prefix - network.has_cls

    state = _embedding_state(network, is_rotary) | _state_under("norm", network.norm)
    for number, block in enumerate(network.blocks):
        state |= {f"blocks.{number}.{name}": value for name, value in _block_state(block, is_rotary).items()}
    arguments = {
        "num_heads": config.num_attention_heads if config else first_block.num_heads,
        "global_pool": "token" if network.has_cls else "avg",
        "class_token": network.has_cls,
        "no_embed_class": True,
        "init_values": 1.0 if _layer_scales(first_block) else None,
        "qkv_bias": True,
    }
    head = getattr(network.module, "head", None)
    if hasattr(head, "probe"):
        state |= _attention_pool_state(head)
        arguments["global_pool"] = "map"

    if is_rotary:
        is_gated = "blocks.0.mlp.fc1_g.weight" in state
        if is_gated:
            arguments["mlp_ratio"] = _mlp_ratio(config.intermediate_size, config.hidden_size)
        arguments["num_reg_tokens"] = registers
        return Converted(ROTARY_GATED if is_gated else ROTARY, arguments, state)

    # A gated MLP's first layer has twice as many outputs as its second has inputs.
    is_gated = len(state["blocks.0.mlp.fc1.weight"]) != state["blocks.0.mlp.fc2.weight"].shape[1]
    arguments |= {"reg_tokens": registers, "fc_norm": False, "pre_norm": "norm_pre.weight" in state}
    return Converted(GATED if is_gated else PLAIN, arguments, state)


def _state_under(name: str, module: nn.Module) -> StateDict:
    return {f"{name}.{part}": value for part, value in module.state_dict().items()}


@torch.no_grad()
def _embedding_state(network: Network, is_rotary: bool) -> StateDict:
    """On an image of zeros, the first block gets just the prefix and the positions, however the library adds them."""
    stem = next(module for module in network.module.modules() if isinstance(module, nn.Conv2d))
    pre_norm = getattr(network.module, "pre_layrnorm", None)  # as CLIP spells it
    captured: list[Tensor] = []
    with (pre_norm or network.blocks[0]).register_forward_pre_hook(lambda _, inputs: captured.append(inputs[0])):
        network.run(network.module, torch.zeros(1, stem.in_channels, TILE, TILE))
    tokens = captured[0]  # [1, prefix + patches, width]

    state = _state_under("patch_embed.proj", stem)
    first_register = int(network.has_cls)
    if network.has_cls:
        state["cls_token"] = tokens[:, :1]
    if network.prefix > first_register:
        state["reg_token"] = tokens[:, first_register : network.prefix]
    if not is_rotary:
        stem_bias = 0 if stem.bias is None else stem.bias
        state["pos_embed"] = tokens[:, network.prefix :] - stem_bias
    if pre_norm:
        state |= _state_under("norm_pre", pre_norm)
    return state


def _attention_pool_state(head: Any) -> StateDict:
    """Of SigLIP's pooling layer."""
    state = {"latent": head.probe}
    state |= _state_under("proj", head.attention.out_proj)
    state |= _state_under("norm", head.layernorm)
    state |= _state_under("mlp", head.mlp)
    for part in ("weight", "bias"):
        query, key, value = getattr(head.attention, f"in_proj_{part}").chunk(3)
        state[f"q.{part}"] = query
        state[f"kv.{part}"] = torch.cat([key, value])
    return {f"attn_pool.{name}": value for name, value in state.items()}


def _layer_scales(block: nn.Module) -> list[Tensor]:
    return [value for name, value in block.named_parameters() if name.endswith("lambda1")]


def _block_state(block: nn.Module, is_rotary: bool) -> StateDict:
    linears = {name: module for name, module in block.named_modules() if isinstance(module, nn.Linear)}
    qkv_weight, qkv_bias = _pop_qkv(block, linears)
    projection, *mlp_inputs, mlp_output = linears.values()
    norm1, norm2 = (module for module in block.modules() if isinstance(module, nn.LayerNorm))

    state = {"attn.qkv.weight": qkv_weight}
    state |= _state_under("norm1", norm1) | _state_under("attn.proj", projection)
    state |= _state_under("norm2", norm2) | _state_under("mlp.fc2", mlp_output)
    if is_rotary:
        scale_names = ("gamma_1", "gamma_2")
        state["attn.q_bias"], _, state["attn.v_bias"] = qkv_bias.chunk(3)
    else:
        scale_names = ("ls1.gamma", "ls2.gamma")
        state["attn.qkv.bias"] = qkv_bias
    state.update(zip(scale_names, _layer_scales(block), strict=False))

    if is_rotary and len(mlp_inputs) == 2:
        state |= _state_under("mlp.fc1_g", mlp_inputs[0]) | _state_under("mlp.fc1_x", mlp_inputs[1])
    else:
        state["mlp.fc1.weight"], state["mlp.fc1.bias"] = _as_one_layer(mlp_inputs)
    return state


def _pop_qkv(block: nn.Module, linears: dict[str, nn.Linear]) -> tuple[Tensor, Tensor]:
    """The joined weight and bias of query, key and value. Their layers are taken out of `linears`."""
    for module in block.modules():
        if isinstance(module, nn.MultiheadAttention):
            return module.in_proj_weight, module.in_proj_bias
    layers = []
    for spellings in QKV_NAMES:
        name = next(name for name in linears if name.endswith(spellings))
        layers.append(linears.pop(name))
    return _as_one_layer(layers)


def _as_one_layer(layers: list[nn.Linear]) -> tuple[Tensor, Tensor]:
    weights = [layer.weight.detach() for layer in layers]
    biases = [torch.zeros(layer.out_features) if layer.bias is None else layer.bias.detach() for layer in layers]
    return torch.cat(weights), torch.cat(biases)
