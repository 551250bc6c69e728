"""Runs a window of steps: one by one on a CPU, and as a CUDA graph on a GPU, where launching kernels is the cost."""

from collections.abc import Callable

import torch
from torch import Tensor

from uwfmil.core.arrays import Array
from uwfmil.core.messages import say
from uwfmil.mil.bags import WINDOW
from uwfmil.mil.updates import Update

Inputs = tuple[Tensor, Tensor, Tensor, Tensor]  # x, keep, targets and weights, a row a step
MAX_GRAPHS = 4


def run_compact(step: Update, x: Tensor, keep: Array, targets: Tensor, weights: Tensor) -> Tensor:
    """Dropped tiles are taken out, not masked, which saves their share of the arithmetic."""
    bags = x.flatten(0, 1).index_select(0, torch.from_numpy(keep.ravel().nonzero()[0])).split(keep.sum(axis=1).tolist())
    return torch.stack([step(bag, None, *rest) for bag, *rest in zip(bags, targets, weights, strict=True)])


def run_masked(step: Update, inputs: Inputs) -> Tensor:
    return torch.stack([step(*row) for row in zip(*inputs, strict=True)])


def capture(work: Callable[[], Tensor]) -> Callable[[], Tensor]:
    stream = torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):  # libraries set themselves up on first use, which a graph cannot record
        work()
    torch.cuda.current_stream().wait_stream(stream)
    graph = torch.cuda.CUDAGraph()
    # A capture that fails leaves its own stream current, which the outer block undoes.
    with torch.cuda.stream(stream), torch.cuda.graph(graph, stream=stream):
        outputs = work()

    def replay() -> Tensor:
        graph.replay()
        return outputs.clone()

    return replay


class Replayer:
    """Before a graph is trusted, it must repeat the steps that it recorded, on other inputs and from the same state.

    Those are the same kernels, so they agree closely. The plain step rounds differently, and 64 of Adam's steps can
    magnify that without limit, so it is compared over one.
    """

    def __init__(self, step: Update, plain: Update, state: list[Tensor]) -> None:
        self.step, self.plain, self.state = step, plain, state
        self.graphs: dict[torch.Size, tuple[Inputs, Callable[[], Tensor]]] = {}
        self.trusted = True

    def __call__(self, inputs: Inputs) -> Tensor:
        shape = inputs[0].shape
        if self.trusted and shape[0] == WINDOW and shape not in self.graphs and len(self.graphs) < MAX_GRAPHS:
            self._record(inputs)
        if not self.trusted or shape not in self.graphs:
            return run_masked(self.step if self.trusted else self.plain, inputs)
        return self._replay(inputs)

    def _replay(self, inputs: Inputs) -> Tensor:
        static, replay = self.graphs[inputs[0].shape]
        for buffer, values in zip(static, inputs, strict=True):
            buffer.copy_(values)
        return replay()

    def _record(self, inputs: Inputs) -> None:
        x, keep, targets, weights = (values.roll(1, 0) for values in inputs)  # so that a stale buffer shows
        static, before = (x, keep, targets, weights), [tensor.clone() for tensor in self.state]

        def outcome(work: Callable[[], Tensor]) -> list[Tensor]:
            torch._foreach_copy_(self.state, before)
            return [work(), *(tensor.clone() for tensor in self.state)]

        try:
            self.graphs[x.shape] = static, capture(lambda: run_masked(self.step, static))
            first = [values[0] for values in inputs]
            # Adam's first step is by the gradient's sign, which rounding can flip, so only outputs are compared.
            one = outcome(lambda: self.step(*first))[:1], outcome(lambda: self.plain(*first))[:1]
            window = outcome(lambda: self._replay(inputs)), outcome(lambda: run_masked(self.step, inputs))
            pairs = (pair for ours, theirs in (one, window) for pair in zip(ours, theirs, strict=True))
            self.trusted = all(torch.allclose(*pair, rtol=1e-3, atol=1e-4) for pair in pairs)
        except RuntimeError:
            self.trusted = False
        torch._foreach_copy_(self.state, before)
        if not self.trusted:
            say("The CUDA graph did not reproduce the plain training step, so this run uses the plain, slower one.")
