"""A speed-up of a pass: replaying it as CUDA graphs. Launching its thousand kernels takes longer than they run.

The plain form is `Pretext.local_sums`. A graph is used only after it has been seen to give the same.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from uwfmil.core.errors import WorkError, first_error, first_line
from uwfmil.core.messages import say
from uwfmil.pretrain.methods.pretext import Batch, LocalSums, Pretext, Sums

MAX_ERROR = 0.02  # relative to a gradient's length. The kernels are the same, but a GPU adds in no fixed order


class PlainSums(nn.Module):
    """`Pretext.local_sums` under autocast, in the form that can be recorded."""

    def __init__(self, pretext: Pretext, dtype: torch.dtype) -> None:
        super().__init__()
        self.pretext = pretext
        self.dtype = dtype

    def forward(self, views: dict[str, Tensor], weight: Tensor) -> Sums:
        # Autocast would cache its casts of the weights, and a graph that read those would never see them change.
        with torch.autocast(weight.device.type, self.dtype, enabled=self.dtype != torch.float32, cache_enabled=False):
            return self.pretext.local_sums(views, weight)


class GraphedSums:
    """A recording of `Pretext.local_sums`. It takes as many crops as the batch that it recorded, or fewer."""

    def __init__(self, plain: PlainSums, recorded: Batch) -> None:
        # A graph reads and writes fixed addresses. These are its inputs.
        self.views = recorded.views
        self.weight = recorded.weight
        self.trained = {name: parameter for name, parameter in plain.named_parameters() if parameter.requires_grad}
        self.parameter_addresses = [(parameter, parameter.data_ptr()) for parameter in plain.parameters()]
        self.gradient_addresses: set[int] = set()

        # Other leaves on the same memory, so that DDP's hooks on the real ones stay off the recording's stream.
        leaves = {name: parameter.detach().requires_grad_() for name, parameter in self.trained.items()}
        run_with_leaves = partial(torch.func.functional_call, plain)
        record: Any = torch.cuda.make_graphed_callables  # it takes nested tensors, though its types do not say so
        with torch.cuda.stream(torch.cuda.current_stream()):  # a failed capture leaves its own stream current
            self.replay = record(run_with_leaves, (leaves, (self.views, self.weight)), allow_unused_input=True)

    def __call__(self, views: dict[str, Tensor], weight: Tensor) -> Sums:
        if any(parameter.data_ptr() != address for parameter, address in self.parameter_addresses):
            raise WorkError("The weights have moved from where the CUDA graph reads them; use --set cuda_graph=false.")
        self._keep_gradients()
        crops = len(weight)
        for name, values in views.items():
            self.views[name][:crops] = values
        self.weight.zero_()  # so that spare rows count for nothing
        self.weight[:crops] = weight
        return self.replay(self.trained, (self.views, self.weight))

    def find_gradients(self) -> None:
        """Replays once, to learn where the graph writes its gradients."""
        sums = self(self.views, self.weight.clone())
        gradients = _gradients(sums, list(self.trained.values()))
        self.gradient_addresses = {gradient.data_ptr() for gradient in gradients}

    def _keep_gradients(self) -> None:
        """A step's first pass leaves its gradients in the graph's own memory, which the next pass would overwrite."""
        for parameter in self.trained.values():
            if parameter.grad is not None and parameter.grad.data_ptr() in self.gradient_addresses:
                parameter.grad = parameter.grad.clone()


def record_graph(pretext: Pretext, crops: int, dtype: torch.dtype, device: torch.device) -> GraphedSums | None:
    """None unless it repeats the plain pass, on other crops and with other weights than it recorded."""
    plain = PlainSums(pretext, dtype)
    check_batch = pretext.random_batch(crops, 1, device)
    check_batch.weight[1:] = 0  # in a mean of many crops, a stale one would not show
    expected = _sums_and_gradient(plain, pretext, check_batch)
    try:
        with _weights_halved(pretext):
            graphed = GraphedSums(plain, pretext.random_batch(crops, 0, device))
        graphed.find_gradients()
        pairs = zip(_sums_and_gradient(graphed, pretext, check_batch), expected, strict=True)
        if all((found - wanted).norm() <= MAX_ERROR * wanted.norm() for found, wanted in pairs):
            return graphed
        cause = "it did not reproduce the plain pass"
    except RuntimeError as error:
        cause = first_line(first_error(error))  # ending a failed capture raises an error of its own, which says nothing
    say(f"This run does without a CUDA graph, and is slower for it: {cause}")
    return None


def _gradients(sums: Sums, trained: list[nn.Parameter]) -> list[Tensor]:
    gradients = torch.autograd.grad(sums["loss"], trained, allow_unused=True)
    return [gradient for gradient in gradients if gradient is not None]


def _sums_and_gradient(local_sums: LocalSums, pretext: Pretext, batch: Batch) -> list[Tensor]:
    sums = local_sums(batch.views, batch.weight)
    gradients = _gradients(sums, [parameter for parameter in pretext.parameters() if parameter.requires_grad])
    values = [value.detach().float().clone() for value in sums.values()]
    return [*values, nn.utils.parameters_to_vector(gradients)]


@contextmanager
def _weights_halved(pretext: Pretext) -> Iterator[None]:
    weights = [values.detach() for values in pretext.trained_state().values() if values.is_floating_point()]
    originals = [values.clone() for values in weights]
    try:
        torch._foreach_mul_(weights, 0.5)
        yield
    finally:
        torch._foreach_copy_(weights, originals)
