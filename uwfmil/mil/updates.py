"""One optimiser step on one bag. Neither form reads a value back from the device."""

from collections.abc import Callable

import torch
from torch import Tensor

from uwfmil.heads.head import Head
from uwfmil.mil.adam import FlatAdam
from uwfmil.mil.objective import Objective

# (x [tiles, features], keep [tiles] or None for all, target [outputs], weight) to the output before the step.
Update = Callable[[Tensor, Tensor | None, Tensor, Tensor], Tensor]
aten = torch.ops.aten


def autograd_step(head: Head, objective: Objective, *optimisers: FlatAdam) -> Update:
    """For any head, and for the blocks that made x where they train too."""
    parameters = [parameter for optimiser in optimisers for parameter in optimiser.parameters]

    def step(x: Tensor, keep: Tensor | None, target: Tensor, weight: Tensor) -> Tensor:
        keep = torch.ones(len(x), dtype=torch.bool, device=x.device) if keep is None else keep
        output = head(x[None], keep[None]).outputs[0]
        gradients = iter(
            torch.autograd.grad(objective.loss(output, target, weight), parameters, materialize_grads=True)
        )
        for optimiser in optimisers:
            optimiser.take([next(gradients) for _ in optimiser.parameters])
            optimiser.step()
        return output.detach()

    return step


def attention_step(head: Head, objective: Objective, optimiser: FlatAdam) -> Update:
    """The paper's head with its gradients written out, which spares autograd's overhead: most of a step's time."""
    w1, b1, w2, gain, shift, w3, b3 = (parameter.data for parameter in head.parameters())
    d_w1, d_b1, d_w2, d_gain, d_shift, d_w3, d_b3 = optimiser.gradients
    w1_t, w2, d_w2, shape, only_input = w1.T, w2[0], d_w2[0], gain.shape, [True, False, False]

    def step(x: Tensor, keep: Tensor | None, target: Tensor, weight: Tensor) -> Tensor:
        hidden = torch.addmm(b1, x, w1_t).tanh_()  # [tiles, width]
        scores = hidden.mv(w2)
        attention = (scores if keep is None else scores.where(keep, -torch.inf)).softmax(dim=0)
        z = attention @ x
        unit, mean, inverse_spread = torch.native_layer_norm(z, shape, None, None, 1e-5)
        normed = torch.addcmul(shift, unit, gain)
        output = torch.addmv(b3, w3, normed)

        d_b3.copy_(objective.gradient(output, target, weight))
        torch.outer(d_b3, normed, out=d_w3)
        torch.mv(w3.T, d_b3, out=d_shift)
        torch.mul(d_shift, unit, out=d_gain)
        d_z = aten.native_layer_norm_backward.default(
            d_shift * gain, z, shape, mean, inverse_spread, None, None, only_input
        )[0]
        d_scores = torch._softmax_backward_data(x.mv(d_z), attention, 0, x.dtype)
        torch.mv(hidden.T, d_scores, out=d_w2)
        d_hidden = aten.tanh_backward.default(torch.outer(d_scores, w2), hidden)
        torch.sum(d_hidden, dim=0, out=d_b1)
        torch.mm(d_hidden.T, x, out=d_w1)
        optimiser.step()
        return output

    return step
