"""A frozen encoder from tile bytes to features, which can be cut in two for fine-tuning."""

import copy
import sys
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from uwfmil.core.errors import InputError
from uwfmil.core.messages import say
from uwfmil.encoders.feature_blocks import FeatureBlock
from uwfmil.encoders.network import computing_in, token_pool
from uwfmil.encoders.sources.base import CHANGE_THE_SETTING, no_cls, not_a_vit
from uwfmil.encoders.sources.registry import load_network
from uwfmil.encoders.speed_ups import cast_weights, fold_and_cast, speed_up_on_a_cpu
from uwfmil.encoders.tail import BlockCall, Tail, TunedPart
from uwfmil.encoders.weights import TILE, Weights

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
PAPER_NORMALISATION = ([0.5], [0.5])


class _BlockReached(Exception):
    """Raised to end a forward pass at a chosen block."""


class Encoder:
    """A frozen network on a device, with its normalisation, precision and pooling.

    To fine-tune, the last `blocks` blocks are left out of `__call__`, and `tail` gives a copy of them that can train.
    """

    max_batch = sys.maxsize  # tiles that it should be given at once, whatever the device
    feature_blocks: Sequence[FeatureBlock] = ()  # what its features are made of, where they are of several sorts

    def __init__(
        self,
        weights: Weights,
        device: torch.device,
        precision: str,
        normalise: str,
        blocks: int = 0,
        depths: int = 1,
        size: int = TILE,
    ) -> None:
        self.name = weights.name
        self.device = device
        self.dtype = DTYPES[precision]
        self.blocks = blocks
        self.depths = depths
        self.network = load_network(weights, size)
        self.pooling = weights.pooling or self.network.pooling

        mean, std = self._normalisation(normalise)
        self.mean = 255 * torch.tensor(mean, device=device).view(-1, 1, 1)  # [channels, 1, 1], on the scale of bytes
        self.std = 255 * torch.tensor(std, device=device).view(-1, 1, 1)

        self.agrees_with_fp32 = True
        self.network.module.to(device)
        if blocks:
            self._tail = self._cut_tail()  # before the weights are cast, since it trains in fp32
        if device.type == "cpu":
            speed_up_on_a_cpu(self.network, self.dtype, self._test_input())
        elif self.dtype == torch.float32:
            cast_weights(self.network, self.dtype)
        else:
            self._lower_precision(precision)

    @torch.no_grad()
    def __call__(self, tiles: Tensor) -> dict[str, Tensor]:
        """From [tiles, channels, size, size] bytes to [tiles, width] under every pooling, in one pass.

        To fine-tune, it gives instead the `tokens` that enter the tail: [tiles, tokens, width].
        """
        network = self.network
        x = self.normalised(tiles)
        with computing_in(self.dtype, self.device):
            if self.blocks:
                return {"tokens": self.frozen_tokens(x)}
            if self.depths > 1:
                return {"mean": self._joined_depths(x)}
            output = network.run(network.module, x)
        if output.ndim == 2:  # the network has pooled it already
            return {"mean": output.float()}

        kinds = ["cls", "mean"] if network.has_cls else ["mean"]
        if self.pooling not in kinds:
            kinds.append(self.pooling)
        return {kind: token_pool(network, kind, self.dtype)(output) for kind in kinds}

    def frozen_tokens(self, x: Tensor) -> Tensor:
        """From normalised tiles to the tokens that enter the tail."""
        return self._call_of(self.network.blocks[-self.blocks], x).args[0].to(self.dtype)

    def normalised(self, tiles: Tensor) -> Tensor:
        # Sent as bytes, which is a quarter of the traffic of floats.
        x = tiles.to(self.device, non_blocking=True).float()
        size = self.network.size
        if x.shape[-1] != size:
            x = F.interpolate(x, (size, size), mode="bilinear", antialias=True)
        if x.shape[1] > self.network.channels:  # only beside a copy that is being tuned on colour
            x = x.mean(dim=1, keepdim=True)
        x = (x - self.mean) / self.std
        x = x.expand(-1, self.network.channels, -1, -1)
        if x.stride(1) == 0 and self.device.type == "cpu" and not self.network.blocks:
            return x  # not copied, so that a GreyStem can tell that its channels are the same
        return x.contiguous(memory_format=torch.channels_last)

    def tail(self, pooling: str) -> TunedPart:
        """A fresh, trainable copy of the last blocks."""
        kind = self.pooling if pooling == "auto" else pooling
        if kind == "cls" and not self.network.has_cls:
            raise no_cls(self.name)
        tail = copy.deepcopy(self._tail)
        tail.pool = token_pool(self.network, kind, self.dtype)
        tail.blocks.requires_grad_(True)
        return tail

    @torch.no_grad()
    def has_own_pooling(self) -> bool:
        """Whether its makers' embedding is something other than the CLS token or mean that it would be given."""
        network = self.network
        tokens = network.run(network.module, self._test_input())  # also shows that it runs
        if network.own_pool is None:
            return False
        own = network.own_pool(tokens)
        plain = token_pool(network, network.pooling, self.dtype)(tokens)
        if own.ndim != 2:
            return False
        return own.shape != plain.shape or not torch.allclose(own, plain, atol=1e-4)

    def _normalisation(self, normalise: str) -> tuple[Sequence[float], Sequence[float]]:
        if normalise == "paper" or (normalise == "auto" and self.network.normalisation is None):
            return PAPER_NORMALISATION
        if self.network.normalisation is None:
            raise InputError(
                f"{self.name} does not say how to normalise its input; "
                'give its mean and std under [encoders.NAME], or set encode.normalise = "paper".'
            )
        mean, std = self.network.normalisation
        if len(mean) > self.network.channels:
            raise InputError(f"{self.name} takes one channel; give it one mean and one std.")
        return mean, std

    def _lower_precision(self, precision: str) -> None:
        # Only the CPU's fast path has been measured, so a GPU's is compared with fp32 before it is used.
        exact = self._test_output(torch.float32)
        fold_and_cast(self.network, self.dtype, self._test_input())
        cosine = torch.cosine_similarity(exact, self._test_output(self.dtype), 0)
        self.agrees_with_fp32 = bool(cosine > 0.99)  # false for NaN too
        if not self.agrees_with_fp32:
            say(f"Warning: {self.name} in {precision} has a cosine of {cosine:.3f} to fp32; see encode.precision.")

    def _joined_depths(self, x: Tensor) -> Tensor:
        """[tiles, the widths of all the depths]."""
        assert self.network.at_depths
        try:
            maps = self.network.at_depths(self.network.module, x, self.depths)
            return torch.cat([each.mean(dim=(2, 3), dtype=torch.float32) for each in maps], dim=1)
        except (AssertionError, AttributeError, IndexError, TypeError):
            raise InputError(
                f"{self.name} does not give features at {self.depths} depths; {CHANGE_THE_SETTING}."
            ) from None

    def _test_input(self) -> Tensor:
        """One tile of noise, always the same."""
        generator = torch.Generator().manual_seed(0)
        return self.normalised(torch.randint(256, (1, 1, TILE, TILE), dtype=torch.uint8, generator=generator))

    def _test_output(self, dtype: torch.dtype) -> Tensor:
        with computing_in(dtype, self.device):
            return self.network.run(self.network.module, self._test_input()).float().flatten()

    def _call_of(self, block: nn.Module, x: Tensor) -> BlockCall:
        """Runs the network as far as `block`."""
        calls = []

        def stop(_: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
            calls.append(BlockCall(args, kwargs))
            raise _BlockReached

        with block.register_forward_pre_hook(stop, with_kwargs=True), suppress(_BlockReached):
            self.network.run(self.network.module, x)
        return calls[0]

    @torch.no_grad()
    def _cut_tail(self) -> Tail:
        """The last blocks on their own, checked against the whole network."""
        network = self.network
        if not network.blocks:
            raise not_a_vit(self.name)
        if self.blocks > len(network.blocks):
            raise InputError(
                f"{self.name} has {len(network.blocks)} blocks, and not {self.blocks} to tune; {CHANGE_THE_SETTING}."
            )
        x = self._test_input()
        calls = [self._call_of(block, x) for block in network.blocks[-self.blocks :]]
        # What a block is passed beside its tokens (rotary positions, an absent mask) is the same for every tile.
        other_arguments = [BlockCall(call.args[1:], call.kwargs) for call in calls]
        tail = Tail(network, other_arguments, self.dtype)

        expected = network.run(network.module, x)
        with suppress(RuntimeError, TypeError):
            found = tail.tokens(calls[0].args[0])
            if found.shape == expected.shape and torch.allclose(found, expected, atol=1e-3):
                return tail
        raise InputError(f"{self.name} does more between its blocks than uwfmil can follow; use it frozen.")
