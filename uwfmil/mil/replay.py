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
    with torch.cuda.graph(graph):
        outputs = work()

    def replay() -> Tensor:
        graph.replay()
        return outputs.clone()

    return replay


class Replayer:
    """Before a graph is trusted, it must reproduce the plain step from the same state."""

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
        static, replay = self.graphs[shape]
        for buffer, values in zip(static, inputs, strict=True):
            buffer.copy_(values)
        return replay()

    def _record(self, inputs: Inputs) -> None:
        static = (inputs[0].clone(), inputs[1].clone(), inputs[2].clone(), inputs[3].clone())
        before = [tensor.clone() for tensor in self.state]
        expected = run_masked(self.plain, inputs)
        try:
            torch._foreach_copy_(self.state, before)
            replay = capture(lambda: run_masked(self.step, static))
            torch._foreach_copy_(self.state, before)
            self.trusted = torch.allclose(replay(), expected, rtol=0.01, atol=0.01)
            self.graphs[inputs[0].shape] = static, replay
        except RuntimeError:
            self.trusted = False
        torch._foreach_copy_(self.state, before)
        if not self.trusted:
            say("The CUDA graph did not reproduce the plain training step, so this run uses the plain, slower one.")
