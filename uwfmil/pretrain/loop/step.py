"""One gradient step: forward and backward over its passes, averaged over the ranks, and then AdamW."""

from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor

from uwfmil.encoders.encoder import DTYPES
from uwfmil.pretrain.loop.compiling import CompiledModel, should_compile
from uwfmil.pretrain.loop.cuda_graph import GraphedSums, record_graph
from uwfmil.pretrain.methods.pretext import Batch, Pretext, Sums, add_sums
from uwfmil.pretrain.ranks import Ranks, sum_on_device
from uwfmil.pretrain.schedule import Schedule


class Stepper:
    """A model and its optimiser, set up to take steps on all the ranks at once.

    A pass runs eagerly, or else through one of two speed-ups: compiling.py or cuda_graph.py.
    """

    def __init__(self, pretext: Pretext, optimiser: torch.optim.Optimizer, schedule: Schedule, ranks: Ranks) -> None:
        self.pretext = pretext
        self.schedule = schedule
        self.ranks = ranks
        self.trained = [parameter for parameter in pretext.parameters() if parameter.requires_grad]

        compiles = should_compile(pretext.settings, ranks)
        # It is recorded before DDP and the loaders start, whose threads would break into the recording.
        self.graphed = None if compiles else self._record_graph()
        # The feed stays out of prepare(), which would split what is already split by rank. The weights must not move.
        self.model, self.optimiser = ranks.accelerator.prepare(pretext, optimiser, device_placement=[False, True])
        if ranks.count > 2:
            self._settle_buckets()
        self.forward: Any = CompiledModel(self.model, pretext) if compiles else self.model

    def step(self, passes: list[Batch], crops: float, number: int) -> Tensor:
        """Returns the summed loss. `crops` counts the usable ones of all ranks, and `number` the run's steps so far."""
        accelerator = self.ranks.accelerator
        for group in self.optimiser.param_groups:
            rate = self.schedule.encoder_rate if group["is_encoder"] else self.schedule.learning_rate
            group["lr"] = rate(number)

        # DDP averages over the ranks. This turns each rank's summed loss into the mean over all crops.
        to_mean = self.ranks.count / max(crops, 1)
        total: Sums = {}
        for batch in passes:
            # Gradients accumulate on each rank, and are exchanged in the last pass alone.
            is_last = batch is passes[-1]
            with nullcontext() if is_last else accelerator.no_sync(self.model):
                sums = self.forward(batch, self.graphed)
                accelerator.backward(sums["loss"] * to_mean)
            total = add_sums(total, sums)

        if self.pretext.clip_norm:
            accelerator.clip_grad_norm_(self.trained, self.pretext.clip_norm)
        self.optimiser.step()
        self.optimiser.zero_grad()

        total = {name: sum_on_device(value) for name, value in total.items()}
        self.pretext.after_step(total, crops, number, self.schedule.total_steps)
        return total["loss"]

    def _record_graph(self) -> GraphedSums | None:
        if self.ranks.device.type != "cuda" or not self.pretext.settings.cuda_graph:
            return None
        crops = self.schedule.max_crops(self.ranks.count, self.pretext.group_size)
        return record_graph(self.pretext, crops, DTYPES[self.ranks.precision], self.ranks.device)

    def _settle_buckets(self) -> None:
        """DDP regroups gradients after its first backward pass, and from three ranks up that changes how sums round.

        So a pass of no weight goes first, and a resumed run adds in the same order as an unbroken one.
        """
        batch = self.pretext.random_batch(1, 0, self.ranks.device)
        batch.weight.zero_()
        self.model(batch, self.graphed)["loss"].backward()
        self.pretext.zero_grad()


def make_optimiser(pretext: Pretext) -> torch.optim.AdamW:
    """Norms and biases have no weight decay. The encoder has groups of its own if it has its own rate.

    A checkpoint numbers the parameters in the order of these groups.
    """
    settings = pretext.settings
    has_own_rate = settings.encoder_rate != 1 or settings.frozen_share > 0
    encoder = set(pretext.encoder.parameters()) if has_own_rate else set()
    trained = [parameter for parameter in pretext.parameters() if parameter.requires_grad]
    groups: list[dict[str, Any]] = []
    for is_encoder in (False, True):
        parameters = [parameter for parameter in trained if (parameter in encoder) == is_encoder]
        matrices = [parameter for parameter in parameters if parameter.ndim > 1]
        vectors = [parameter for parameter in parameters if parameter.ndim <= 1]
        groups.append({"params": matrices, "weight_decay": settings.weight_decay, "is_encoder": is_encoder})
        groups.append({"params": vectors, "weight_decay": 0.0, "is_encoder": is_encoder})
    groups = [group for group in groups if group["params"]]
    return torch.optim.AdamW(groups, settings.learning_rate, betas=pretext.betas, fused=True)
