"""One step of Adam on one bag. Neither form reads a value back from the device, so a CUDA graph can record both."""

from collections.abc import Callable

import torch
from torch import Tensor

from uwfmil.heads.head import Head
from uwfmil.mil.fast_head.adam import FlatAdam
from uwfmil.targets.losses import BinaryCrossEntropy, Loss, SoftmaxCrossEntropy, SquaredError

# From x [tiles, features], mask [tiles] or None for all, wanted [outputs] and weight, to the output before the step.
BagStep = Callable[[Tensor, Tensor | None, Tensor, Tensor], Tensor]

# For these losses, the gradient by the output is weight × (this function of the output - wanted).
EXPECTATIONS: dict[type[Loss], Callable[[Tensor], Tensor]] = {
    SoftmaxCrossEntropy: lambda output: output.softmax(dim=-1),
    BinaryCrossEntropy: torch.sigmoid,
    SquaredError: torch.clone,
}
LAYER_NORM_EPSILON = 1e-5
aten = torch.ops.aten


def fastest_step(head: Head, loss: Loss, optimiser: FlatAdam) -> BagStep:
    if head.settings.pooling == "attention" and type(loss) in EXPECTATIONS:
        return written_out_step(head, loss, optimiser)
    return autograd_step(head, loss, optimiser)


def autograd_step(head: Head, loss: Loss, optimiser: FlatAdam) -> BagStep:
    """For any pooling and any loss."""

    def step(x: Tensor, mask: Tensor | None, wanted: Tensor, weight: Tensor) -> Tensor:
        if mask is None:
            mask = torch.ones(len(x), dtype=torch.bool, device=x.device)
        outputs = head(x[None], mask[None]).outputs  # [1, outputs]
        value = loss(outputs, wanted[None], weight[None]).sum()
        optimiser.set_gradients(torch.autograd.grad(value, optimiser.parameters, materialize_grads=True))
        optimiser.step()
        return outputs[0].detach()

    return step


def written_out_step(head: Head, loss: Loss, optimiser: FlatAdam) -> BagStep:
    """For the paper's head. Writing its gradients out spares autograd's overhead, which is most of a step's time.

    d_NAME is the loss's gradient by NAME. Those of the parameters are written straight into Adam's buffer.
    """
    w_hidden, b_hidden, w_score, gain, shift, w_output, b_output = (parameter.data for parameter in head.parameters())
    d_w_hidden, d_b_hidden, d_w_score, d_gain, d_shift, d_w_output, d_b_output = optimiser.gradients
    w_hidden_transposed = w_hidden.T  # [features, width]
    w_score = w_score[0]  # [width]
    d_w_score = d_w_score[0]
    norm_shape = gain.shape
    only_by_input = [True, False, False]
    expectation = EXPECTATIONS[type(loss)]

    def step(x: Tensor, mask: Tensor | None, wanted: Tensor, weight: Tensor) -> Tensor:
        # Forward: attention, the bag vector, layer normalisation, the linear layer.
        hidden = torch.addmm(b_hidden, x, w_hidden_transposed).tanh_()  # [tiles, width]
        scores = hidden.mv(w_score)  # [tiles]
        if mask is not None:
            scores = scores.where(mask, -torch.inf)
        attention = scores.softmax(dim=0)
        vector = attention @ x  # [features]
        unit, mean, inverse_spread = torch.native_layer_norm(vector, norm_shape, None, None, LAYER_NORM_EPSILON)
        normed = torch.addcmul(shift, unit, gain)
        output = torch.addmv(b_output, w_output, normed)  # [outputs]

        # Backward, in the opposite order.
        d_b_output.copy_(expectation(output).sub_(wanted).mul_(weight))
        torch.outer(d_b_output, normed, out=d_w_output)
        torch.mv(w_output.T, d_b_output, out=d_shift)
        torch.mul(d_shift, unit, out=d_gain)
        d_unit = d_shift * gain
        d_vector = aten.native_layer_norm_backward.default(
            d_unit, vector, norm_shape, mean, inverse_spread, None, None, only_by_input
        )[0]
        d_scores = torch._softmax_backward_data(x.mv(d_vector), attention, 0, x.dtype)
        torch.mv(hidden.T, d_scores, out=d_w_score)
        d_hidden = aten.tanh_backward.default(torch.outer(d_scores, w_score), hidden)
        torch.sum(d_hidden, dim=0, out=d_b_hidden)
        torch.mm(d_hidden.T, x, out=d_w_hidden)

        optimiser.step()
        return output

    return step
