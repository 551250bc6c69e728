"""Changes to a frozen network that make it faster, and leave its outputs the same but for rounding."""

import copy
from collections.abc import Callable
from contextlib import suppress
from itertools import pairwise

import torch
from torch import Tensor, nn

from uwfmil.encoders.grey_stem import use_grey_stem
from uwfmil.encoders.network import Network
from uwfmil.encoders.winograd import FrozenWinogradConv, use_frozen_winograd


@torch.no_grad()
def fold_and_cast(network: Network, dtype: torch.dtype, test_input: Tensor) -> None:
    """Folds a CNN's batch norms away, and casts weights once where autocast would cast them on every call."""
    if not network.blocks:
        _change_if_same(network, _fold_batch_norms, test_input)
    cast_weights(network, dtype)


@torch.no_grad()
def speed_up_on_a_cpu(network: Network, dtype: torch.dtype, test_input: Tensor) -> None:
    """As on any device. A CNN also gets a stem for grey tiles, and in fp32 Winograd's convolutions."""
    if not network.blocks:
        _change_if_same(network, _fold_batch_norms, test_input)
        if test_input.stride(1) == 0:  # each channel is normalised alike, so a grey tile stays grey
            _change_if_same(network, use_grey_stem, test_input)
        if dtype == torch.float32 and any(map(FrozenWinogradConv.suits, network.module.modules())):
            _change_if_same(network, use_frozen_winograd, test_input)
    cast_weights(network, dtype)


def cast_weights(network: Network, dtype: torch.dtype) -> None:
    """To the type and memory layout that the kernels want, which would otherwise be copied on every call."""
    for module in network.module.modules():
        if type(module) is nn.Linear:
            module.to(dtype)
        elif type(module) is nn.Conv2d and not network.blocks:
            module.to(dtype=dtype, memory_format=torch.channels_last)  # type: ignore[call-overload]


def _change_if_same(network: Network, change: Callable[[nn.Module], None], test_input: Tensor) -> None:
    """Checks it, since a forward pass need not call its modules in their order, and may read their weights itself."""
    changed = copy.deepcopy(network.module)
    change(changed)
    with suppress(RuntimeError, AttributeError):
        found = network.run(changed, test_input)
        expected = network.run(network.module, test_input)
        if torch.allclose(found, expected, rtol=1e-3, atol=1e-3):
            network.module = changed


def _fold_batch_norms(root: nn.Module) -> None:
    for parent in list(root.modules()):
        for (conv_name, conv), (norm_name, norm) in pairwise(list(parent.named_children())):
            if type(conv) is nn.Conv2d and type(norm) is nn.BatchNorm2d and conv.out_channels == norm.num_features:
                setattr(parent, conv_name, nn.utils.fuse_conv_bn_eval(conv, norm))
                setattr(parent, norm_name, nn.Identity())
