"""The choice between torch's fused attention kernel and plain matrix products, in timm's ViTs."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import nn


def trains_faster_unfused(device: torch.device, dtype: torch.dtype) -> bool:
    """Fused attention is the faster everywhere but in bf16 on a CPU, where its backward pass is slow."""
    return device.type == "cpu" and dtype == torch.bfloat16


def fuse_attention(model: nn.Module, fused: bool) -> None:
    for module in model.modules():
        if hasattr(module, "fused_attn"):
            module.fused_attn = fused  # type: ignore[assignment]


@contextmanager
def unfused_attention(model: nn.Module) -> Iterator[None]:
    fused = nn.ModuleList(module for module in model.modules() if getattr(module, "fused_attn", False))
    fuse_attention(fused, False)
    try:
        yield
    finally:
        fuse_attention(fused, True)
