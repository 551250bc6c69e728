"""The DINOv2 objective (Oquab et al., arXiv:2304.07193): a student learns to agree with its own running average."""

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
from uwfmil.pretrain.backbone.selected_tokens import selected_tokens
from uwfmil.pretrain.backbone.vit import patchify, through_blocks, with_positions
from uwfmil.pretrain.methods.dino_losses import image_loss, koleo_loss, patch_loss, teacher_probabilities
from uwfmil.pretrain.methods.dino_views import MAX_MASKED_SHARE, block_mask, global_view, local_side, local_view
from uwfmil.pretrain.methods.pretext import Batch, Pretext, Sums, Views
from uwfmil.pretrain.pictures import draw_rows
from uwfmil.pretrain.ranks import sum_on_device
from uwfmil.pretrain.settings import Pretraining

GLOBAL_VIEWS = 2
KOLEO_WEIGHT = 0.1
CENTRE_MOMENTUM = 0.9
TEACHER_TEMPERATURES = (0.04, 0.07)  # at the start, and once it has warmed up
WARMING_SHARE = 0.3  # of the run's steps


class Prototypes(nn.Module):
    """DINO's projection head: an MLP, and then the cosine to each of many learnt directions."""

    def __init__(self, inputs: int, hidden: int, count: int) -> None:
        super().__init__()
        bottleneck = hidden // 8
        layers = [nn.Linear(inputs, hidden), nn.Linear(hidden, hidden), nn.Linear(hidden, bottleneck)]
        for layer in layers:
            nn.init.normal_(layer.weight, std=0.02)
            nn.init.zeros_(layer.bias)
        self.mlp = nn.Sequential(layers[0], nn.GELU(), layers[1], nn.GELU(), layers[2])
        self.directions = nn.Parameter(torch.randn(count, bottleneck) * 0.02)

    def forward(self, tokens: Tensor) -> Tensor:
        """[..., width] to [..., prototypes]."""
        projected = F.normalize(self.mlp(tokens).float(), dim=-1)
        return F.linear(projected, F.normalize(self.directions, dim=-1))


class SelfDistillation(Pretext):
    """A student encoder and its teacher, each with one head for whole views and one for patches.

    A crop's views are two `global` ones, some `local` ones, and `masked`, which marks patches of the second global
    view. The teacher sees the global views whole. The student sees all the views, without the masked patches.
    """

    pooling = "cls"
    loss_ranks_epochs = False  # the teacher moves, so one epoch's loss cannot be compared with another's
    loss_title = "loss against the teacher"
    group_size = 16  # KoLeo spreads a fixed group of crops, so that it depends on neither the ranks nor micro_batch
    clip_norm = 3.0

    image_centre: Tensor
    patch_centre: Tensor
    temperature: Tensor

    def __init__(self, backbone: Backbone, settings: Pretraining) -> None:
        super().__init__(backbone, settings)
        width = self.encoder.embed_dim
        hidden = 4 * SIZES[settings.model].decoder_width
        self.mask_token = nn.Parameter(torch.zeros(1, 1, width))
        heads = {name: Prototypes(width, hidden, settings.prototypes) for name in ("image", "patch")}
        self.heads = nn.ModuleDict(heads)

        # The teacher shares the frozen weights with the student, and has its own copy of the rest.
        frozen = {id(parameter): parameter for parameter in self.encoder.parameters() if not parameter.requires_grad}
        self.teacher = copy.deepcopy(self.encoder, memo=frozen).requires_grad_(False)
        self.teacher_heads = copy.deepcopy(self.heads).requires_grad_(False)
        self.register_buffer("image_centre", torch.zeros(settings.prototypes))
        self.register_buffer("patch_centre", torch.zeros(settings.prototypes))
        self.register_buffer("temperature", torch.tensor(TEACHER_TEMPERATURES[0]))

    @property
    def exported(self) -> Any:
        return self.teacher

    def draw_views(self, pixels: Array, rng: np.random.Generator) -> list[Views]:
        canvas = torch.tensor(pixels)
        side = local_side(self.patch_size)
        crops = []
        for corner in self.find_crops(pixels, rng):
            global_views = [global_view(canvas, corner, rng) for _ in range(GLOBAL_VIEWS)]
            local_views = [local_view(canvas, corner, side, rng) for _ in range(self.settings.local_views)]
            masked = block_mask(self.grid_side, rng)
            crops.append({"global": np.stack(global_views), "local": np.stack(local_views), "masked": masked})
        return crops

    def blank_views(self) -> Views:
        side = local_side(self.patch_size)
        return {
            "global": np.zeros((GLOBAL_VIEWS, self.channels, TILE, TILE), np.uint8),
            "local": np.zeros((self.settings.local_views, self.channels, side, side), np.uint8),
            "masked": np.arange(self.patch_count) == 0,
        }

    def tiles(self, batch: Batch) -> Tensor:
        return batch.views["global"][:, 0]

    def local_sums(self, views: dict[str, Tensor], weight: Tensor) -> Sums:
        student = self.encoder
        masked = views["masked"]  # [crops, patches]
        by_crop = (len(masked), -1)  # unflattens [crops × views, ...]
        global_patches = patchify(views["global"].flatten(0, 1), self.patch_size)  # [crops × 2, patches, ...]
        local_patches = patchify(views["local"].flatten(0, 1), self.patch_size)

        # The patch loss reads these tokens, numbered through all the global views.
        crop_numbers, patch_numbers = _scored_patches(masked)  # each [scored]
        masked_view_numbers = GLOBAL_VIEWS * crop_numbers + 1
        prefix = student.num_prefix_tokens
        scored = masked_view_numbers * (prefix + self.patch_count) + prefix + patch_numbers

        # The teacher, on the whole global views.
        with torch.no_grad():
            summaries, tokens = self._encode(self.teacher, self.embed(self.teacher, global_patches), scored)
            teacher_image = self.teacher_heads["image"](summaries).unflatten(0, by_crop).float()  # [crops, 2, protos]
            teacher_patch = self.teacher_heads["patch"](tokens).float()  # [scored, prototypes]

        # The student, on the global views with the second one masked, and on the local views.
        is_hidden = torch.stack([torch.zeros_like(masked), masked], dim=1).flatten(0, 1)  # [crops × 2, patches]
        with_masks = torch.where(is_hidden[..., None], self.mask_token, self.embed(student, global_patches))
        global_summaries, tokens = self._encode(student, with_masks, scored)
        local_summaries, _ = self._encode(student, self.embed(student, local_patches), scored[:0])
        summaries = torch.cat([global_summaries.unflatten(0, by_crop), local_summaries.unflatten(0, by_crop)], dim=1)

        image_targets = teacher_probabilities(teacher_image, self.image_centre, self.temperature)
        image_losses = image_loss(image_targets, self.heads["image"](summaries))  # [crops]

        masked_counts = masked.sum(dim=1)  # [crops]
        is_masked = masked[crop_numbers, patch_numbers]  # [scored]. On a GPU, some are padding
        patch_targets = teacher_probabilities(teacher_patch, self.patch_centre, self.temperature)
        patch_targets.mul_(is_masked[:, None])
        student_patch = self.heads["patch"](tokens)
        patch_losses = patch_loss(patch_targets, student_patch, crop_numbers, masked_counts) / GLOBAL_VIEWS

        patch_weights = (weight / masked_counts)[crop_numbers] * is_masked  # each crop's add up to its weight
        return {
            "loss": ((image_losses + patch_losses) * weight).sum(),
            "image_centre": (teacher_image.mean(dim=1) * weight[:, None]).sum(dim=0),
            "patch_centre": (teacher_patch * patch_weights[:, None]).sum(dim=0),
            "summaries": summaries[:, 0].float(),  # [crops, width], which `add_cross_rank_terms` takes out again
        }

    def _encode(self, vit: Any, patches: Tensor, scored: Tensor) -> tuple[Tensor, Tensor]:
        """From [views, patches, width]: each view's summary [views, width], and the tokens [scored, width]."""
        embedded = with_positions(vit, patches)
        if vit.cls_token is None:
            tokens = vit.fc_norm(through_blocks(vit, embedded))
            return tokens.mean(dim=1), tokens.flatten(0, 1)[scored]
        views, tokens_in_a_view, _ = embedded.tokens.shape
        class_tokens = torch.arange(views, device=patches.device) * tokens_in_a_view
        tokens = vit.fc_norm(selected_tokens(vit, embedded, torch.cat([class_tokens, scored])))
        return tokens[:views], tokens[views:]

    def add_cross_rank_terms(self, sums: Sums, batch: Batch) -> Sums:
        summaries = sums.pop("summaries")[: len(batch.weight)]  # a CUDA graph has rows to spare
        return sums | {"loss": sums["loss"] + KOLEO_WEIGHT * self._koleo(summaries, batch)}

    def _koleo(self, summaries: Tensor, batch: Batch) -> Tensor:
        """Its value is the loss of this rank's crops. Its gradient is that of all crops, on any rank."""
        # Each rank writes its crops into their slots, with the weight as a last column. A sum then gathers them.
        weight = batch.weight[:, None]
        rows = torch.cat([summaries, weight], dim=1) * weight
        slots = math.ceil(batch.size / self.group_size) * self.group_size
        ours = rows.new_zeros(slots, rows.shape[1]).index_add(0, batch.slots, rows)  # [slots, width + 1]
        gathered = sum_on_device(ours.detach()) + _gradient_only(ours)

        groups = gathered.unflatten(0, (-1, self.group_size))
        losses = koleo_loss(groups[..., :-1], usable=groups[..., -1] > 0).flatten()  # [slots]
        our_share = (losses * ours[:, -1]).sum()
        return our_share.detach() + _gradient_only(losses.sum())

    @torch.no_grad()
    def after_step(self, sums: Sums, crops: float, step: int, total_steps: int) -> None:
        if crops:
            # A plain mean at first, so that the centres do not start from zero.
            pull = max(1 - CENTRE_MOMENTUM, 1 / (step + 1))
            self.image_centre.lerp_(sums["image_centre"] / crops, pull)
            self.patch_centre.lerp_(sums["patch_centre"] / crops, pull)

        share_done = (step + 1) / total_steps
        self.temperature.fill_(float(np.interp(share_done, (0, WARMING_SHARE), TEACHER_TEMPERATURES)))

        # The momentum rises to 1 along a cosine.
        momentum = 1 - (1 - self.settings.teacher_momentum) * (1 + math.cos(math.pi * step / total_steps)) / 2
        move_average = torch.optim.swa_utils.get_ema_multi_avg_fn(momentum)
        move_average(*self._averaged_weights, None)

    @cached_property
    def _averaged_weights(self) -> tuple[list[Tensor], list[Tensor]]:
        """The teacher's weights that move, and the student's that they follow. Finding them takes milliseconds."""
        teachers = [*self.teacher.parameters(), *self.teacher_heads.parameters()]
        students = [*self.encoder.parameters(), *self.heads.parameters()]
        pairs = [pair for pair in zip(teachers, students, strict=True) if pair[1].requires_grad]
        return [teacher for teacher, _ in pairs], [student for _, student in pairs]

    def warnings(self, total_steps: int) -> list[str]:
        moved = 1 - math.exp(-total_steps * (1 - self.settings.teacher_momentum) / 2)
        if moved >= 0.5:
            return []
        return [
            f"in {counted(total_steps, 'step')} the teacher, which is what is exported, moves at most {moved:.0%} of "
            "the way to the student; use more epochs or crops, a smaller batch or a lower teacher_momentum"
        ]

    def save_picture(self, batch: Batch, folder: Path) -> None:
        global_views = batch.views["global"].cpu().float() / 255
        local_views = batch.views["local"].cpu().float() / 255
        masked = batch.views["masked"].cpu().view(-1, 1, self.grid_side, self.grid_side)
        hidden_pixels = F.interpolate(masked.float(), (TILE, TILE)) > 0
        rows = {
            "global": global_views[:, 0],
            "global, masked": global_views[:, 1].masked_fill(hidden_pixels, torch.nan),
        }
        for number, views in enumerate(local_views.unbind(dim=1)[:2], start=1):
            rows[f"local {number}"] = views
        draw_rows({name: row.numpy() for name, row in rows.items()}, folder / "views.png")


def _scored_patches(masked: Tensor) -> tuple[Tensor, Tensor]:
    """The crop number and the patch number of each masked patch of [crops, patches].

    Counting them would make the host wait for a GPU. So there, each crop's are padded with others to a fixed number.
    """
    if not masked.is_cuda:
        crop_numbers, patch_numbers = masked.nonzero(as_tuple=True)
        return crop_numbers, patch_numbers
    crops, patches = masked.shape
    patch_numbers = masked.float().topk(math.ceil(MAX_MASKED_SHARE * patches)).indices
    crop_numbers = torch.arange(crops, device=masked.device)[:, None].expand_as(patch_numbers)
    return crop_numbers.flatten(), patch_numbers.flatten()


def _gradient_only(values: Tensor) -> Tensor:
    """Zeros, with the gradient of `values`."""
    return values - values.detach()
