"""Distillation: a student ViT learns to give what a larger, frozen one gives for each tile, and for each patch."""

import zlib
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from uwfmil.core.arrays import Array
from uwfmil.core.files import Json
from uwfmil.encoders.weights import TILE
from uwfmil.pretrain.backbone.build import Backbone
from uwfmil.pretrain.methods.distil_head import Moments, TokenHead
from uwfmil.pretrain.methods.distil_views import student_tile, teacher_tile
from uwfmil.pretrain.methods.pretext import Batch, LocalSums, Pretext, Sums, Views
from uwfmil.pretrain.methods.teacher import Teacher
from uwfmil.pretrain.pictures import draw_rows
from uwfmil.pretrain.ranks import Ranks
from uwfmil.pretrain.settings import Pretraining


class Distillation(Pretext):
    """A student, and two linear heads that turn its summary token and its patch tokens into the teacher's.

    A crop's views are the `teacher`'s tile, the `student`'s, and `places`, which pairs their patches. The teacher's
    tokens join them as `targets`, outside `local_sums`, since reading those from a disk cannot be part of a CUDA graph.
    """

    pooling = "cls"
    loss_ranks_epochs = True
    loss_title = "share of the teacher's variance that is missed"
    betas = (0.9, 0.98)
    clip_norm = 1.0
    preparing_crops = 512

    def __init__(self, backbone: Backbone, settings: Pretraining, teacher: Teacher) -> None:
        super().__init__(backbone, settings)
        self.teacher = teacher
        widths = (self.encoder.embed_dim, teacher.width)
        self.heads = nn.ModuleDict({"summary": TokenHead(*widths, 1), "patch": TokenHead(*widths, self.patch_count)})

    def draw_views(self, pixels: Array, rng: np.random.Generator) -> list[Views]:
        # What is kept of the teacher is of use only if it sees the same tiles in every epoch.
        tile_rng = rng
        if self.settings.keep_teacher:
            tile_rng = np.random.default_rng([self.settings.seed, zlib.crc32(pixels.tobytes())])
        crops = []
        for corner in self.find_crops(pixels, tile_rng):
            tile = teacher_tile(pixels, corner, self.settings.zoom, tile_rng)
            view, places = student_tile(tile, self.grid_side, rng)
            crops.append({"teacher": tile, "student": view, "places": places})
        return crops

    def blank_views(self) -> Views:
        blank = np.zeros((self.channels, TILE, TILE), np.uint8)
        return {"teacher": blank, "student": blank, "places": np.arange(self.patch_count)}

    def tiles(self, batch: Batch) -> Tensor:
        return batch.views["teacher"]

    def forward(self, batch: Batch, replay: LocalSums | None = None) -> Sums:
        return super().forward(self._with_targets(batch), replay)

    def random_batch(self, crops: int, seed: int, device: torch.device) -> Batch:
        batch = super().random_batch(crops, seed, device)
        generator = torch.Generator().manual_seed(seed)
        targets = torch.randn(crops, 1 + self.patch_count, self.teacher.width, generator=generator)
        return batch._replace(views=batch.views | {"targets": targets.half().to(device)})

    @torch.compiler.disable
    def _with_targets(self, batch: Batch) -> Batch:
        if "targets" in batch.views:
            return batch
        targets = self.teacher.tokens(batch.views["teacher"], self.grid_side)
        return batch._replace(views=batch.views | {"targets": targets})

    def local_sums(self, views: dict[str, Tensor], weight: Tensor) -> Sums:
        sums = {}
        for name, (tokens, targets) in self._paired_tokens(views).items():
            sums[name] = (self.heads[name](tokens, targets) * weight).sum()
        return sums | {"loss": (sums["summary"] + sums["patch"]) / 2}

    def _paired_tokens(self, views: dict[str, Tensor]) -> dict[str, tuple[Tensor, Tensor]]:
        """For each head, the student's tokens and the teacher's: [crops, places, width], in the teacher's order."""
        vit = self.encoder
        tokens = vit.fc_norm(self.tokens(views["student"])).float()
        patches = tokens[:, vit.num_prefix_tokens :]
        summary = patches.mean(dim=1, keepdim=True) if vit.cls_token is None else tokens[:, :1]
        unturned = patches.take_along_dim(views["places"].argsort(dim=1)[..., None], dim=1)
        targets = views["targets"].float()
        return {"summary": (summary, targets[:, :1]), "patch": (unturned, targets[:, 1:])}

    @torch.no_grad()
    def prepare(self, batches: Iterable[Batch], ranks: Ranks) -> None:
        """Fits the heads to the student as it comes, so that its first gradients are not those of random heads."""
        moments: dict[str, Moments] = {}
        for batch in batches:
            for name, (tokens, targets) in self._paired_tokens(self._with_targets(batch).views).items():
                is_usable = batch.weight > 0
                more = Moments.of(tokens[is_usable], targets[is_usable])
                moments[name] = moments[name].plus(more) if name in moments else more
        for name, own in moments.items():
            head: Any = self.heads[name]
            head.fit(Moments(*(ranks.sum_tensor(values.cpu()) for values in own)))
            # Nodes can round a fit differently, and every rank must start from the same weights.
            for values in head.state_dict().values():
                values.copy_(ranks.sum_tensor(values.cpu() * (ranks.rank == 0)))

    def validation_metrics(self, sums: dict[str, Any], crops: float) -> Json:
        return {f"val_{name}_loss": sums[name] / crops for name in self.heads}

    def save_picture(self, batch: Batch, folder: Path) -> None:
        rows = {name: batch.views[name].cpu().numpy() / 255 for name in ("teacher", "student")}
        draw_rows(rows, folder / "views.png")
