"""The DINOv2 objective (Oquab et al., arXiv:2304.07193): a student learns to agree with its own running average.

The teacher sees a crop's two global views. The student sees those, the second with blocks of patches hidden, and
some local ones.
"""

import copy
import math
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from uwfmil.core.arrays import Array
from uwfmil.core.messages import counted
from uwfmil.encoders.weights import TILE
from uwfmil.pretrain.backbone.build import SIZES, Backbone
from uwfmil.pretrain.backbone.vit import patchify, through_blocks, with_places
from uwfmil.pretrain.methods.crops import find_crops
from uwfmil.pretrain.methods.dino_losses import image_loss, koleo_loss, patch_loss, sharpened
from uwfmil.pretrain.methods.dino_views import MASKED_SHARES, block_mask, global_view, local_side, local_view
from uwfmil.pretrain.methods.pretext import Batch, Pretext, Sums, Views
from uwfmil.pretrain.pictures import draw_rows
from uwfmil.pretrain.ranks import summed_on_device
from uwfmil.pretrain.settings import Pretraining

GLOBAL_VIEWS = 2
KOLEO_WEIGHT = 0.1
CENTRE_MOMENTUM = 0.9
TEACHER_TEMPERATURES, WARMING_SHARE = (0.04, 0.07), 0.3


def scored_patches(masked: Tensor) -> tuple[Tensor, Tensor]:
    """The crop and the place of each. Counting would make a GPU's host wait, so there every crop has the most."""
    if not masked.is_cuda:
        owners, patches = masked.nonzero(as_tuple=True)
        return owners, patches
    patches = masked.float().topk(math.ceil(MASKED_SHARES[1] * masked.shape[1])).indices
    return torch.arange(len(masked), device=masked.device)[:, None].expand_as(patches).flatten(), patches.flatten()


class Prototypes(nn.Module):
    """A token's cosine to each prototype, through an MLP."""

    def __init__(self, inputs: int, hidden: int, count: int) -> None:
        super().__init__()
        layers = [nn.Linear(inputs, hidden), nn.Linear(hidden, hidden), nn.Linear(hidden, hidden // 8)]
        for layer in layers:
            nn.init.normal_(layer.weight, std=0.02)
            nn.init.zeros_(layer.bias)
        self.mlp = nn.Sequential(layers[0], nn.GELU(), layers[1], nn.GELU(), layers[2])
        self.directions = nn.Parameter(torch.randn(count, hidden // 8) * 0.02)

    def forward(self, tokens: Tensor) -> Tensor:
        return F.linear(F.normalize(self.mlp(tokens).float(), dim=-1), F.normalize(self.directions, dim=-1))


class Distillation(Pretext):
    pooling, loss_ranks_epochs, loss_title = "cls", False, "loss against the teacher"
    group = 16  # KoLeo spreads a fixed group of crops, so that it depends on neither the ranks nor micro_batch
    clip_norm = 3.0

    image_centre: Tensor
    patch_centre: Tensor
    temperature: Tensor

    def __init__(self, backbone: Backbone, settings: Pretraining) -> None:
        super().__init__(backbone, settings)
        width, hidden = self.encoder.embed_dim, 4 * SIZES[settings.model].decoder_width
        self.mask_token = nn.Parameter(torch.zeros(1, 1, width))
        self.heads = nn.ModuleDict(
            {name: Prototypes(width, hidden, settings.prototypes) for name in ("image", "patch")}
        )
        shared = {id(each): each for each in self.encoder.parameters() if not each.requires_grad}
        self.teacher = copy.deepcopy(self.encoder, shared).requires_grad_(False)
        self.teacher_heads = copy.deepcopy(self.heads).requires_grad_(False)
        self.register_buffer("image_centre", torch.zeros(settings.prototypes))
        self.register_buffer("patch_centre", torch.zeros(settings.prototypes))
        self.register_buffer("temperature", torch.tensor(TEACHER_TEMPERATURES[0]))

    @property
    def exported(self) -> Any:
        return self.teacher

    def draw_views(self, pixels: Array, rng: np.random.Generator) -> list[Views]:
        canvas, side = torch.tensor(pixels), local_side(self.patch)
        return [
            {
                "global": np.stack([global_view(canvas, corner, rng) for _ in range(GLOBAL_VIEWS)]),
                "local": np.stack([local_view(canvas, corner, side, rng) for _ in range(self.settings.local_views)]),
                "masked": block_mask(TILE // self.patch, rng),
            }
            for corner in find_crops(pixels, self.settings.crops, self.settings.max_black, rng)
        ]

    def blank(self) -> Views:
        side = local_side(self.patch)
        return {
            "global": np.zeros((GLOBAL_VIEWS, self.channels, TILE, TILE), np.uint8),
            "local": np.zeros((self.settings.local_views, self.channels, side, side), np.uint8),
            "masked": np.arange(self.patches) == 0,
        }

    def tiles(self, batch: Batch) -> Tensor:
        return batch.views["global"][:, 0]

    def _read(self, vit: Any, x: Tensor, picked: Tensor) -> tuple[Tensor, Tensor]:
        """Each view's summary, and the `picked` tokens, which are numbered through all the views."""
        embedded = with_places(vit, x)
        if vit.cls_token is None:
            tokens = vit.fc_norm(through_blocks(vit, embedded))
            return tokens.mean(dim=1), tokens.flatten(0, 1)[picked]
        firsts = torch.arange(len(x), device=x.device) * embedded.tokens.shape[1]
        tokens = vit.fc_norm(through_blocks(vit, embedded, torch.cat([firsts, picked])))
        return tokens[: len(x)], tokens[len(x) :]

    def own_sums(self, views: dict[str, Tensor], weight: Tensor) -> Sums:
        masked, student = views["masked"], self.encoder
        wide, narrow = (patchify(views[name].flatten(0, 1), self.patch) for name in ("global", "local"))
        (owners, patches), crops, prefix = scored_patches(masked), len(masked), student.num_prefix_tokens
        picked = (GLOBAL_VIEWS * owners + 1) * (prefix + self.patches) + prefix + patches

        with torch.no_grad():
            summaries, tokens = self._read(self.teacher, self.embedded(self.teacher, wide), picked)
            image_scores = self.teacher_heads["image"](summaries).unflatten(0, (crops, -1)).float()
            patch_scores = self.teacher_heads["patch"](tokens).float()

        hidden = torch.stack([torch.zeros_like(masked), masked], dim=1).flatten(0, 1)[..., None]
        summaries, tokens = self._read(
            student, torch.where(hidden, self.mask_token, self.embedded(student, wide)), picked
        )
        glimpses, _ = self._read(student, self.embedded(student, narrow), picked[:0])
        seen = torch.cat([summaries.unflatten(0, (crops, -1)), glimpses.unflatten(0, (crops, -1))], dim=1)

        counts, is_masked = masked.sum(dim=1), masked[owners, patches]
        image = image_loss(sharpened(image_scores, self.image_centre, self.temperature), self.heads["image"](seen))
        wanted = sharpened(patch_scores, self.patch_centre, self.temperature).mul_(is_masked[:, None])
        patch = patch_loss(wanted, self.heads["patch"](tokens), owners, counts) / GLOBAL_VIEWS
        return {
            "loss": ((image + patch) * weight).sum(),
            "image_centre": (image_scores.mean(dim=1) * weight[:, None]).sum(dim=0),
            "patch_centre": (patch_scores * ((weight / counts)[owners] * is_masked)[:, None]).sum(dim=0),
            "summaries": seen[:, 0].float(),
        }

    def with_others(self, sums: Sums, batch: Batch) -> Sums:
        spread = self._spread(sums.pop("summaries")[: len(batch.weight)], batch)  # a graph has rows to spare
        return sums | {"loss": sums["loss"] + KOLEO_WEIGHT * spread}

    def _spread(self, summaries: Tensor, batch: Batch) -> Tensor:
        """KoLeo. Its value is this rank's share, and its gradient is that of every rank's share."""
        rows = torch.cat([summaries, batch.weight[:, None]], dim=1) * batch.weight[:, None]
        size = math.ceil(batch.size / self.group) * self.group
        own = rows.new_zeros(size, rows.shape[1]).index_add(0, batch.places, rows)
        everyone = (summed_on_device(own.detach()) + (own - own.detach())).unflatten(0, (-1, self.group))
        losses = koleo_loss(everyone[..., :-1], everyone[..., -1] > 0).flatten()
        return (losses * own[:, -1]).sum().detach() + (losses.sum() - losses.sum().detach())

    @torch.no_grad()
    def after_step(self, sums: Sums, crops: float, step: int, steps: int) -> None:
        done = (step + 1) / steps
        # A plain mean at first, so that the centres do not start from zero.
        pull = max(1 - CENTRE_MOMENTUM, 1 / (step + 1)) if crops else 0
        self.image_centre.lerp_(sums["image_centre"] / max(crops, 1), pull)
        self.patch_centre.lerp_(sums["patch_centre"] / max(crops, 1), pull)
        self.temperature.fill_(float(np.interp(done, (0, WARMING_SHARE), TEACHER_TEMPERATURES)))
        momentum = 1 - (1 - self.settings.teacher_momentum) * (1 + math.cos(math.pi * step / steps)) / 2
        torch.optim.swa_utils.get_ema_multi_avg_fn(momentum)(*self._averaged, None)

    @cached_property
    def _averaged(self) -> tuple[tuple[Tensor, ...], ...]:
        """The teacher's weights that move, and the student's that they follow. Finding them takes milliseconds."""
        averages = [*self.teacher.parameters(), *self.teacher_heads.parameters()]
        pairs = zip(averages, [*self.encoder.parameters(), *self.heads.parameters()], strict=True)
        return tuple(zip(*(pair for pair in pairs if pair[1].requires_grad), strict=True))

    def cautions(self, steps: int) -> list[str]:
        reach = 1 - math.exp(-steps * (1 - self.settings.teacher_momentum) / 2)
        text = (
            f"in {counted(steps, 'step')} the teacher, which is what is exported, moves at most {reach:.0%} of the way "
            "to the student; use more epochs or crops, a smaller batch or a lower teacher_momentum"
        )
        return [text] if reach < 0.5 else []

    def draw(self, batch: Batch, folder: Path) -> None:
        wide, narrow = (batch.views[name].cpu().float() / 255 for name in ("global", "local"))
        side = TILE // self.patch
        hidden = F.interpolate(batch.views["masked"].cpu().view(-1, 1, side, side).float(), (TILE, TILE)) > 0
        rows = {"global": wide[:, 0], "global, masked": wide[:, 1].masked_fill(hidden, torch.nan)}
        rows |= {f"local {number + 1}": views for number, views in enumerate(narrow.unbind(dim=1)[:2])}
        draw_rows({name: row.numpy() for name, row in rows.items()}, folder / "views.png")
