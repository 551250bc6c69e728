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
from uwfmil.encoders.weights import TILE
from uwfmil.pretrain.backbone.build import SIZES, Backbone
from uwfmil.pretrain.backbone.vit import patchify, through_blocks, with_positions
from uwfmil.pretrain.methods.pretext import Batch, Pretext, Sums, Views
from uwfmil.pretrain.pictures import draw_rows
from uwfmil.pretrain.settings import Pretraining

DECODER_HEAD_WIDTH = 32


class MaskedAutoencoder(Pretext):
    """An encoder that sees a few patches of a crop, and a small decoder that predicts the pixels of the rest.

    A crop's views are `crops`, its pixels, and `order`, its patch numbers shuffled. The first of those are visible.
    """

    pooling = "mean"
    loss_ranks_epochs = True
    loss_title = "mean squared error on masked patches"
    betas = (0.9, 0.95)

    def __init__(self, backbone: Backbone, settings: Pretraining) -> None:
        super().__init__(backbone, settings)
        size = SIZES[settings.model]
        width = size.decoder_width
        self.visible_count = max(1, int(self.patch_count * (1 - settings.mask_ratio)))

        self.to_decoder = nn.Linear(self.encoder.embed_dim, width)
        self.mask_token = nn.Parameter(torch.randn(1, 1, width) * 0.02)
        self.decoder_positions = nn.Parameter(grid_embedding(self.grid_side, width), requires_grad=False)
        blocks = [Block(width, width // DECODER_HEAD_WIDTH, qkv_bias=True) for _ in range(size.decoder_depth)]
        self.decoder = nn.Sequential(*blocks)
        self.decoder_norm = nn.LayerNorm(width)
        self.to_pixels = nn.Linear(width, self.channels * self.patch_size**2)
        self._initialise()

    @torch.no_grad()
    def _initialise(self) -> None:
        already_trained = set() if self.is_new else set(self.encoder.modules())
        for module in self.modules():
            if isinstance(module, nn.Linear | nn.Conv2d) and module not in already_trained:
                nn.init.xavier_uniform_(module.weight.view(len(module.weight), -1))
                if module.bias is not None:
                    module.bias.zero_()
        if self.is_new:
            nn.init.normal_(self.encoder.cls_token, std=0.02)
            self.encoder.pos_embed.requires_grad_(False)
            self.encoder.pos_embed.copy_(grid_embedding(self.grid_side, self.encoder.embed_dim))

    def draw_views(self, pixels: Array, rng: np.random.Generator) -> list[Views]:
        return [
            {"crops": pixels[:, top : top + TILE, left : left + TILE], "order": rng.permutation(self.patch_count)}
            for top, left in self.find_crops(pixels, rng)
        ]

    def blank_views(self) -> Views:
        return {"crops": np.zeros((self.channels, TILE, TILE), np.uint8), "order": np.arange(self.patch_count)}

    def tiles(self, batch: Batch) -> Tensor:
        return batch.views["crops"]

    def local_sums(self, views: dict[str, Tensor], weight: Tensor) -> Sums:
        def summed_over_crops(values: Tensor) -> Tensor:
            return (values.mean(dim=(1, 2)) * weight).sum()

        predicted, target = self.predict(views["crops"], views["order"])
        return {
            "loss": summed_over_crops((predicted - target).square()),
            "target": summed_over_crops(target),
            "square": summed_over_crops(target.square()),
        }

    def predict(self, crops: Tensor, order: Tensor) -> tuple[Tensor, Tensor]:
        """The masked patches as predicted, and their targets: each [crops, masked, pixels], from −1 to 1."""
        rows = torch.arange(len(crops), device=crops.device)[:, None]
        shuffled = patchify(crops, self.patch_size)[rows, order]  # [crops, patches, channels, pixels]
        latent = self.encode(shuffled[:, : self.visible_count], order[:, : self.visible_count])
        target = shuffled[:, self.visible_count :].flatten(2).float() / 127.5 - 1
        if self.settings.normalise_targets:
            target = F.layer_norm(target, target.shape[-1:], eps=1e-6)
        return self.decode(latent, order).float(), target

    def encode(self, patches: Tensor, visible: Tensor) -> Tensor:
        """[crops, visible, channels, pixels] to [crops, prefix + visible, width]. `visible` has their numbers."""
        vit = self.encoder
        embedded = with_positions(vit, self.embed(vit, patches), visible)
        return vit.fc_norm(through_blocks(vit, embedded))

    def decode(self, latent: Tensor, order: Tensor) -> Tensor:
        """[crops, prefix + visible, width] to the masked patches' [crops, masked, pixels]."""
        summary = latent.mean(dim=1, keepdim=True) if self.encoder.cls_token is None else latent[:, :1]
        tokens = self.to_decoder(torch.cat([summary, latent[:, -self.visible_count :]], dim=1))
        mask_tokens = self.mask_token.expand(len(tokens), self.patch_count - self.visible_count, -1)
        tokens = torch.cat([tokens, mask_tokens], dim=1)  # [crops, 1 + patches, decoder width]

        # Attention ignores order, so the tokens stay shuffled, each with its own position. The summary's is 0.
        position_numbers = F.pad(order + 1, (1, 0))
        tokens = self.decoder[:-1](tokens + self.decoder_positions[0][position_numbers])

        # Only the masked tokens are read, so only they go through the last MLP.
        last: Any = self.decoder[-1]
        tokens = tokens + last.attn(last.norm1(tokens))
        masked = tokens[:, 1 + self.visible_count :]  # [crops, masked, decoder width]
        masked = masked + last.mlp(last.norm2(masked))
        return self.to_pixels(self.decoder_norm(masked))

    def validation_metrics(self, sums: dict[str, Any], crops: float) -> Json:
        """The variance of the masked pixels, which is the loss of always predicting their mean."""
        return {"val_loss_of_mean": sums["square"] / crops - (sums["target"] / crops) ** 2}

    @torch.no_grad()
    def save_picture(self, batch: Batch, folder: Path) -> None:
        crops = batch.views["crops"]
        order = batch.views["order"]
        predicted = self.predict(crops, order)[0].cpu()
        original = patchify(crops.cpu(), self.patch_size).flatten(2).float() / 127.5 - 1  # [crops, patches, pixels]
        hidden = (torch.arange(len(crops))[:, None], order[:, self.visible_count :].cpu())
        if self.settings.normalise_targets:
            # The model predicts each patch's pattern, so its level and contrast are borrowed.
            truth = original[hidden]
            predicted = predicted * truth.std(-1, keepdim=True) + truth.mean(-1, keepdim=True)

        masked = original.clone()
        masked[hidden] = torch.nan
        reconstructed = original.clone()
        reconstructed[hidden] = predicted
        rows = {"original": original, "masked": masked, "reconstructed": reconstructed}
        draw_rows({name: self._as_images(patches) for name, patches in rows.items()}, folder / "reconstructions.png")

    def _as_images(self, patches: Tensor) -> Array:
        """[crops, patches, pixels] from −1 to 1, to [crops, channels, 224, 224] from 0 to 1."""
        images = F.fold(patches.transpose(1, 2), TILE, self.patch_size, stride=self.patch_size)
        return (images.numpy() + 1) / 2
