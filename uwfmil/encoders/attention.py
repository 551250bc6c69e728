"""The choice between torch's fused attention kernel and plain matrix products."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel


def trains_faster_unfused(device: torch.device, dtype: torch.dtype) -> bool:
    """Fused attention is the faster everywhere but in bf16 on a CPU, where its backward pass is slow."""
    return device.type == "cpu" and dtype == torch.bfloat16


def fuse_attention(model: nn.Module, fused: bool) -> None:
    """Sets it for good, in a timm ViT."""
    for module in model.modules():
        if hasattr(module, "fused_attn"):
            module.fused_attn = fused  # type: ignore[assignment]


@contextmanager
def unfused_attention() -> Iterator[None]:
    """For any library's network within the block. Its products stay in bf16, which torch would otherwise widen."""
    backends = torch.backends.cuda  # the CPU obeys these too
    was_allowed = backends.fp16_bf16_reduction_math_sdp_allowed()
    backends.allow_fp16_bf16_reduction_math_sdp(True)
    try:
        with sdpa_kernel(SDPBackend.MATH):
            yield
    finally:
        backends.allow_fp16_bf16_reduction_math_sdp(was_allowed)
