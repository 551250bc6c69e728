"""Runs a window of steps on a GPU as one CUDA graph, since launching each kernel is what costs."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from uwfmil.core.errors import first_error, first_line
from uwfmil.core.messages import say
from uwfmil.mil.fast_head.steps import BagStep
from uwfmil.mil.trainer import WINDOW

MAX_GRAPHS = 4  # one for each shape of window


class StepInputs(NamedTuple):
    """A window's inputs, with a row for each step."""

    x: Tensor  # [steps, tiles, features]
    mask: Tensor  # [steps, tiles]: false for padding and for dropped tiles, so that every step has one shape
    wanted: Tensor
    weights: Tensor


def run_one_by_one(step: BagStep, inputs: StepInputs) -> Tensor:
    return torch.stack([step(*row) for row in zip(*inputs, strict=True)])


def capture(work: Callable[[], Tensor]) -> Callable[[], Tensor]:
    """Records `work` as a CUDA graph, and returns the function that replays it."""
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
    """The graphs of one run's steps. If a graph fails its check, the run goes on with autograd's step and no graph."""

    def __init__(self, step: BagStep, autograd_step: BagStep, state: list[Tensor]) -> None:
        self.step = step
        self.autograd_step = autograd_step
        self.state = state  # all that a step changes
        self.graphs: dict[torch.Size, tuple[StepInputs, Callable[[], Tensor]]] = {}
        self.trusted = True

    def __call__(self, inputs: StepInputs) -> Tensor:
        """Takes the steps. Returns their outputs."""
        shape = inputs.x.shape
        is_whole_window = shape[0] == WINDOW
        if self.trusted and is_whole_window and shape not in self.graphs and len(self.graphs) < MAX_GRAPHS:
            self._record(inputs)
        if not self.trusted:
            return run_one_by_one(self.autograd_step, inputs)
        if shape not in self.graphs:
            return run_one_by_one(self.step, inputs)
        return self._replay(inputs)

    def _replay(self, inputs: StepInputs) -> Tensor:
        buffers, replay = self.graphs[inputs.x.shape]
        for buffer, values in zip(buffers, inputs, strict=True):
            buffer.copy_(values)
        return replay()

    def _record(self, inputs: StepInputs) -> None:
        """Leaves the state as it found it."""
        # The graph is recorded on other inputs than it is checked on, so that a stale buffer shows.
        buffers = StepInputs(*(values.roll(1, 0) for values in inputs))
        start = [tensor.clone() for tensor in self.state]
        cause = "it did not reproduce the plain training step"
        try:
            self.graphs[inputs.x.shape] = buffers, capture(lambda: run_one_by_one(self.step, buffers))
            self.trusted = self._passes_check(inputs, start)
        except RuntimeError as error:
            cause = first_line(first_error(error))
            self.trusted = False
        torch._foreach_copy_(self.state, start)
        if not self.trusted:
            say(f"This run does without a CUDA graph, and is slower for it: {cause}")

    def _passes_check(self, inputs: StepInputs, start: list[Tensor]) -> bool:
        def from_start(work: Callable[[], Tensor]) -> list[Tensor]:
            """The outputs, and then the state that the work leaves."""
            torch._foreach_copy_(self.state, start)
            return [work(), *(tensor.clone() for tensor in self.state)]

        # Autograd rounds differently, and Adam can magnify that without limit, so it is compared over one step.
        # That first step goes by the gradient's sign, which rounding can flip, so only its output is compared.
        first = [values[0] for values in inputs]
        found = from_start(lambda: self.step(*first))[:1]
        expected = from_start(lambda: self.autograd_step(*first))[:1]
        # The graph has the same kernels as the steps that it recorded, so the whole window must agree.
        found += from_start(lambda: self._replay(inputs))
        expected += from_start(lambda: run_one_by_one(self.step, inputs))
        return all(torch.allclose(*pair, rtol=1e-3, atol=1e-4) for pair in zip(found, expected, strict=True))
