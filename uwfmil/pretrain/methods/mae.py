"""The masked autoencoder (He et al. 2022), around a timm ViT."""

from pathlib import Path
from typing import Any

import numpy as np
import torch
from timm.models.vision_transformer import Block
from torch import Tensor, nn
from torch.nn import functional as F

from uwfmil.core.arrays import Array
from uwfmil.core.files import Json
from uwfmil.encoders.positions import grid_embedding
from uwfmil.encoders.weights import TILE, Weights
from uwfmil.pretrain.backbone.build import SIZES, Backbone
from uwfmil.pretrain.backbone.vit import patchify, through_blocks, with_places
from uwfmil.pretrain.methods.crops import find_crops
from uwfmil.pretrain.methods.pretext import Batch, Pretext, Sums, Views, build_pretext
from uwfmil.pretrain.pictures import draw_rows
from uwfmil.pretrain.settings import Pretraining


def build_mae(model: str, init: Weights | None, normalise_targets: bool) -> tuple[Any, Json]:
    """For grey images. Also returns how to create its encoder again with timm."""
    settings = Pretraining.model_validate({"model": model, "normalise_targets": normalise_targets})
    mae = build_pretext(settings, init, channels=1)
    return mae, mae.recipe


class MaskedAutoencoder(Pretext):
    pooling, loss_ranks_epochs, loss_title = "mean", True, "mean squared error on masked patches"
    betas = (0.9, 0.95)

    def __init__(self, backbone: Backbone, settings: Pretraining) -> None:
        super().__init__(backbone, settings)
        width, depth, side = (
            SIZES[settings.model].decoder_width,
            SIZES[settings.model].decoder_depth,
            TILE // self.patch,
        )
        self.shown = max(1, int(self.patches * (1 - settings.mask_ratio)))
        self.to_decoder = nn.Linear(self.encoder.embed_dim, width)
        self.mask_token = nn.Parameter(torch.randn(1, 1, width) * 0.02)
        self.decoder_positions = nn.Parameter(grid_embedding(side, width), requires_grad=False)
        self.decoder = nn.Sequential(*[Block(width, width // 32, qkv_bias=True) for _ in range(depth)])
        self.decoder_norm = nn.LayerNorm(width)
        self.to_pixels = nn.Linear(width, self.channels * self.patch**2)
        self._initialise(side)

    @torch.no_grad()
    def _initialise(self, side: int) -> None:
        kept = set() if self.is_new else set(self.encoder.modules())
        for module in self.modules():
            if isinstance(module, nn.Linear | nn.Conv2d) and module not in kept:
                nn.init.xavier_uniform_(module.weight.view(len(module.weight), -1))
                if module.bias is not None:
                    module.bias.zero_()
        if self.is_new:
            nn.init.normal_(self.encoder.cls_token, std=0.02)
            self.encoder.pos_embed.requires_grad_(False).copy_(grid_embedding(side, self.encoder.embed_dim))

    def draw_views(self, pixels: Array, rng: np.random.Generator) -> list[Views]:
        """An `order` has the visible patches, then the masked ones."""
        corners = find_crops(pixels, self.settings.crops, self.settings.max_black, rng)
        return [
            {"crops": pixels[:, y : y + TILE, x : x + TILE], "order": rng.permutation(self.patches)} for y, x in corners
        ]

    def blank(self) -> Views:
        return {"crops": np.zeros((self.channels, TILE, TILE), np.uint8), "order": np.arange(self.patches)}

    def tiles(self, batch: Batch) -> Tensor:
        return batch.views["crops"]

    def encode(self, patches: Tensor, visible: Tensor) -> Tensor:
        """Embeds the visible patches alone: [crops, visible, channels, pixels] to [crops, prefix + visible, width]."""
        vit = self.encoder
        return vit.fc_norm(through_blocks(vit, with_places(vit, self.embedded(vit, patches), visible)))

    def decode(self, latent: Tensor, order: Tensor) -> Tensor:
        """The masked patches' pixels. Attention ignores order, so the tokens stay shuffled and carry their places."""
        summary = latent.mean(dim=1, keepdim=True) if self.encoder.cls_token is None else latent[:, :1]
        x = self.to_decoder(torch.cat([summary, latent[:, -self.shown :]], dim=1))
        x = torch.cat([x, self.mask_token.expand(len(x), self.patches - self.shown, -1)], dim=1)
        x = x + self.decoder_positions[0][F.pad(order + 1, (1, 0))]
        x = self.decoder[:-1](x)
        # Only the masked tokens' outputs are used, so only they go through the last MLP.
        last: Any = self.decoder[-1]
        x = (x + last.attn(last.norm1(x)))[:, 1 + self.shown :]
        return self.to_pixels(self.decoder_norm(x + last.mlp(last.norm2(x))))

    def predict(self, crops: Tensor, order: Tensor) -> tuple[Tensor, Tensor]:
        """The masked patches as predicted, and their targets: each [crops, masked, pixels], from −1 to 1."""
        patches = patchify(crops, self.patch)[torch.arange(len(crops), device=crops.device)[:, None], order]
        latent = self.encode(patches[:, : self.shown], order[:, : self.shown])
        target = patches[:, self.shown :].flatten(2).float() / 127.5 - 1
        if self.settings.normalise_targets:
            target = F.layer_norm(target, target.shape[-1:], eps=1e-6)
        return self.decode(latent, order).float(), target

    def own_sums(self, views: dict[str, Tensor], weight: Tensor) -> Sums:
        predicted, target = self.predict(**views)
        each = {"loss": (predicted - target).square(), "target": target, "square": target.square()}
        return {name: (values.mean(dim=(1, 2)) * weight).sum() for name, values in each.items()}

    def figures(self, sums: dict[str, Any], crops: float) -> Json:
        """The loss of predicting every masked pixel as their mean."""
        return {"val_loss_of_mean": sums["square"] / crops - (sums["target"] / crops) ** 2}

    @torch.no_grad()
    def draw(self, batch: Batch, folder: Path) -> None:
        crops, order = batch.views["crops"], batch.views["order"]
        predicted = self.predict(crops, order)[0].cpu()
        original = patchify(crops.cpu(), self.patch).flatten(2).float() / 127.5 - 1
        hidden = torch.arange(len(crops))[:, None], order[:, self.shown :].cpu()
        if (
            self.settings.normalise_targets
        ):  # the model predicts each patch's pattern; its level and contrast are borrowed
            predicted = predicted * original[hidden].std(-1, keepdim=True) + original[hidden].mean(-1, keepdim=True)
        rows = {"original": original, "masked": original.clone(), "reconstructed": original.clone()}
        rows["masked"][hidden], rows["reconstructed"][hidden] = torch.nan, predicted
        images = {name: F.fold(row.transpose(1, 2), TILE, self.patch, stride=self.patch) for name, row in rows.items()}
        draw_rows({name: (row.numpy() + 1) / 2 for name, row in images.items()}, folder / "reconstructions.png")
