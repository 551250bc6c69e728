"""A frozen encoder from tile bytes to features, which can be cut in two for fine-tuning."""

import copy
from contextlib import AbstractContextManager, suppress
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from uwfmil.core.errors import InputError
from uwfmil.core.messages import say
from uwfmil.encoders.network import Network
from uwfmil.encoders.sources.registry import load_network
from uwfmil.encoders.weights import TILE, Weights

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}


def computing_in(dtype: torch.dtype, device: torch.device) -> AbstractContextManager[Any]:
    return torch.autocast(device.type, dtype, enabled=dtype != torch.float32)


def pooled(tokens: Tensor, prefix: int, pooling: str) -> Tensor:
    return tokens[:, 0].float() if pooling == "cls" else tokens[:, prefix:].mean(dim=1, dtype=torch.float32)


class _Reached(Exception):
    """Ends a forward pass at the first block that trains."""


class Encoder:
    def __init__(self, weights: Weights, device: torch.device, precision: str, normalise: str, blocks: int = 0) -> None:
        """The last `blocks` blocks are left out of `__call__`, and are what `tail` returns."""
        self.name, self.device, self.dtype, self.blocks = weights.name, device, DTYPES[precision], blocks
        self.network = network = load_network(weights)
        self.pooling = weights.pooling or network.pooling
        if normalise == "encoder" and network.normalisation is None:
            raise InputError(f'{self.name} does not say how to normalise its input; set encode.normalise = "paper".')
        mean, std = network.normalisation if normalise == "encoder" and network.normalisation else ([0.5], [0.5])
        self.mean, self.std = (255 * torch.tensor(v, device=device).view(-1, 1, 1) for v in (mean, std))
        network.module.to(device)
        if blocks:
            self._tail = self._cut_tail()
        if self.dtype != torch.float32:
            plain = self._probe_output(torch.float32) if device.type == "cuda" else None
            _speed_up(network, self.dtype, self._probe())
            # Only the CPU's fast path has been measured, so a GPU's is compared with fp32 before it is used.
            alike = 1 if plain is None else torch.cosine_similarity(plain, self._probe_output(self.dtype), 0)
            if not alike > 0.99:
                say(f"Warning: {self.name} in {precision} has a cosine of {alike:.3f} to fp32; see encode.precision.")

    def normalised(self, tiles: Tensor) -> Tensor:
        """From bytes, on the device: a quarter of the traffic of sending floats."""
        x = tiles.to(self.device, non_blocking=True).float()
        if x.shape[-1] != TILE:
            x = F.interpolate(x, (TILE, TILE), mode="bilinear", antialias=True)
        x = ((x - self.mean) / self.std).expand(-1, self.network.channels, -1, -1)
        return x.contiguous(memory_format=torch.channels_last)

    @torch.no_grad()
    def __call__(self, tiles: Tensor) -> dict[str, Tensor]:
        """Every pooling, from one pass. For fine-tuning, the `tokens` that enter the tail."""
        network = self.network
        with computing_in(self.dtype, self.device):
            if self.blocks:
                (tokens, *_), _ = self._inputs_of(network.blocks[-self.blocks], self.normalised(tiles))
                return {"tokens": tokens.to(self.dtype)}
            output = network.run(network.module, self.normalised(tiles))
        if output.ndim == 2:
            return {"mean": output.float()}
        poolings = ("cls", "mean") if network.has_cls else ("mean",)
        return {name: network.pooled_norm(pooled(output, network.prefix, name)) for name in poolings}

    def tail(self, pooling: str) -> "Tail":
        """A fresh, trainable copy."""
        tail = copy.deepcopy(self._tail)
        tail.pooling = self.pooling if pooling == "auto" else pooling
        if tail.pooling == "cls" and not self.network.has_cls:
            raise no_cls(self.name)
        tail.blocks.requires_grad_(True)
        return tail

    def _probe(self) -> Tensor:
        noise = torch.randint(256, (1, 1, TILE, TILE), dtype=torch.uint8, generator=torch.Generator().manual_seed(0))
        return self.normalised(noise)

    def _probe_output(self, dtype: torch.dtype) -> Tensor:
        with computing_in(dtype, self.device):
            return self.network.run(self.network.module, self._probe()).float().flatten()

    def _inputs_of(self, block: nn.Module, x: Tensor) -> tuple[tuple[Any, ...], dict[str, Any]]:
        seen = []

        def stop(_: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
            seen.append((args, kwargs))
            raise _Reached

        with block.register_forward_pre_hook(stop, with_kwargs=True), suppress(_Reached):
            self.network.run(self.network.module, x)
        return seen[0]

    @torch.no_grad()
    def _cut_tail(self) -> "Tail":
        network, x = self.network, self._probe()
        if self.blocks > len(network.blocks):
            has = f"has {len(network.blocks)} blocks" if network.blocks else "is not a ViT"
            raise InputError(
                f"{self.name} {has}, so finetune.blocks cannot be {self.blocks}; limit the variant's encoders."
            )
        # What else a block is passed (rotary positions, an absent mask) is the same for every tile.
        calls = [self._inputs_of(block, x) for block in network.blocks[-self.blocks :]]
        tail = Tail(network, [(args[1:], kwargs) for args, kwargs in calls], self.dtype)
        if not torch.allclose(tail.tokens(calls[0][0][0]), network.run(network.module, x), atol=1e-3):
            raise InputError(f"{self.name} does more between its blocks than uwfmil can follow; use it frozen.")
        return tail


class Tail(nn.Module):
    """The last blocks, the final norm and the pooling. It stays in evaluation mode, so it draws no random numbers."""

    def __init__(
        self, network: Network, extras: list[tuple[tuple[Any, ...], dict[str, Any]]], dtype: torch.dtype
    ) -> None:
        super().__init__()
        self.blocks = nn.ModuleList(copy.deepcopy(network.blocks[-len(extras) :]))
        self.norm, self.pooled_norm = copy.deepcopy(network.norm), copy.deepcopy(network.pooled_norm)
        self.extras, self.prefix, self.dtype, self.pooling = extras, network.prefix, dtype, network.pooling

    def tokens(self, x: Tensor) -> Tensor:
        for block, (args, kwargs) in zip(self.blocks, self.extras, strict=True):
            x = block(x, *args, **kwargs)
            x = x[0] if isinstance(x, tuple) else x
        return self.norm(x)

    def forward(self, x: Tensor) -> Tensor:
        # fp16 gradients would underflow without loss scaling, so only bf16 is used for training.
        with computing_in(self.dtype if self.dtype == torch.bfloat16 else torch.float32, x.device):
            tokens = self.tokens(x.float())
        return self.pooled_norm(pooled(tokens, self.prefix, self.pooling))


def no_cls(name: str) -> InputError:
    return InputError(f'{name} has no CLS token, so encode.pooling cannot be "cls"; limit the variant\'s encoders.')


@torch.no_grad()
def _speed_up(network: Network, dtype: torch.dtype, probe: Tensor) -> None:
    """Folds batch norms away, and casts weights once where autocast would cast them on every call."""
    if not network.blocks:
        folded = copy.deepcopy(network.module)
        _fold_batch_norms(folded)
        # Neighbours in a module need not be neighbours in its forward pass, so the fold is checked.
        with suppress(RuntimeError):
            if torch.allclose(network.run(folded, probe), network.run(network.module, probe), rtol=1e-3, atol=1e-3):
                network.module = folded
    for module in network.module.modules():
        if type(module) is nn.Linear:
            module.to(dtype)
        elif type(module) is nn.Conv2d and not network.blocks:
            module.to(dtype=dtype, memory_format=torch.channels_last)  # type: ignore[call-overload]


def _fold_batch_norms(root: nn.Module) -> None:
    for parent in list(root.modules()):
        for (first, conv), (second, norm) in pairwise(list(parent.named_children())):
            if type(conv) is nn.Conv2d and type(norm) is nn.BatchNorm2d and conv.out_channels == norm.num_features:
                setattr(parent, first, nn.utils.fuse_conv_bn_eval(conv, norm))
                setattr(parent, second, nn.Identity())
