"""A DINOv2 step of a ViT-S, against one built from lightly's parts, with the same weights, views and precision."""

import copy
import os
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import timm
import torch
from torch import Tensor, nn

from benchmarks.timing import Row, Setup
from benchmarks.turns import in_turns
from uwfmil.core.machine import resolve_device, resolve_precision, reuse_freed_memory
from uwfmil.encoders.attention import fuse_attention
from uwfmil.encoders.encoder import DTYPES
from uwfmil.imaging.canvas import load_canvas
from uwfmil.imaging.settings import Images
from uwfmil.pretrain.backbone.adapters import choose_what_trains
from uwfmil.pretrain.backbone.build import new_backbone
from uwfmil.pretrain.loop.step import make_optimiser
from uwfmil.pretrain.methods.dino import KOLEO_WEIGHT, SelfDistillation
from uwfmil.pretrain.methods.pretext import Batch
from uwfmil.pretrain.settings import Pretraining

os.environ["LIGHTLY_DID_VERSION_CHECK"] = "True"  # or some versions call home on import
from lightly.loss import DINOLoss, IBOTPatchLoss, KoLeoLoss
from lightly.models.modules import DINOv2ProjectionHead, MaskedVisionTransformerTIMM
from lightly.models.utils import update_momentum

SETTINGS = Pretraining(method="dino")
STEPS = 10_000  # of the run that the timed steps are the first of


class Lightly(nn.Module):
    def __init__(self, ours: SelfDistillation) -> None:
        super().__init__()
        vit = timm.create_model(ours.recipe["architecture"], **ours.recipe["arguments"], dynamic_img_size=True)
        vit.load_state_dict(ours.encoder.state_dict())
        backbone = MaskedVisionTransformerTIMM(vit, weight_initialization="skip", pos_embed_initialization="skip")
        backbone.mask_token.data.copy_(ours.mask_token)
        self.student = nn.ModuleDict({"backbone": backbone, **_heads(ours)})
        self.teacher = nn.ModuleDict({"backbone": copy.deepcopy(backbone), **_heads(ours)}).requires_grad_(False)
        self.image_loss, self.patch_loss = DINOLoss(SETTINGS.prototypes), IBOTPatchLoss(SETTINGS.prototypes)
        self.koleo_loss = KoLeoLoss()

    def forward(self, batch: Batch) -> Tensor:
        teacher: Any = self.teacher
        student: Any = self.student
        wide, narrow = (batch.views[name].transpose(0, 1).flatten(0, 1) / 127.5 - 1 for name in ("global", "local"))
        blocks = torch.cat([torch.zeros_like(batch.views["masked"]), batch.views["masked"]])
        mask = nn.functional.pad(blocks, (1, 0))
        with torch.no_grad():
            targets = teacher.backbone.encode(wide)
            image_targets, patch_targets = teacher.image(targets[:, 0]), teacher.patch(targets[mask])
        tokens = student.backbone.encode(wide, mask=mask)
        scores = student.image(torch.cat([tokens[:, 0], student.backbone.encode(narrow)[:, 0]]))
        image = self.image_loss(image_targets.chunk(2), scores.chunk(2 + SETTINGS.local_views), teacher_temp=0.04)
        patch = self.patch_loss(patch_targets, student.patch(tokens[mask]), blocks.view(-1, 14, 14))
        return image + patch + KOLEO_WEIGHT * self.koleo_loss(tokens[: batch.size, 0].float())


def _heads(ours: Any) -> dict[str, nn.Module]:
    heads = {name: DINOv2ProjectionHead(ours.encoder.embed_dim, output_dim=SETTINGS.prototypes) for name in ours.heads}
    for name, head in heads.items():
        head.layers.load_state_dict(ours.heads[name].mlp.state_dict())
        head.last_layer.weight_v.data.copy_(ours.heads[name].directions)
    return heads


def _batch(dino: SelfDistillation, setup: Setup, size: int, device: torch.device) -> Batch:
    rng, canvases = np.random.default_rng(0), [load_canvas(path, Images()).pixels for path in setup.images()]
    rows = [views for pixels in canvases for views in dino.draw_views(pixels, rng)][:size]
    views = {name: torch.from_numpy(np.stack([row[name] for row in rows])).to(device) for name in rows[0]}
    return Batch(views, torch.ones(len(rows), device=device), torch.arange(len(rows), device=device), len(rows))


def _our_step(dino: SelfDistillation, batch: Batch, precision: str) -> Callable[[], Tensor]:
    device = batch.weight.device
    dino.to(device).suit_attention_to(device, precision)
    optimiser = make_optimiser(dino)

    def step() -> Tensor:
        with torch.autocast(device.type, DTYPES[precision], enabled=precision != "fp32"):
            sums = dino(batch)
        (sums["loss"] / batch.size).backward()
        nn.utils.clip_grad_norm_(dino.parameters(), 3)
        optimiser.step()
        optimiser.zero_grad()
        dino.after_step(sums, batch.size, 0, STEPS)
        return sums["loss"].detach() / batch.size

    return step


def _their_step(model: Lightly, batch: Batch, precision: str) -> Callable[[], Tensor]:
    device = batch.weight.device
    optimiser = torch.optim.AdamW(model.to(device).student.parameters(), SETTINGS.learning_rate, weight_decay=0.05)

    def step() -> Tensor:
        with torch.autocast(device.type, DTYPES[precision], enabled=precision != "fp32"):
            loss = model(batch)
        loss.backward()
        nn.utils.clip_grad_norm_(model.student.parameters(), 3)
        optimiser.step()
        optimiser.zero_grad()
        update_momentum(model.student, model.teacher, SETTINGS.teacher_momentum)
        return loss.detach()

    return step


def measure(setup: Setup) -> Iterator[Row]:
    reuse_freed_memory()  # for both sides
    device = resolve_device(setup.device)
    precision, backbone = resolve_precision("auto", device), new_backbone("small", 1, "cls")
    start = copy.deepcopy(backbone)._replace(is_new=False)
    choose_what_trains(start.vit, SETTINGS)
    ours, adapting = SelfDistillation(backbone, SETTINGS).eval(), SelfDistillation(start, SETTINGS).eval()
    theirs, unfused = Lightly(ours), Lightly(ours)
    fuse_attention(unfused, False)
    batch = _batch(ours, setup, ours.group_size, device)  # lightly's KoLeo takes the batch as one group
    steps = [_our_step(model, batch, precision) for model in (ours, adapting)]
    steps += [_their_step(model, batch, precision) for model in (theirs, unfused)]
    gap = abs(steps[0]() / steps[2]() - 1).item()
    full, adapted, baseline, tuned = (1000 * seconds / batch.size for seconds in in_turns(steps, 3))
    yield Row(f"DINO step, a crop (batch {batch.size})", full, "ms", baseline, f"losses {gap:.0e} apart", gap < 0.01)
    yield Row("The same, against lightly with unfused attention", full, "ms", tuned)
    yield Row("The same with LoRA, against lightly training every weight", adapted, "ms", baseline)
