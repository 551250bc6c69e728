"""A loaded network, and where its parts are."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

IMAGENET = ((0.485, 0.456, 0.406), (0.229, 0.224, 0.225))


@dataclass
class Network:
    module: nn.Module
    run: Callable[[Any, Tensor], Tensor]  # to [tiles, tokens, width] after the final norm, or to [tiles, width]
    normalisation: tuple[Sequence[float], Sequence[float]] | None
    pooling: str = "mean"
    channels: int = 3
    prefix: int = 0  # CLS and register tokens
    has_cls: bool = False
    blocks: list[nn.Module] = field(default_factory=list)
    norm: nn.Module = field(default_factory=nn.Identity)
    pooled_norm: nn.Module = field(default_factory=nn.Identity)  # some ViTs were trained to normalise after pooling


def from_timm(model: Any, normalisation: Any, channels: int = 3) -> Network:
    if not all(hasattr(model, name) for name in ("num_prefix_tokens", "blocks", "norm")):
        return Network(model, lambda m, x: m.forward_head(m.forward_features(x), pre_logits=True), normalisation)
    has_cls = getattr(model, "cls_token", None) is not None
    return Network(
        model,
        lambda m, x: m.forward_features(x),
        normalisation,
        pooling="cls" if has_cls and model.global_pool == "token" else "mean",
        channels=channels,
        prefix=model.num_prefix_tokens,
        has_cls=has_cls,
        blocks=list(model.blocks),
        norm=model.norm,
        pooled_norm=getattr(model, "fc_norm", None) or nn.Identity(),
    )


def from_torchvision(model: Any) -> Network:
    if hasattr(model, "fc"):
        model.fc = nn.Identity()
        return Network(model, lambda m, x: m(x), IMAGENET)

    def tokens(vit: Any, x: Tensor) -> Tensor:
        return vit.encoder(torch.cat([vit.class_token.expand(len(x), -1, -1), vit._process_input(x)], dim=1))

    layers = list(model.encoder.layers)
    return Network(model, tokens, IMAGENET, "cls", prefix=1, has_cls=True, blocks=layers, norm=model.encoder.ln)
