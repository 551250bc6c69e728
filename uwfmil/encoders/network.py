"""One description of a loaded network for every library, and how timm's and torchvision's models get one."""

import contextlib
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from uwfmil.core.errors import InputError
from uwfmil.encoders.attention import trains_faster_unfused, unfused_attention
from uwfmil.encoders.weights import IMAGENET, TILE

# From a module, tiles and a count to a feature map at each depth: [tiles, width, rows, columns].
Depths = Callable[[Any, Tensor, int], list[Tensor]]


@dataclass
class Network:
    """A loaded model, with how to run it and where its parts are.

    Tuning takes a deep copy, so `run` and `own_pool` must not reach the module's parts through a closure.
    """

    module: nn.Module
    # From the module and tiles to [tiles, tokens, width] after the final norm; or to [tiles, width] if it is no ViT.
    run: Callable[[Any, Tensor], Tensor]
    normalisation: tuple[Sequence[float], Sequence[float]] | None  # its makers' means and standard deviations
    pooling: str = "mean"  # or cls
    channels: int = 3
    prefix: int = 0  # how many CLS and register tokens come before the patches
    has_cls: bool = False
    blocks: list[nn.Module] = field(default_factory=list)  # empty if it is no ViT
    norm: nn.Module = field(default_factory=nn.Identity)  # after the last block
    pooled_norm: nn.Module = field(default_factory=nn.Identity)  # some ViTs were trained to normalise after pooling
    own_pool: Callable[[Tensor], Tensor] | None = None  # its makers' way from tokens to an embedding
    at_depths: Depths | None = None
    size: int = TILE  # of its input
    note: str = ""  # how its file was read


@contextlib.contextmanager
def computing_in(dtype: torch.dtype, device: torch.device) -> Iterator[None]:
    """For a forward pass. One that will have a backward pass gets the attention that is the faster at that."""
    is_unfused = torch.is_grad_enabled() and trains_faster_unfused(device, dtype)
    attention = unfused_attention() if is_unfused else contextlib.nullcontext()
    with attention, torch.autocast(device.type, dtype, enabled=dtype != torch.float32):
        yield


def token_pool(network: Network, kind: str, dtype: torch.dtype) -> Callable[[Tensor], Tensor]:
    """A function from [tiles, tokens, width] to [tiles, width]. `kind` is cls, mean or own."""

    def pool(tokens: Tensor) -> Tensor:
        if kind == "own" and network.own_pool:
            with computing_in(dtype, tokens.device):
                return network.own_pool(tokens).float()
        if kind == "cls":
            return network.pooled_norm(tokens[:, 0].float())
        patches = tokens[:, network.prefix :]
        return network.pooled_norm(patches.mean(dim=1, dtype=torch.float32))

    return pool


def _require_depths(available: int, count: int) -> None:
    if count > available:
        raise InputError(f"An encoder of {available} blocks or stages cannot give {count} depths; lower encode.depths.")


def _spaced_blocks(blocks: int, count: int) -> list[int]:
    """The indices of `count` blocks, evenly apart and ending with the last."""
    _require_depths(blocks, count)
    return [blocks * (number + 1) // count - 1 for number in range(count)]


def _outputs_of(modules: Sequence[nn.Module], forward: Callable[[], object]) -> list[Tensor]:
    """What each of the modules gives during `forward`."""
    outputs = []

    def record(_module: nn.Module, _args: object, output: Any) -> None:
        outputs.append(output[0] if isinstance(output, tuple) else output)

    with contextlib.ExitStack() as hooks:
        for module in modules:
            hooks.enter_context(module.register_forward_hook(record))
        forward()
    return outputs


def tokens_at_depths(network: Network, module: Any, x: Tensor, count: int) -> list[Tensor]:
    """A ViT's [tiles, tokens, width]. Each block's tokens go through the final norm, as the last block's do."""
    blocks = [network.blocks[index] for index in _spaced_blocks(len(network.blocks), count)]
    return [network.norm(tokens) for tokens in _outputs_of(blocks, lambda: network.run(module, x))]


def patch_map(network: Network, tokens: Tensor) -> Tensor:
    """[tiles, tokens, width] to the patches' [tiles, width, rows, columns]."""
    patches = tokens[:, network.prefix :]
    side = math.isqrt(patches.shape[1])
    return patches.transpose(1, 2).unflatten(2, (side, side))


def token_depths(network: Network) -> Depths:
    def at_depths(module: Any, x: Tensor, count: int) -> list[Tensor]:
        return [patch_map(network, tokens) for tokens in tokens_at_depths(network, module, x, count)]

    return at_depths


def last_maps(maps: Sequence[Tensor], count: int) -> list[Tensor]:
    _require_depths(len(maps), count)
    return list(maps[-count:])


def create_at_size(architecture: str, create: Callable[..., Any], size: int) -> Any:
    """A timm model for inputs of this size, with its positions resampled; or at its own, where it can have no other."""
    import timm

    config = timm.models.get_pretrained_cfg(architecture)
    if not (config and config.fixed_input_size):
        return create()
    published_size = config.input_size[-1]
    if published_size == size:
        return create(img_size=size)
    try:
        model = create(img_size=size).eval()
        with torch.no_grad():
            model.forward_features(torch.zeros(1, getattr(model, "in_chans", 3), size, size))
    except (AssertionError, RuntimeError, TypeError, ValueError):
        model = create()
        model.only_size = published_size
    return model


def from_timm(model: Any, normalisation: Any, channels: int = 3, size: int = TILE) -> Network:
    size = getattr(model, "only_size", size)
    is_vit = all(hasattr(model, name) for name in ("num_prefix_tokens", "blocks", "norm"))
    if not is_vit:
        return Network(model, _timm_embedding, normalisation, channels=channels, at_depths=_timm_stages, size=size)

    has_cls = getattr(model, "cls_token", None) is not None
    return Network(
        module=model,
        run=lambda module, x: module.forward_features(x),
        normalisation=normalisation,
        pooling="cls" if has_cls and model.global_pool == "token" else "mean",
        channels=channels,
        prefix=model.num_prefix_tokens,
        has_cls=has_cls,
        blocks=list(model.blocks),
        norm=model.norm,
        pooled_norm=getattr(model, "fc_norm", None) or nn.Identity(),
        own_pool=partial(model.forward_head, pre_logits=True),
        at_depths=_timm_blocks,
        size=size,
    )


def _timm_embedding(model: Any, x: Tensor) -> Tensor:
    return model.forward_head(model.forward_features(x), pre_logits=True)


def _timm_stages(model: Any, x: Tensor, count: int) -> list[Tensor]:
    _require_depths(len(model.feature_info), count)
    maps = model.forward_intermediates(x, count, norm=False, intermediates_only=True)
    return last_maps(maps, count)


def _timm_blocks(vit: Any, x: Tensor, count: int) -> list[Tensor]:
    indices = _spaced_blocks(len(vit.blocks), count)
    maps = vit.forward_intermediates(x, indices, norm=True, intermediates_only=True)
    return last_maps(maps, count)


def from_torchvision(model: Any, size: int = TILE) -> Network:
    """A ResNet or a ViT."""
    if hasattr(model, "fc"):
        model.fc = nn.Identity()
        return Network(model, lambda resnet, x: resnet(x), IMAGENET, at_depths=_resnet_stages, size=size)
    network = Network(
        module=model,
        run=_torchvision_tokens,
        normalisation=IMAGENET,
        pooling="cls",
        prefix=1,
        has_cls=True,
        blocks=list(model.encoder.layers),
        norm=model.encoder.ln,
        size=size,
    )
    network.at_depths = token_depths(network)
    return network


def _resnet_stages(resnet: Any, x: Tensor, count: int) -> list[Tensor]:
    stages = [resnet.layer1, resnet.layer2, resnet.layer3, resnet.layer4]
    return last_maps(_outputs_of(stages, lambda: resnet(x)), count)


def _torchvision_tokens(vit: Any, x: Tensor) -> Tensor:
    patches = vit._process_input(x)  # [tiles, patches, width]
    cls = vit.class_token.expand(len(x), -1, -1)
    return vit.encoder(torch.cat([cls, patches], dim=1))
