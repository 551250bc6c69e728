"""What training asks of a method: views of an image, their loss, what follows a step, and the encoder to export."""

import pkgutil
from abc import ABC, abstractmethod
from collections.abc import Callable
from pathlib import Path
from typing import Any, ClassVar, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from uwfmil.core.arrays import Array
from uwfmil.core.errors import InputError, WorkError, listed
from uwfmil.core.files import Json
from uwfmil.encoders.weights import TILE, Weights
from uwfmil.pretrain.backbone.adapters import choose_what_trains
from uwfmil.pretrain.backbone.build import Backbone, backbone_from, folded, new_backbone
from uwfmil.pretrain.backbone.vit import (
    embed_patches,
    fuse_attention,
    patch_size,
    patchify,
    through_blocks,
    with_places,
)
from uwfmil.pretrain.methods.registry import PRETEXTS
from uwfmil.pretrain.settings import Pretraining

Views = dict[str, Array]  # all that a method draws from one crop
Sums = dict[str, Tensor]  # over a batch's usable crops. `loss` is the one that is minimised
OwnSums = Callable[[dict[str, Tensor], Tensor], Sums]


def added_up(total: Sums, more: Sums) -> Sums:
    return {name: total.get(name, 0) + value.detach() for name, value in more.items()}


class Batch(NamedTuple):
    """This rank's share of the crops that all the ranks take at once."""

    views: dict[str, Tensor]  # each [crops, ...]
    weight: Tensor  # [crops]: 0 where no crop with enough retina was found
    places: Tensor  # [crops]: among those of all the ranks
    size: int  # of all the ranks together
    usable: int = 0  # the sum of the weights, known without asking the device
    unreadable: int = 0  # images


class Pretext(nn.Module, ABC):
    """It stays in evaluation mode, so it draws no random numbers: every one is drawn with the views, from a seed."""

    pooling: ClassVar[str]  # of an encoder that it trains from scratch
    loss_ranks_epochs: ClassVar[bool]  # whether a lower validation loss means a better epoch
    loss_title: ClassVar[str]
    group: ClassVar[int] = 1  # so many neighbouring crops must be in one pass
    betas: ClassVar[tuple[float, float]] = (0.9, 0.999)
    clip_norm: ClassVar[float | None] = None  # the norm that gradients are clipped to

    scale: Tensor
    shift: Tensor

    def __init__(self, backbone: Backbone, settings: Pretraining) -> None:
        super().__init__()
        self.encoder, self.recipe, self.channels, self.is_new = backbone
        self.settings, self.patch = settings, patch_size(self.encoder)
        self.patches = (TILE // self.patch) ** 2
        own = self.recipe["input"]["mean"], self.recipe["input"]["std"]
        if settings.normalise == "encoder" and None in own:
            raise InputError(f'{settings.init} does not say how to normalise its input; set normalise = "paper".')
        mean, std = (
            torch.tensor(each).view(-1, 1) for each in (own if settings.normalise == "encoder" else (0.5, 0.5))
        )
        self.register_buffer("scale", 255 * std, persistent=False)
        self.register_buffer("shift", mean / std, persistent=False)

    @abstractmethod
    def draw_views(self, pixels: Array, rng: np.random.Generator) -> list[Views]:
        """From a canvas, in a loader: up to `how.crops` of them."""

    @abstractmethod
    def blank(self) -> Views:
        """What stands in for a crop that could not be found."""

    @abstractmethod
    def tiles(self, batch: Batch) -> Tensor:
        """[crops, channels, 224, 224] bytes: one whole view of each crop."""

    @abstractmethod
    def own_sums(self, views: dict[str, Tensor], weight: Tensor) -> Sums:
        """From this rank's crops alone. A GPU replays it, so there it keeps to fixed shapes and reads nothing back."""

    def with_others(self, sums: Sums, batch: Batch) -> Sums:
        """Adds what needs the other ranks' crops. Every rank calls it at once."""
        return sums

    def forward(self, batch: Batch, own_sums: OwnSums | None = None) -> Sums:
        """It changes no state. `own_sums` is a faster form of that method."""
        return self.with_others((own_sums or self.own_sums)(batch.views, batch.weight), batch)

    def after_step(self, sums: Sums, crops: float, step: int, steps: int) -> None:
        """`sums` and `crops` are this step's, over all ranks."""

    def cautions(self, steps: int) -> list[str]:
        """About a run of this length, before it starts."""
        return []

    def figures(self, sums: dict[str, Any], crops: float) -> Json:
        """What a line of metrics.jsonl gains from the validation set's sums."""
        return {}

    @abstractmethod
    def draw(self, batch: Batch, folder: Path) -> None:
        """A picture of what it is being shown, or of what it makes of that."""

    def random_batch(self, crops: int, seed: int, device: torch.device) -> Batch:
        """A batch for trying things out."""
        rng = np.random.default_rng(seed)
        rows: list[Views] = []
        while len(rows) < crops:
            rows += self.draw_views(rng.integers(64, 256, (self.channels, 2 * TILE, 2 * TILE), np.uint8), rng)
        views = {name: torch.from_numpy(np.stack([row[name] for row in rows[:crops]])).to(device) for name in rows[0]}
        return Batch(views, torch.ones(crops, device=device), torch.arange(crops, device=device), crops, crops)

    @property
    def exported(self) -> Any:
        return self.encoder

    def embedded(self, vit: Any, patches: Tensor) -> Tensor:
        """From bytes, on the device: [views, patches, channels, pixels] to [views, patches, width]."""
        return embed_patches(vit, patches.float() / self.scale - self.shift)

    def tokens(self, tiles: Tensor) -> Tensor:
        vit = self.exported
        return through_blocks(vit, with_places(vit, self.embedded(vit, patchify(tiles, self.patch))))

    def features(self, tiles: Tensor) -> Tensor:
        vit, tokens = self.exported, self.tokens(tiles).float()
        if self.recipe["pooling"] == "own":
            return vit.forward_head(tokens, pre_logits=True)
        is_cls = self.recipe["pooling"] == "cls"
        return vit.fc_norm(tokens[:, 0] if is_cls else tokens[:, vit.num_prefix_tokens :].mean(dim=1))

    def suit_attention_to(self, device: torch.device, precision: str) -> None:
        """Fused attention is the faster everywhere but in bf16 on a CPU, where its backward pass is slow."""
        fuse_attention(self, not (device.type == "cpu" and precision == "bf16"))

    def learnt(self) -> dict[str, Tensor]:
        """Its state, less the weights that are still the start's."""
        fixed = set() if self.is_new else {id(each) for each in self.encoder.parameters() if not each.requires_grad}
        return {name: value for name, value in self.state_dict(keep_vars=True).items() if id(value) not in fixed}

    def restore(self, state: dict[str, Tensor]) -> None:
        missing, unexpected = self.load_state_dict(state, strict=False)
        if wrong := [*unexpected, *sorted(set(missing) & self.learnt().keys())]:
            raise WorkError(f"The checkpoint is not this model's ({listed(wrong, 3)}); choose another --out.")


def build_pretext(settings: Pretraining, start: Weights | None, channels: int, first_format: bool = False) -> Pretext:
    kind: type[Pretext] = pkgutil.resolve_name(PRETEXTS[settings.method].pretext)
    if not start:
        return kind(new_backbone(settings.model, channels, kind.pooling), settings).eval()
    backbone = backbone_from(start, channels)
    if first_format:
        backbone = folded(backbone)
    choose_what_trains(backbone.vit, settings)
    return kind(backbone, settings).eval()
