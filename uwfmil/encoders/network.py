"""A loaded network, and where its parts are."""

import contextlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor, nn

from uwfmil.core.errors import InputError
from uwfmil.encoders.weights import IMAGENET, TILE

Depths = Callable[[Any, Tensor, int], list[Tensor]]  # a module, tiles and a count, to [tiles, width] at each depth


@dataclass
class Network:
    module: nn.Module
    run: Callable[[Any, Tensor], Tensor]  # to [tiles, tokens, width] after the final norm, or to [tiles, width]
    normalisation: tuple[Sequence[float], Sequence[float]] | None
    pooling: str = "mean"  # or cls
    channels: int = 3
    prefix: int = 0  # CLS and register tokens
    has_cls: bool = False
    blocks: list[nn.Module] = field(default_factory=list)
    norm: nn.Module = field(default_factory=nn.Identity)
    pooled_norm: nn.Module = field(default_factory=nn.Identity)  # some ViTs were trained to normalise after pooling
    own_pool: Callable[[Tensor], Tensor] | None = None  # its makers' way from tokens to an embedding
    at_depths: Depths | None = None
    size: int = TILE
    note: str = ""  # how its file was read


def spaced(blocks: int, count: int) -> list[int]:
    """The indices of `count` blocks, evenly apart and ending with the last."""
    if count > blocks:
        raise InputError(f"An encoder of {blocks} blocks or stages cannot give {count} depths; lower encode.depths.")
    return [blocks * (number + 1) // count - 1 for number in range(count)]


def outputs_of(modules: Sequence[nn.Module], forward: Callable[[], object]) -> list[Tensor]:
    seen: list[Any] = []
    with contextlib.ExitStack() as hooks:
        for module in modules:
            hooks.enter_context(module.register_forward_hook(lambda _, __, output: seen.append(output)))
        forward()
    return [output[0] if isinstance(output, tuple) else output for output in seen]


def token_depths(network: Network) -> Depths:
    """Each block's tokens go through the final norm, as the last block's do."""

    def at_depths(module: Any, x: Tensor, count: int) -> list[Tensor]:
        blocks = [network.blocks[index] for index in spaced(len(network.blocks), count)]
        outputs = outputs_of(blocks, lambda: network.run(module, x))
        return [network.norm(tokens)[:, network.prefix :].mean(dim=1, dtype=torch.float32) for tokens in outputs]

    return at_depths


def map_means(maps: Sequence[Tensor], count: int) -> list[Tensor]:
    """Of the last stages, each [tiles, width, rows, columns]."""
    spaced(len(maps), count)
    return [each.mean(dim=(2, 3), dtype=torch.float32) for each in maps[-count:]]


def at_a_size_that_runs(architecture: str, create: Callable[..., Any]) -> Any:
    """A timm model at our tiles' size, with its positions resampled; or at its own, where it can have no other."""
    import timm

    config = timm.models.get_pretrained_cfg(architecture)
    if not (config and config.fixed_input_size):
        return create()
    if config.input_size[-1] == TILE:
        return create(img_size=TILE)
    try:
        model = create(img_size=TILE).eval()
        with torch.no_grad():
            model.forward_features(torch.zeros(1, getattr(model, "in_chans", 3), TILE, TILE))
    except (AssertionError, RuntimeError, TypeError, ValueError):
        model = create()
        model.only_size = config.input_size[-1]
    return model


def from_timm(model: Any, normalisation: Any, channels: int = 3) -> Network:
    size, is_vit = (
        getattr(model, "only_size", TILE),
        all(hasattr(model, n) for n in ("num_prefix_tokens", "blocks", "norm")),
    )

    def at_depths(module: Any, x: Tensor, count: int) -> list[Tensor]:
        stages = len(module.blocks if is_vit else module.feature_info)
        indices = spaced(stages, count)
        maps = module.forward_intermediates(x, indices if is_vit else count, norm=is_vit, intermediates_only=True)
        return map_means(maps, count)

    def embed(module: Any, x: Tensor) -> Tensor:
        return module.forward_head(module.forward_features(x), pre_logits=True)

    whole = Network(model, embed, normalisation, channels=channels, at_depths=at_depths, size=size)
    if not is_vit:
        return whole
    has_cls = getattr(model, "cls_token", None) is not None
    return replace(
        whole,
        run=lambda module, x: module.forward_features(x),
        pooling="cls" if has_cls and model.global_pool == "token" else "mean",
        prefix=model.num_prefix_tokens,
        has_cls=has_cls,
        blocks=list(model.blocks),
        norm=model.norm,
        pooled_norm=getattr(model, "fc_norm", None) or nn.Identity(),
        own_pool=lambda tokens: model.forward_head(tokens, pre_logits=True),
    )


def from_torchvision(model: Any) -> Network:
    def stages(resnet: Any, x: Tensor, count: int) -> list[Tensor]:
        return map_means(outputs_of([resnet.get_submodule(f"layer{n}") for n in range(1, 5)], lambda: resnet(x)), count)

    def tokens(vit: Any, x: Tensor) -> Tensor:
        return vit.encoder(torch.cat([vit.class_token.expand(len(x), -1, -1), vit._process_input(x)], dim=1))

    if hasattr(model, "fc"):
        model.fc = nn.Identity()
        return Network(model, lambda resnet, x: resnet(x), IMAGENET, at_depths=stages)
    layers = list(model.encoder.layers)
    network = Network(model, tokens, IMAGENET, "cls", prefix=1, has_cls=True, blocks=layers, norm=model.encoder.ln)
    return replace(network, at_depths=token_depths(network))
