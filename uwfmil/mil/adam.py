"""Adam over one flat buffer. With one bag a step, a call per tensor would cost more than the arithmetic."""

from collections.abc import Iterable, Sequence

import torch
from torch import Tensor, nn

ALIGNMENT = 16  # numbers; vectorised kernels want each tensor to start on a boundary


class FlatAdam:
    def __init__(self, parameters: Iterable[nn.Parameter], learning_rate: float) -> None:
        self.parameters, self.learning_rate = list(parameters), learning_rate
        sizes = [-(-parameter.numel() // ALIGNMENT) * ALIGNMENT for parameter in self.parameters]
        device = self.parameters[0].device
        self.values, self.flat_gradient, self.mean, self.square = (
            torch.zeros(sum(sizes), device=device) for _ in range(4)
        )
        self.steps = torch.zeros((), device=device)
        self.gradients = self._views(self.flat_gradient, sizes)
        for parameter, view in zip(self.parameters, self._views(self.values, sizes), strict=True):
            parameter.data = view.copy_(parameter.data)

    def _views(self, flat: Tensor, sizes: list[int]) -> list[Tensor]:
        return [part[: p.numel()].view(p.shape) for part, p in zip(flat.split(sizes), self.parameters, strict=True)]

    def state(self) -> list[Tensor]:
        return [self.values, self.mean, self.square, self.steps]

    def take(self, gradients: Sequence[Tensor]) -> None:
        torch._foreach_copy_(self.gradients, list(gradients))

    def step(self) -> None:
        """The kernel behind torch.optim.Adam(fused=True), with its defaults."""
        self.steps.add_(1)
        torch._fused_adam_(
            [self.values], [self.flat_gradient], [self.mean], [self.square], [], [self.steps],
            lr=self.learning_rate, beta1=0.9, beta2=0.999, weight_decay=0.0, eps=1e-8, amsgrad=False, maximize=False,
        )  # fmt: skip
