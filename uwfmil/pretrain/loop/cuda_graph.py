"""A pass, forward and backward, replayed as CUDA graphs: launching its thousand kernels takes longer than they run."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from uwfmil.core.errors import WorkError, first_line
from uwfmil.core.messages import say
from uwfmil.pretrain.methods.pretext import Batch, OwnSums, Pretext, Sums

MOST_APART = 0.02  # of a gradient's length. The kernels are the same, but a GPU adds in no fixed order


class PlainSums(nn.Module):
    """Autocast would keep its casts of the weights, and a graph that read those would never see them change."""

    def __init__(self, pretext: Pretext, dtype: torch.dtype) -> None:
        super().__init__()
        self.pretext, self.dtype = pretext, dtype

    def forward(self, views: dict[str, Tensor], weight: Tensor) -> Sums:
        with torch.autocast(weight.device.type, self.dtype, self.dtype != torch.float32, cache_enabled=False):
            return self.pretext.own_sums(views, weight)


class GraphedSums:
    """Stands in for a pretext's `own_sums`, on as many crops as the batch that it recorded, or fewer."""

    def __init__(self, plain: PlainSums, recorded: Batch) -> None:
        self.views, self.weight = recorded.views, recorded.weight
        self.trained = {name: each for name, each in plain.named_parameters() if each.requires_grad}
        self.gradients_at: set[int] = set()
        self.parameters_at = [(each, each.data_ptr()) for each in plain.parameters()]
        # Other leaves on the same memory, so that DDP's hooks on the real ones stay off the recording's stream.
        leaves = {name: each.detach().requires_grad_() for name, each in self.trained.items()}
        work, arguments = partial(torch.func.functional_call, plain), (leaves, (self.views, self.weight))
        record: Any = torch.cuda.make_graphed_callables  # it takes nested tensors, though its types do not say so
        with torch.cuda.stream(torch.cuda.current_stream()):  # a failed capture leaves its own stream current
            self.replay = record(work, arguments, allow_unused_input=True)

    def __call__(self, views: dict[str, Tensor], weight: Tensor) -> Sums:
        if any(parameter.data_ptr() != address for parameter, address in self.parameters_at):
            raise WorkError("The weights have moved from where the CUDA graph reads them; use --set cuda_graph=false.")
        self._keep_gradients()
        for name, values in views.items():
            self.views[name][: len(weight)] = values
        self.weight.zero_()[: len(weight)] = weight
        return self.replay(self.trained, (self.views, self.weight))

    def _keep_gradients(self) -> None:
        """A step's first pass leaves its gradients in the graph's own memory, which the next would overwrite."""
        for parameter in self.trained.values():
            if parameter.grad is not None and parameter.grad.data_ptr() in self.gradients_at:
                parameter.grad = parameter.grad.clone()

    def find_gradients(self) -> None:
        gradients = _gradients(self(self.views, self.weight.clone()), list(self.trained.values()))
        self.gradients_at = {each.data_ptr() for each in gradients}


def graphed_sums(pretext: Pretext, crops: int, dtype: torch.dtype, device: torch.device) -> GraphedSums | None:
    """None unless it repeats the plain pass on other crops, and with other weights, than it recorded."""
    plain, check = PlainSums(pretext, dtype), pretext.random_batch(crops, 1, device)
    check.weight[1:] = 0  # in a mean of many crops, a stale one would not show
    expected = _outcome(plain, pretext, check)
    try:
        with _halved(pretext):
            graphed = GraphedSums(plain, pretext.random_batch(crops, 0, device))
        graphed.find_gradients()
        pairs = zip(_outcome(graphed, pretext, check), expected, strict=True)
        if all((found - wanted).norm() <= MOST_APART * wanted.norm() for found, wanted in pairs):
            return graphed
        cause = "it did not reproduce the plain pass"
    except RuntimeError as error:
        cause = first_line(error)
    say(f"This run does without a CUDA graph, and is slower for it: {cause}")
    return None


def _gradients(sums: Sums, trained: list[nn.Parameter]) -> list[Tensor]:
    return [each for each in torch.autograd.grad(sums["loss"], trained, allow_unused=True) if each is not None]


def _outcome(own_sums: OwnSums, pretext: Pretext, batch: Batch) -> list[Tensor]:
    sums = own_sums(batch.views, batch.weight)
    gradients = _gradients(sums, [each for each in pretext.parameters() if each.requires_grad])
    return [*(value.detach().float().clone() for value in sums.values()), nn.utils.parameters_to_vector(gradients)]


@contextmanager
def _halved(pretext: Pretext) -> Iterator[None]:
    state = [values.detach() for values in pretext.learnt().values() if values.is_floating_point()]
    before = [values.clone() for values in state]
    try:
        torch._foreach_mul_(state, 0.5)
        yield
    finally:
        torch._foreach_copy_(state, before)
