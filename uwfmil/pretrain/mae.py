"""The one-channel masked autoencoder (He et al. 2022), around a plain timm ViT."""

from typing import Any, NamedTuple

import timm
import torch
from timm.models.vision_transformer import Block, VisionTransformer
from torch import Tensor, nn
from torch.nn import functional as F

from uwfmil.core.errors import InputError
from uwfmil.encoders.positions import grid_embedding
from uwfmil.encoders.sources.registry import load_network
from uwfmil.encoders.weights import TILE, Weights


class Size(NamedTuple):
    architecture: str
    changes: dict[str, int]
    decoder_width: int
    decoder_depth: int


SIZES = {
    "tiny": Size("vit_tiny_patch16_224", {"embed_dim": 96, "depth": 4}, 64, 1),
    "small": Size("vit_small_patch16_224", {}, 512, 8),
    "base": Size("vit_base_patch16_224", {}, 512, 8),
    "large": Size("vit_large_patch16_224", {}, 512, 8),
}


def build_mae(model: str, init: Weights | None, normalise_targets: bool) -> tuple["MaskedAutoencoder", dict[str, Any]]:
    """Also returns how to create its encoder again with timm."""
    size = SIZES[model]
    recipe: dict[str, Any] = {
        "architecture": init.architecture.partition(".")[0] if init else size.architecture,
        "arguments": {"in_chans": 1, "num_classes": 0, **({"img_size": TILE} if init else size.changes)},
    }
    encoder = timm.create_model(recipe["architecture"], **recipe["arguments"])
    _require_plain_vit(encoder, recipe["architecture"])
    mae = MaskedAutoencoder(encoder, size.decoder_width, size.decoder_depth, normalise_targets)
    if init:
        published = load_network(init).module.state_dict()
        state = {name: value for name, value in published.items() if not name.startswith("head.")}
        # The sum over colours answers a grey image exactly as the original answers it three times over.
        state["patch_embed.proj.weight"] = state["patch_embed.proj.weight"].sum(dim=1, keepdim=True)
        encoder.load_state_dict(state)
    return mae, recipe


def _require_plain_vit(model: Any, name: str) -> None:
    plain = type(model) is VisionTransformer and model.global_pool == "token" and model.pos_embed is not None
    if not (
        plain and isinstance(getattr(model.patch_embed, "proj", None), nn.Conv2d) and hasattr(model.patch_embed, "norm")
    ):
        raise InputError(
            f"{name} is not a plain ViT with a CLS token; --init takes one like timm:vit_small_patch16_224.dino."
        )


def _take(tokens: Tensor, index: Tensor) -> Tensor:
    return tokens.gather(1, index[..., None].expand(-1, -1, tokens.shape[-1]))


class MaskedAutoencoder(nn.Module):
    def __init__(self, encoder: Any, width: int, depth: int, normalise_targets: bool) -> None:
        super().__init__()
        self.encoder, self.normalise_targets = encoder, normalise_targets
        self.patch = encoder.patch_embed.patch_size[0]
        side = TILE // self.patch
        self.patches = side * side
        self.to_decoder = nn.Linear(encoder.embed_dim, width)
        self.mask_token = nn.Parameter(torch.randn(1, 1, width) * 0.02)
        # Not a buffer, which DDP would broadcast at every step.
        self.decoder_positions = nn.Parameter(grid_embedding(side, width), requires_grad=False)
        self.decoder = nn.Sequential(*[Block(width, width // 32, qkv_bias=True) for _ in range(depth)])
        self.decoder_norm = nn.LayerNorm(width)
        self.to_pixels = nn.Linear(width, self.patch**2)
        self._initialise(side)

    @torch.no_grad()
    def _initialise(self, side: int) -> None:
        for module in self.modules():
            if isinstance(module, nn.Linear | nn.Conv2d):
                nn.init.xavier_uniform_(module.weight.view(len(module.weight), -1))
                if module.bias is not None:
                    module.bias.zero_()
        nn.init.normal_(self.encoder.cls_token, std=0.02)
        positions = self.encoder.pos_embed.requires_grad_(False).zero_()
        positions[:, -self.patches :] = grid_embedding(side, self.encoder.embed_dim)[:, 1:]

    def suit_attention_to(self, device: torch.device, precision: str) -> None:
        """Fused attention is the faster everywhere but in bf16 on a CPU, where its backward pass is slow."""
        self.fuse_attention(not (device.type == "cpu" and precision == "bf16"))

    def fuse_attention(self, fused: bool) -> None:
        for block in (*self.encoder.blocks, *self.decoder):
            block.attn.fused_attn = fused

    def patchify(self, crops: Tensor) -> Tensor:
        """[crops, 224, 224] to [crops, patches, pixels]."""
        return crops.unfold(1, self.patch, self.patch).unfold(2, self.patch, self.patch).flatten(3).flatten(1, 2)

    def encode(self, pixels: Tensor, visible: Tensor) -> Tensor:
        """Embeds the visible patches alone: [crops, visible, pixels] to [crops, prefix + visible, width]."""
        vit = self.encoder
        x = F.linear(pixels, vit.patch_embed.proj.weight.flatten(1), vit.patch_embed.proj.bias)
        x = vit.patch_embed.norm(x) + vit.pos_embed[0, -self.patches :][visible]
        prefix = torch.cat([token for token in (vit.cls_token, vit.reg_token) if token is not None], dim=1)
        if not vit.no_embed_class:
            prefix = prefix + vit.pos_embed[:, : -self.patches]
        return vit.norm(vit.blocks(vit.norm_pre(torch.cat([prefix.expand(len(x), -1, -1), x], dim=1))))

    def decode(self, latent: Tensor, order: Tensor, shown: int) -> Tensor:
        """The masked patches' pixels. Attention ignores order, so the tokens stay shuffled and carry their places."""
        x = self.to_decoder(torch.cat([latent[:, :1], latent[:, -shown:]], dim=1))
        x = torch.cat([x, self.mask_token.expand(len(x), self.patches - shown, -1)], dim=1)
        x = x + self.decoder_positions[0][F.pad(order + 1, (1, 0))]
        x = self.decoder[:-1](x)
        # Only the masked tokens' outputs are used, so only they go through the last MLP.
        last: Any = self.decoder[-1]
        x = (x + last.attn(last.norm1(x)))[:, 1 + shown :]
        return self.to_pixels(self.decoder_norm(x + last.mlp(last.norm2(x))))

    def predict(self, crops: Tensor, order: Tensor, shown: int) -> tuple[Tensor, Tensor]:
        """The masked patches as predicted, and their targets. The first `shown` of each `order` are visible."""
        patches = _take(self.patchify(crops), order).float() / 127.5 - 1
        latent = self.encode(patches[:, :shown], order[:, :shown])
        target = patches[:, shown:]
        if self.normalise_targets:
            target = F.layer_norm(target, target.shape[-1:], eps=1e-6)
        return self.decode(latent, order, shown).float(), target

    def forward(self, crops: Tensor, order: Tensor, shown: int) -> Tensor:
        """Each crop's mean squared error on its masked patches."""
        predicted, target = self.predict(crops, order, shown)
        return (predicted - target).square().mean(dim=(1, 2))
