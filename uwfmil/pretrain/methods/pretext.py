"""What the training loop asks of a method: views of an image, their loss, what follows a step, and the encoder."""

import pkgutil
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any, ClassVar, NamedTuple, Self

import numpy as np
import torch
from torch import Tensor, nn

from uwfmil.core.arrays import Array
from uwfmil.core.errors import InputError, WorkError, listed
from uwfmil.core.files import Json
from uwfmil.encoders.attention import fuse_attention, trains_faster_unfused
from uwfmil.encoders.encoder import DTYPES
from uwfmil.encoders.weights import TILE, Weights
from uwfmil.imaging.canvas import BLACK
from uwfmil.pretrain.backbone.adapters import choose_what_trains
from uwfmil.pretrain.backbone.build import Backbone, backbone_from, new_backbone
from uwfmil.pretrain.backbone.vit import (
    embed_patches,
    patch_size,
    patchify,
    through_blocks,
    with_positions,
)
from uwfmil.pretrain.methods.registry import PRETEXTS
from uwfmil.pretrain.methods.teacher import Teacher
from uwfmil.pretrain.ranks import Ranks
from uwfmil.pretrain.settings import Pretraining

TRIES_PER_CROP = 12

Views = dict[str, Array]  # all that a method draws from one crop
Sums = dict[str, Tensor]  # each summed over a batch's usable crops. `loss` is the one that is minimised
LocalSums = Callable[[dict[str, Tensor], Tensor], Sums]  # like `Pretext.local_sums`


class Batch(NamedTuple):
    """This rank's share of one pass: the crops that all the ranks take at once."""

    views: dict[str, Tensor]  # each [crops, ...]
    weight: Tensor  # [crops]: 1, or 0 where no crop with enough retina was found
    slots: Tensor  # [crops]: each crop's number among those of all the ranks
    size: int  # the crops of all the ranks together
    usable: int = 0  # the sum of the weights, known without waiting for the device
    unreadable: int = 0  # images


class Pretext(nn.Module, ABC):
    """A self-supervised method, with the encoder that it trains and any heads of its own.

    It stays in evaluation mode and draws no random numbers. Every one is drawn with the views, from a seed.
    """

    pooling: ClassVar[str]  # of an encoder that it trains from scratch
    loss_ranks_epochs: ClassVar[bool]  # whether a lower validation loss means a better epoch
    loss_title: ClassVar[str]
    group_size: ClassVar[int] = 1  # so many neighbouring crops must share a pass
    betas: ClassVar[tuple[float, float]] = (0.9, 0.999)  # AdamW's
    clip_norm: ClassVar[float | None] = None  # of the gradients
    preparing_crops: ClassVar[int] = 0  # how many training crops `prepare` is shown
    # The attributes that `draw_views` and `blank_views` may read. A loader has no others.
    needed_for_views: ClassVar[tuple[str, ...]] = ("settings", "channels", "patch_size", "grid_side", "patch_count")

    # A byte of an image becomes `byte / scale - shift`.
    scale: Tensor
    shift: Tensor

    def __init__(self, backbone: Backbone, settings: Pretraining) -> None:
        super().__init__()
        self.encoder = backbone.vit
        self.recipe = backbone.recipe
        self.channels = backbone.channels
        self.is_new = backbone.is_new
        self.settings = settings
        self.patch_size = patch_size(self.encoder)
        self.grid_side = TILE // self.patch_size
        self.patch_count = self.grid_side**2

        mean = std = 0.5
        if settings.normalise == "encoder":
            mean = self.recipe["input"]["mean"]
            std = self.recipe["input"]["std"]
        if mean is None:
            raise InputError(f'{settings.init} does not say how to normalise its input; set normalise = "paper".')
        # Recipes that use an encoder's own normalisation must get the one that it trained on, and not its start's.
        self.recipe = self.recipe | {"input": self.recipe["input"] | {"mean": mean, "std": std}}
        means = torch.tensor(mean).view(-1, 1)  # [channels, 1]
        stds = torch.tensor(std).view(-1, 1)
        self.register_buffer("scale", 255 * stds, persistent=False)
        self.register_buffer("shift", means / stds, persistent=False)

    # What each method must give.

    @abstractmethod
    def draw_views(self, pixels: Array, rng: np.random.Generator) -> list[Views]:
        """The views of up to `settings.crops` crops of a [channels, height, width] canvas. It runs in a loader."""

    @abstractmethod
    def blank_views(self) -> Views:
        """Padding, for a crop that could not be found."""

    @abstractmethod
    def tiles(self, batch: Batch) -> Tensor:
        """One whole view of each crop: [crops, channels, 224, 224] bytes."""

    @abstractmethod
    def local_sums(self, views: dict[str, Tensor], weight: Tensor) -> Sums:
        """The loss of this rank's crops. A CUDA graph replays it, so on a GPU its shapes must not depend on data."""

    @abstractmethod
    def save_picture(self, batch: Batch, folder: Path) -> None:
        """Draws what the model is shown, or what it makes of that."""

    # What a method may add.

    def prepare(self, batches: Iterable[Batch], ranks: Ranks) -> None:
        """Once, before a run's first step. Every rank calls it at once, with its share of the crops."""

    def add_cross_rank_terms(self, sums: Sums, batch: Batch) -> Sums:
        """Adds any part of the loss that needs the other ranks' crops. Every rank calls it at once."""
        return sums

    def after_step(self, sums: Sums, crops: float, step: int, total_steps: int) -> None:
        """`sums` and `crops` are this step's, over all ranks."""

    def warnings(self, total_steps: int) -> list[str]:
        """About a run of this length, before it starts."""
        return []

    def validation_metrics(self, sums: dict[str, Any], crops: float) -> Json:
        """What a line of metrics.jsonl gains from the validation set's sums."""
        return {}

    @property
    def exported(self) -> Any:
        """The ViT that the run is for."""
        return self.encoder

    # What all methods share.

    def forward(self, batch: Batch, replay: LocalSums | None = None) -> Sums:
        """It changes no state. `replay` is a faster form of `local_sums`."""
        local_sums = replay or self.local_sums
        return self.add_cross_rank_terms(local_sums(batch.views, batch.weight), batch)

    def without_weights(self) -> Self:
        """A copy that can draw views and do nothing else. It is small, and can be sent to a loader."""
        light = object.__new__(type(self))
        nn.Module.__init__(light)
        for name in self.needed_for_views:
            setattr(light, name, getattr(self, name))
        return light

    def find_crops(self, pixels: Array, rng: np.random.Generator) -> list[tuple[int, int]]:
        return find_crops(pixels, self.settings.crops, self.settings.max_black, rng)

    def embed(self, vit: Any, patches: Tensor) -> Tensor:
        """[views, patches, channels, pixels] bytes to [views, patches, width]."""
        return embed_patches(vit, patches.float() / self.scale - self.shift)

    def tokens(self, tiles: Tensor) -> Tensor:
        """[tiles, channels, 224, 224] bytes to the exported encoder's [tiles, prefix + patches, width]."""
        vit = self.exported
        patches = self.embed(vit, patchify(tiles, self.patch_size))
        return through_blocks(vit, with_positions(vit, patches))

    def features(self, tiles: Tensor) -> Tensor:
        """[tiles, width], pooled as a sweep will pool them."""
        vit = self.exported
        tokens = self.tokens(tiles).float()
        if self.recipe["pooling"] == "own":
            return vit.forward_head(tokens, pre_logits=True)
        if self.recipe["pooling"] == "cls":
            return vit.fc_norm(tokens[:, 0])
        return vit.fc_norm(tokens[:, vit.num_prefix_tokens :].mean(dim=1))

    def random_batch(self, crops: int, seed: int, device: torch.device) -> Batch:
        """Views of noise, for recording and checking a pass."""
        rng = np.random.default_rng(seed)
        rows: list[Views] = []
        while len(rows) < crops:
            pixels = rng.integers(64, 256, (self.channels, 2 * TILE, 2 * TILE), np.uint8)
            rows += self.draw_views(pixels, rng)
        views = {name: values.to(device) for name, values in stack_views(rows[:crops]).items()}
        weight = torch.ones(crops, device=device)
        return Batch(views, weight, torch.arange(crops, device=device), size=crops, usable=crops)

    def suit_attention_to(self, device: torch.device, precision: str) -> None:
        fuse_attention(self, not trains_faster_unfused(device, DTYPES[precision]))

    def trained_state(self) -> dict[str, Tensor]:
        """Its state, less the frozen weights of a start, which a checkpoint need not hold."""
        frozen = set()
        if not self.is_new:
            frozen = {id(parameter) for parameter in self.encoder.parameters() if not parameter.requires_grad}
        return {name: value for name, value in self.state_dict(keep_vars=True).items() if id(value) not in frozen}

    def load_trained_state(self, state: dict[str, Tensor]) -> None:
        missing, unexpected = self.load_state_dict(state, strict=False)
        wrong = [*unexpected, *sorted(set(missing) & self.trained_state().keys())]
        if wrong:
            raise WorkError(f"The checkpoint is not this model's ({listed(wrong, 3)}); choose another --out.")


def build_pretext(
    settings: Pretraining,
    start: Weights | None,
    channels: int,
    first_format: bool = False,
    teacher: Teacher | None = None,
) -> Pretext:
    """`first_format` is for a run whose checkpoint began in that format."""
    method = pkgutil.resolve_name(PRETEXTS[settings.method].class_path)
    if start:
        backbone = backbone_from(start, channels, first_format)
        choose_what_trains(backbone.vit, settings)
    else:
        backbone = new_backbone(settings.model, channels, method.pooling)
    pretext = method(backbone, settings, teacher) if teacher else method(backbone, settings)
    return pretext.eval()


def find_crops(pixels: Array, count: int, max_black: float, rng: np.random.Generator) -> list[tuple[int, int]]:
    """The top and left of crops that hold enough retina. There are fewer than `count` in a nearly black image."""
    brightness = pixels[0] if len(pixels) == 1 else pixels.max(axis=0)  # [height, width]
    candidates = rng.integers(0, np.array(brightness.shape) - TILE + 1, (count * TRIES_PER_CROP, 2))
    corners = []
    for top, left in candidates.tolist():
        black = np.count_nonzero(brightness[top : top + TILE, left : left + TILE] <= BLACK)
        if black <= max_black * TILE**2:
            corners.append((top, left))
        if len(corners) == count:
            break
    return corners


def stack_views(rows: list[Views]) -> dict[str, Tensor]:
    """The views of several crops, each as one tensor of [crops, ...]."""
    stacked = {}
    for name in rows[0]:
        stacked[name] = torch.from_numpy(np.stack([row[name] for row in rows]))
    return stacked


def add_sums(total: Sums, more: Sums) -> Sums:
    return {name: total.get(name, 0) + value.detach() for name, value in more.items()}
