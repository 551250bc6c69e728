"""What a pretraining step costs the host, with its passes replayed as CUDA graphs and without.

The model has ViT-S's depth and next to no width or tokens, so that the time is the host's and not the arithmetic's.
With no GPU, a replay does nothing, and so the time leaves out that of launching a graph, as it does of each kernel.
"""

import timeit
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, nullcontext
from pathlib import Path
from typing import Any
from unittest import mock

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from benchmarks.timing import Row, Setup
from uwfmil.core.machine import resolve_device
from uwfmil.pretrain.backbone.build import SIZES, Size
from uwfmil.pretrain.loop.cuda_graph import GraphedSums, PlainSums
from uwfmil.pretrain.loop.step import Stepper, make_optimiser
from uwfmil.pretrain.methods.pretext import Pretext, build_pretext
from uwfmil.pretrain.methods.registry import METHODS_FROM_SCRATCH
from uwfmil.pretrain.ranks import Ranks
from uwfmil.pretrain.schedule import Schedule
from uwfmil.pretrain.settings import Pretraining

THIN = Size("vit_small_patch16_224", {"embed_dim": 8, "num_heads": 1, "patch_size": 56}, 32, 8)
SETTINGS = {"batch_size": 1, "crops": 1, "prototypes": 8, "local_views": 1, "precision": "bf16"}


class Counting(TorchDispatchMode):
    operations = 0

    def __torch_dispatch__(self, operation: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.operations += not (operation.is_view or "_unsafe_view" in str(operation))
        return operation(*args, **(kwargs or {}))


def _empty_graphs() -> AbstractContextManager[Any]:
    def nothing(*_: object, **__: object) -> Any:
        return nullcontext()

    class Graph:
        replay = nothing

    stack = ExitStack()
    stack.enter_context(mock.patch("torch.cuda.CUDAGraph", Graph))
    for name in ("synchronize", "Stream", "stream", "current_stream", "graph", "graphs.graph_pool_handle"):
        stack.enter_context(mock.patch(f"torch.cuda.{name}", nothing))
    return stack


def _empty_replay(pretext: Pretext, device: torch.device) -> GraphedSums:
    """Unchecked, since a replay that does nothing leaves whatever was in its gradients' memory."""
    with _empty_graphs():
        graphed = GraphedSums(PlainSums(pretext, torch.bfloat16), pretext.random_batch(1, 0, device))
    sums = graphed(graphed.views, graphed.weight.clone())
    found = torch.autograd.grad(sums["loss"], list(graphed.trained.values()), allow_unused=True)
    torch._foreach_zero_([each for each in found if each is not None])
    graphed.find_gradients()
    return graphed


def _step(method: str, device: str, graph: bool) -> Callable[[], object]:
    how = Pretraining.model_validate(SETTINGS | {"method": method, "cuda_graph": graph})
    ranks = Ranks(how, device, 1, Path())
    with mock.patch.dict(SIZES, small=THIN):
        pretext = build_pretext(how, None, 1).to(ranks.device)
    stepper, batch = (
        Stepper(pretext, make_optimiser(pretext), Schedule(how, 1), ranks),
        pretext.random_batch(1, 0, ranks.device),
    )
    if graph and device == "cpu":
        stepper.graphed = _empty_replay(pretext, ranks.device)
    if graph and not stepper.graphed:
        raise RuntimeError("The graph was refused.")
    stepper.step([batch], 1, 0)
    return lambda: stepper.step([batch], 1, 1)


def _operations(step: Callable[[], object]) -> int:
    with Counting() as counting:
        step()
    return counting.operations


def measure(setup: Setup) -> Iterator[Row]:
    torch.set_num_threads(1)
    for method in METHODS_FROM_SCRATCH:
        steps = [_step(method, resolve_device(setup.device).type, graph) for graph in (True, False)]
        ours, plain = (1000 * min(timeit.repeat(step, number=1, repeat=40)) for step in steps)
        yield Row(f"The host's time for a step of {method}, against no graph", ours, "ms", plain)
        yield Row("Its operations", _operations(steps[0]), "", _operations(steps[1]))
