"""Run as each of several real ranks: DDP's steps through a graph's fixed buffers must be its plain steps."""

import sys
from contextlib import nullcontext
from pathlib import Path
from unittest import mock

import torch
from pretexts import CPU, tiny_pretext

from uwfmil.pretrain.loop.cuda_graph import record_graph
from uwfmil.pretrain.loop.step import Stepper, make_optimiser
from uwfmil.pretrain.ranks import Ranks
from uwfmil.pretrain.schedule import Schedule

MAX_CROPS = 2


def in_fixed_memory(work, arguments, **_):
    """As make_graphed_callables: one node of autograd, whose every answer overwrites the last."""
    leaves, buffers = list(arguments[0].values()), {}
    names = list(work(*arguments))

    def overwrite(kind, values):
        kept = buffers.setdefault(kind, [torch.empty_like(each) for each in values])
        return tuple(old.copy_(new).detach() for old, new in zip(kept, values, strict=True))

    class Replay(torch.autograd.Function):
        @staticmethod
        def forward(context, *_):
            with torch.enable_grad():
                context.sums = list(work(*arguments).values())
            return overwrite("sums", context.sums)

        @staticmethod
        def backward(context, *slopes):
            with torch.enable_grad():
                total = sum((each * slope).sum() for each, slope in zip(context.sums, slopes, strict=True))
            return overwrite("gradients", torch.autograd.grad(total, leaves))

    return lambda trained, _: dict(zip(names, Replay.apply(*trained.values()), strict=True))


def recorded(stepper):
    with mock.patch.multiple(
        torch.cuda, make_graphed_callables=in_fixed_memory, stream=nullcontext, current_stream=lambda: None
    ):
        return record_graph(stepper.pretext, MAX_CROPS, torch.float32, CPU)


def mean_gradients(method, count, graphed_ranks):
    pretext = tiny_pretext(method=method, batch_size=4, crops=1, warmup_epochs=0, learning_rate=1e-4)
    ranks = Ranks(pretext.settings, "cpu", count, Path())
    with mock.patch.object(Stepper, "_record_graph", recorded if ranks.rank in graphed_ranks else lambda _: None):
        stepper = Stepper(pretext, make_optimiser(pretext), Schedule(pretext.settings, 1000), ranks)
    assert bool(stepper.graphed) == (ranks.rank in graphed_ranks)

    def share(crops, seed):
        batch = pretext.random_batch(crops, 100 * ranks.rank + seed, CPU)
        return batch._replace(slots=batch.slots + crops * ranks.rank, size=crops * count)

    for number, sizes in enumerate([(2, 1), (2,), (1, 2)]):
        stepper.step([share(crops, 10 * number + crops) for crops in sizes], count * sum(sizes), number)
    return torch.cat([stepper.optimiser.state[each]["exp_avg"].flatten() for each in stepper.trained])


if __name__ == "__main__":
    count = int(sys.argv[1])
    for method in ("mae", "dino"):
        plain = mean_gradients(method, count, ())
        for graphed_ranks in (range(count), [0]):  # a rank whose graph is refused goes on beside the others
            apart = (mean_gradients(method, count, graphed_ranks) - plain).norm() / plain.norm()
            print(f"apart {apart:f}\n", end="", flush=True)
