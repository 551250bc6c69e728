"""One optimiser step, gathered over its passes and over the ranks."""

from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor

from uwfmil.core.errors import WorkError
from uwfmil.core.messages import say
from uwfmil.encoders.encoder import DTYPES
from uwfmil.pretrain.loop.compiling import compile_fault
from uwfmil.pretrain.loop.cuda_graph import GraphedSums, graphed_sums
from uwfmil.pretrain.methods.pretext import Batch, Pretext, Sums, added_up
from uwfmil.pretrain.ranks import Ranks, summed_on_device
from uwfmil.pretrain.schedule import Schedule


class Stepper:
    def __init__(self, pretext: Pretext, optimiser: torch.optim.Optimizer, schedule: Schedule, ranks: Ranks) -> None:
        self.pretext, self.schedule, self.ranks = pretext, schedule, ranks
        self.trained = [each for each in pretext.parameters() if each.requires_grad]
        self.unchecked = compiles = self._compiles()
        # Before DDP and the loaders start, whose threads would break into the recording.
        self.graphed = None if compiles else self._graphed()
        # The loader stays out of prepare(), which would split what is already split by rank. The weights stay put.
        self.model, self.optimiser = ranks.accelerator.prepare(pretext, optimiser, device_placement=[False, True])
        if ranks.count > 2:
            self._settle_buckets()
        self.forward = torch.compile(self.model) if compiles else self.model

    def _compiles(self) -> bool:
        """A job that has waited in the queue goes on without, and all its ranks do the same."""
        if not self.pretext.settings.compile:
            return False
        if fault := compile_fault(str(self.ranks.device)):
            say(f"Warning: torch.compile does not work on this node, so the run goes on without it: {fault}")
        return not self.ranks.total([bool(fault)])[0]

    def _graphed(self) -> GraphedSums | None:
        pretext, ranks = self.pretext, self.ranks
        if ranks.device.type != "cuda" or not pretext.settings.cuda_graph:
            return None
        crops = self.schedule.max_crops(ranks.count, pretext.group)
        return graphed_sums(pretext, crops, DTYPES[ranks.precision], ranks.device)

    def _settle_buckets(self) -> None:
        """DDP regroups gradients after its first backward pass, and from three ranks up that changes how sums round.

        So a pass of no weight goes first, and a resumed run adds in the same order as an unbroken one.
        """
        batch = self.pretext.random_batch(1, 0, self.ranks.device)
        batch.weight.zero_()
        self.model(batch, self.graphed)["loss"].backward()
        self.pretext.zero_grad()

    def step(self, passes: list[Batch], crops: float, number: int) -> Tensor:
        """`crops` counts the usable ones on all ranks. Returns their summed loss."""
        accelerator, schedule = self.ranks.accelerator, self.schedule
        for group in self.optimiser.param_groups:
            group["lr"] = schedule.encoder_rate(number) if group["is_encoder"] else schedule.learning_rate(number)
        total: Sums = {}
        for batch in passes:
            with nullcontext() if batch is passes[-1] else accelerator.no_sync(self.model):
                sums = self.forward(batch, self.graphed)
                if self.unchecked:
                    self._check_compiled(sums["loss"], batch)
                # DDP averages over ranks; this makes it the mean over crops.
                accelerator.backward(sums["loss"] * (self.ranks.count / max(crops, 1)))
            total = added_up(total, sums)
        if self.pretext.clip_norm:
            accelerator.clip_grad_norm_(self.trained, self.pretext.clip_norm)
        self.optimiser.step()
        self.optimiser.zero_grad()
        total = {name: summed_on_device(value) for name, value in total.items()}
        self.pretext.after_step(total, crops, number, schedule.total)
        return total["loss"]

    @torch.no_grad()
    def _check_compiled(self, loss: Tensor, batch: Batch) -> None:
        self.unchecked = False
        if not torch.allclose(loss, self.pretext(batch)["loss"], rtol=0.02, equal_nan=True):
            raise WorkError("The compiled model does not give the plain one's loss; resume with --set compile=false.")


def make_optimiser(pretext: Pretext) -> torch.optim.AdamW:
    settings = pretext.settings
    has_own_rate = settings.encoder_rate != 1 or settings.frozen_share > 0
    apart = set(pretext.encoder.parameters()) if has_own_rate else set()
    trained = [parameter for parameter in pretext.parameters() if parameter.requires_grad]
    groups: list[dict[str, Any]] = [
        {
            "params": [each for each in trained if (each in apart, each.ndim > 1) == (is_encoder, decays)],
            "weight_decay": settings.weight_decay if decays else 0.0,
            "is_encoder": is_encoder,
        }
        for is_encoder in (False, True)
        for decays in (True, False)
    ]
    groups = [group for group in groups if group["params"]]
    return torch.optim.AdamW(groups, settings.learning_rate, betas=pretext.betas, fused=True)
