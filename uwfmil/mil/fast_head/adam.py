"""Adam over one flat buffer. With one bag a step, a call for each tensor would cost more than the arithmetic."""

import math
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

ALIGNMENT = 16  # numbers; vectorised kernels want each tensor to start on a boundary


class FlatAdam:
    """torch.optim.Adam with its defaults, and with the same state_dict. The parameters become views of one buffer."""

    def __init__(self, parameters: Iterable[nn.Parameter], learning_rate: float) -> None:
        self.parameters = list(parameters)
        self.learning_rate = learning_rate
        self._sizes = [math.ceil(parameter.numel() / ALIGNMENT) * ALIGNMENT for parameter in self.parameters]
        self.values = torch.zeros(sum(self._sizes), device=self.parameters[0].device)
        self.flat_gradient = torch.zeros_like(self.values)
        self.exp_avg = torch.zeros_like(self.values)
        self.exp_avg_sq = torch.zeros_like(self.values)
        self.steps = torch.zeros((), device=self.values.device)
        self.gradients = self._views(self.flat_gradient)
        for parameter, view in zip(self.parameters, self._views(self.values), strict=True):
            parameter.data = view.copy_(parameter.data)

    def _views(self, flat: Tensor) -> list[Tensor]:
        """Each parameter's part of a buffer, in its shape."""
        parts = zip(flat.split(self._sizes), self.parameters, strict=True)
        return [part[: parameter.numel()].view(parameter.shape) for part, parameter in parts]

    def buffers(self) -> list[Tensor]:
        """All that a step changes."""
        return [self.values, self.exp_avg, self.exp_avg_sq, self.steps]

    def set_gradients(self, gradients: Sequence[Tensor]) -> None:
        torch._foreach_copy_(self.gradients, list(gradients))

    def step(self) -> None:
        """Calls the kernel behind torch.optim.Adam(fused=True)."""
        self.steps.add_(1)
        torch._fused_adam_(
            [self.values],
            [self.flat_gradient],
            [self.exp_avg],
            [self.exp_avg_sq],
            [],
            [self.steps],
            lr=self.learning_rate,
            beta1=0.9,
            beta2=0.999,
            weight_decay=0.0,
            eps=1e-8,
            amsgrad=False,
            maximize=False,
        )

    def state_dict(self) -> dict[str, Any]:
        moments = zip(self._views(self.exp_avg), self._views(self.exp_avg_sq), strict=True)
        state = {
            number: {"step": self.steps, "exp_avg": exp_avg, "exp_avg_sq": exp_avg_sq}
            for number, (exp_avg, exp_avg_sq) in enumerate(moments)
        }
        return {"state": state, "param_groups": []}

    def load_state_dict(self, stored: dict[str, Any]) -> None:
        for number, views in self.state_dict()["state"].items():
            for name, view in views.items():
                view.copy_(stored["state"][number][name])
