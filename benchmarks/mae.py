"""A pretraining step of the paper's ViT-S, against lightly's MAE on timm with the same weights and precision."""

import copy
import os
from collections.abc import Iterator

import torch
from torch import Tensor, nn

from benchmarks.machine import share_of_rate
from benchmarks.timing import Row, Setup, seconds
from uwfmil.core.machine import resolve_device, resolve_precision, reuse_freed_memory
from uwfmil.encoders.encoder import DTYPES
from uwfmil.pretrain.loop.step import make_optimiser
from uwfmil.pretrain.methods.mae import MaskedAutoencoder
from uwfmil.pretrain.methods.pretext import Batch, Sums, build_pretext
from uwfmil.pretrain.settings import Pretraining

os.environ["LIGHTLY_DID_VERSION_CHECK"] = "True"  # or some versions call home on import
from lightly.models import utils
from lightly.models.modules import MAEDecoderTIMM, MaskedVisionTransformerTIMM

SHOWN = 49
MACS = 12 * 50 * (12 * 384**2 + 2 * 50 * 384) + 8 * 197 * (12 * 512**2 + 2 * 197 * 512)  # a crop, forward


class Lightly(nn.Module):
    def __init__(self, ours: MaskedAutoencoder) -> None:
        super().__init__()
        self.backbone = MaskedVisionTransformerTIMM(
            copy.deepcopy(ours.encoder), weight_initialization="skip", pos_embed_initialization="skip"
        )
        self.decoder = MAEDecoderTIMM(196, 16, in_chans=1, embed_dim=384)
        for mine, theirs in {
            "to_decoder": "embed",
            "decoder": "blocks",
            "decoder_norm": "norm",
            "to_pixels": "pred",
        }.items():
            getattr(self.decoder, f"decoder_{theirs}").load_state_dict(getattr(ours, mine).state_dict())
        self.decoder.mask_token.data.copy_(ours.mask_token)
        self.decoder.decoder_pos_embed.data.copy_(ours.decoder_positions)

    def forward(self, batch: Batch) -> Sums:
        images, order, shown = batch.views["crops"] / 127.5 - 1, batch.views["order"], SHOWN
        kept, masked = nn.functional.pad(order[:, :shown] + 1, (1, 0)), order[:, shown:] + 1
        encoded = self.decoder.embed(self.backbone.encode(images, idx_keep=kept))
        tokens = utils.repeat_token(self.decoder.mask_token, (len(images), 197))
        decoded = self.decoder.decode(utils.set_at_index(tokens, kept, encoded.type_as(tokens)))
        predicted = self.decoder.predict(utils.get_at_index(decoded, masked))
        target = utils.get_at_index(utils.patchify(images, 16), masked - 1)
        return {"loss": nn.functional.mse_loss(predicted, target) * batch.size}


def measure(setup: Setup) -> Iterator[Row]:
    device = resolve_device(setup.device)
    size, dtype = 512 if device.type == "cuda" else 16, DTYPES[resolve_precision("auto", device)]
    crops = torch.randint(256, (size, 1, 224, 224), dtype=torch.uint8, device=device)
    order = torch.rand(size, 196, device=device).argsort(dim=1)
    batch = Batch({"crops": crops, "order": order}, torch.ones(size, device=device), torch.arange(size), size)
    ours = build_pretext(Pretraining(model="small"), None, channels=1)
    assert isinstance(ours, MaskedAutoencoder)
    theirs = Lightly(ours).to(device)

    def step(model: nn.Module, optimiser: torch.optim.Optimizer) -> Tensor:
        with torch.autocast(device.type, dtype, enabled=dtype != torch.float32):
            loss = model(batch)["loss"] / size
        loss.backward()
        optimiser.step()
        optimiser.zero_grad()
        return loss.detach()

    plain = torch.optim.AdamW(theirs.parameters(), 1e-5, betas=(0.9, 0.95), weight_decay=0.05)
    first, baseline = step(theirs, plain), seconds(lambda: step(theirs, plain), 5)
    reuse_freed_memory()
    ours.suit_attention_to(device, resolve_precision("auto", device))
    fused = make_optimiser(ours.to(device))
    gap, elapsed = abs(step(ours, fused) / first - 1).item(), seconds(lambda: step(ours, fused), 5)
    check = f"losses {gap:.0e} apart; {share_of_rate(6 * MACS * size, elapsed, device, dtype)}"
    yield Row(
        f"MAE step, a crop (batch {size})", 1000 * elapsed / size, "ms", 1000 * baseline / size, check, gap < 0.01
    )
