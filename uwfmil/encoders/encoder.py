"""A frozen encoder from tile bytes to features, which can be cut in two for fine-tuning."""

import copy
from collections.abc import Callable
from contextlib import AbstractContextManager, suppress
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from uwfmil.core.errors import InputError
from uwfmil.core.messages import say
from uwfmil.encoders.network import Network
from uwfmil.encoders.sources.base import LIMIT, no_cls, not_a_vit
from uwfmil.encoders.sources.registry import load_network
from uwfmil.encoders.weights import TILE, Weights

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}


def computing_in(dtype: torch.dtype, device: torch.device) -> AbstractContextManager[Any]:
    return torch.autocast(device.type, dtype, enabled=dtype != torch.float32)


def token_pool(network: Network, kind: str, dtype: torch.dtype) -> Callable[[Tensor], Tensor]:
    """[tiles, tokens, width] to [tiles, width]."""

    def pool(tokens: Tensor) -> Tensor:
        if kind == "own" and network.own_pool:
            with computing_in(dtype, tokens.device):
                return network.own_pool(tokens).float()
        if kind == "cls":
            return network.pooled_norm(tokens[:, 0].float())
        return network.pooled_norm(tokens[:, network.prefix :].mean(dim=1, dtype=torch.float32))

    return pool


class _Reached(Exception):
    """Ends a forward pass at the first block that trains."""


class Encoder:
    def __init__(
        self, weights: Weights, device: torch.device, precision: str, normalise: str, blocks: int = 0, depths: int = 1
    ) -> None:
        """The last `blocks` blocks are left out of `__call__`, and are what `tail` returns."""
        self.name, self.device, self.dtype, self.blocks = weights.name, device, DTYPES[precision], blocks
        self.network = network = load_network(weights)
        self.pooling, self.depths = weights.pooling or network.pooling, depths
        if normalise == "encoder" and network.normalisation is None:
            remedy = 'give its mean and std under [encoders.NAME], or set encode.normalise = "paper"'
            raise InputError(f"{self.name} does not say how to normalise its input; {remedy}.")
        mean, std = network.normalisation if normalise == "encoder" and network.normalisation else ([0.5], [0.5])
        if len(mean) > network.channels:
            raise InputError(f"{self.name} takes one channel; give it one mean and one std.")
        self.mean, self.std = (255 * torch.tensor(v, device=device).view(-1, 1, 1) for v in (mean, std))
        network.module.to(device)
        if blocks:
            self._tail = self._cut_tail()
        if self.dtype == torch.float32:
            _lay_out(network, self.dtype)
        else:
            plain = self._probe_output(torch.float32) if device.type == "cuda" else None
            _speed_up(network, self.dtype, self._probe())
            # Only the CPU's fast path has been measured, so a GPU's is compared with fp32 before it is used.
            alike = 1 if plain is None else torch.cosine_similarity(plain, self._probe_output(self.dtype), 0)
            if not alike > 0.99:
                say(f"Warning: {self.name} in {precision} has a cosine of {alike:.3f} to fp32; see encode.precision.")

    def normalised(self, tiles: Tensor) -> Tensor:
        """From bytes, on the device: a quarter of the traffic of sending floats."""
        x = tiles.to(self.device, non_blocking=True).float()
        if x.shape[-1] != (size := self.network.size):
            x = F.interpolate(x, (size, size), mode="bilinear", antialias=True)
        x = ((x - self.mean) / self.std).expand(-1, self.network.channels, -1, -1)
        return x.contiguous(memory_format=torch.channels_last)

    @torch.no_grad()
    def __call__(self, tiles: Tensor) -> dict[str, Tensor]:
        """Every pooling, from one pass. For fine-tuning, the `tokens` that enter the tail."""
        network, x = self.network, self.normalised(tiles)
        with computing_in(self.dtype, self.device):
            if self.blocks:
                (tokens, *_), _ = self._inputs_of(network.blocks[-self.blocks], x)
                return {"tokens": tokens.to(self.dtype)}
            if self.depths > 1:
                return {"mean": self._joined_depths(x)}
            output = network.run(network.module, x)
        if output.ndim == 2:
            return {"mean": output.float()}
        kinds = dict.fromkeys(["cls", "mean", self.pooling] if network.has_cls else ["mean", self.pooling])
        return {kind: token_pool(network, kind, self.dtype)(output) for kind in kinds}

    def _joined_depths(self, x: Tensor) -> Tensor:
        assert self.network.at_depths
        try:
            return torch.cat(self.network.at_depths(self.network.module, x, self.depths), dim=1)
        except (AssertionError, AttributeError, IndexError, TypeError):
            raise InputError(f"{self.name} does not give features at {self.depths} depths; {LIMIT}.") from None

    @torch.no_grad()
    def has_own_pooling(self) -> bool:
        """Whether its makers' embedding is something other than the CLS token or mean that it would be given."""
        network = self.network
        output = network.run(network.module, self._probe())
        if network.own_pool is None:
            return False
        own, plain = network.own_pool(output), token_pool(network, network.pooling, self.dtype)(output)
        return own.ndim == 2 and (own.shape != plain.shape or not torch.allclose(own, plain, atol=1e-4))

    def tail(self, pooling: str) -> "Tail":
        """A fresh, trainable copy."""
        tail = copy.deepcopy(self._tail)
        kind = self.pooling if pooling == "auto" else pooling
        if kind == "cls" and not self.network.has_cls:
            raise no_cls(self.name)
        tail.pool = token_pool(self.network, kind, self.dtype)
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
            fewer = InputError(f"{self.name} has {len(network.blocks)} blocks, and not {self.blocks} to tune; {LIMIT}.")
            raise fewer if network.blocks else not_a_vit(self.name)
        # What else a block is passed (rotary positions, an absent mask) is the same for every tile.
        calls = [self._inputs_of(block, x) for block in network.blocks[-self.blocks :]]
        tail = Tail(network, [(args[1:], kwargs) for args, kwargs in calls], self.dtype)
        whole, found = network.run(network.module, x), None
        with suppress(RuntimeError, TypeError):
            found = tail.tokens(calls[0][0][0])
        if found is None or found.shape != whole.shape or not torch.allclose(found, whole, atol=1e-3):
            raise InputError(f"{self.name} does more between its blocks than uwfmil can follow; use it frozen.")
        return tail


class Tail(nn.Module):
    """The last blocks, the final norm and the pooling. It stays in evaluation mode, so it draws no random numbers."""

    def __init__(
        self, network: Network, extras: list[tuple[tuple[Any, ...], dict[str, Any]]], dtype: torch.dtype
    ) -> None:
        super().__init__()
        self.blocks = nn.ModuleList(copy.deepcopy(network.blocks[-len(extras) :]))
        self.norm, self.extras, self.dtype = copy.deepcopy(network.norm), extras, dtype
        self.pool = token_pool(network, network.pooling, dtype)

    def tokens(self, x: Tensor) -> Tensor:
        for block, (args, kwargs) in zip(self.blocks, self.extras, strict=True):
            x = block(x, *args, **kwargs)
            x = x[0] if isinstance(x, tuple) else x
        return self.norm(x)

    def forward(self, x: Tensor) -> Tensor:
        # fp16 gradients would underflow without loss scaling, so only bf16 is used for training.
        with computing_in(self.dtype if self.dtype == torch.bfloat16 else torch.float32, x.device):
            tokens = self.tokens(x.float())
        return self.pool(tokens)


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
    _lay_out(network, dtype)


def _lay_out(network: Network, dtype: torch.dtype) -> None:
    """As the kernels want the weights, which would otherwise be copied on every call."""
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
