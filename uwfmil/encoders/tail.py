"""The part of an encoder that trains, and its commonest kind: a ViT's last blocks. whole.py has the other kind."""

import copy
import sys
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor, nn

from uwfmil.encoders.network import Network, computing_in, token_pool


class BlockCall(NamedTuple):
    """The arguments that a ViT passes to one of its blocks."""

    args: tuple[Any, ...]
    kwargs: dict[str, Any]


class TunedPart(nn.Module):
    """The part of an encoder that trains. It takes what the frozen part leaves of each tile, and gives features."""

    array_prefix: str  # of its weights in a model's file
    max_tiles = sys.maxsize  # that it should be given at once

    @property
    def trained(self) -> nn.Module:
        """What a model's file holds of it."""
        raise NotImplementedError

    def statistics(self) -> list[Tensor]:
        """What training changes beside the parameters."""
        return []


class Tail(TunedPart):
    """The part of a ViT that is fine-tuned: its last blocks, its final norm and its pooling.

    It stays in evaluation mode, so it draws no random numbers.
    """

    array_prefix = "blocks."

    def __init__(self, network: Network, other_arguments: list[BlockCall], dtype: torch.dtype) -> None:
        super().__init__()
        self.blocks = nn.ModuleList(copy.deepcopy(network.blocks[-len(other_arguments) :]))
        self.norm = copy.deepcopy(network.norm)
        self.other_arguments = other_arguments  # of each block, after its tokens
        self.dtype = dtype
        self.pool = token_pool(network, network.pooling, dtype)

    @property
    def trained(self) -> nn.Module:
        return self.blocks

    def train(self, mode: bool = True) -> Self:
        return super().train(False)

    def tokens(self, x: Tensor) -> Tensor:
        """[tiles, tokens, width], in and out."""
        for block, (args, kwargs) in zip(self.blocks, self.other_arguments, strict=True):
            x = block(x, *args, **kwargs)
            if isinstance(x, tuple):  # as some of transformers' blocks return
                x = x[0]
        return self.norm(x)

    def forward(self, x: Tensor) -> Tensor:
        """[tiles, tokens, width] to [tiles, width]."""
        # fp16 gradients would underflow without loss scaling, so only bf16 is used for training.
        dtype = torch.float32 if self.dtype == torch.float16 else self.dtype
        with computing_in(dtype, x.device):
            tokens = self.tokens(x.float())
        return self.pool(tokens)
