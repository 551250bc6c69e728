"""An epoch of fine-tuning ViT-B's last block, against running the whole network each step."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from benchmarks import plain
from benchmarks.machine import share_of_rate
from benchmarks.timing import Row, Setup, seconds
from benchmarks.trainers import train_in_order, trainer_for
from benchmarks.weights import plain_timm, vit_b
from uwfmil.core.machine import resolve_device, resolve_precision, reuse_freed_memory
from uwfmil.core.stop import Stop
from uwfmil.encoders.encoder import Encoder
from uwfmil.encoders.positions import sine_cosine
from uwfmil.features.encode import encode_to_store, read_bag
from uwfmil.features.prepare import inspect_image
from uwfmil.features.store import ArrayStore
from uwfmil.imaging.settings import Images, Tiles
from uwfmil.method import Method
from uwfmil.mil.examples import CachedTokens

BLOCK_MACS = 17.5e9 / 12


class _Whole(nn.Module):
    def __init__(self, vit: nn.Module) -> None:
        super().__init__()
        self.vit, self.head = vit, plain.PlainHead(768, 1, dropout=0)

    def forward(self, tiles: Tensor) -> Tensor:
        return self.head(self.vit(tiles) + sine_cosine(plain.PLACES.to(tiles.device), 768))


def measure(setup: Setup) -> Iterator[Row]:
    device, weights = resolve_device(setup.device), vit_b(setup.scratch)
    paths = setup.images()[:: 1 if device.type == "cuda" else 6]
    tiles, labels = (
        torch.stack([plain.bag_of(plain.prepare(path)) for path in paths]).to(device),
        np.arange(len(paths)) % 2,
    )
    vit: Any = plain_timm(weights, device)
    torch.manual_seed(0)
    whole = _Whole(vit).to(device)
    groups = [
        {"params": whole.head.parameters()},
        {"params": vit.blocks[-1].requires_grad_(True).parameters(), "lr": 5e-5},
    ]
    optimiser = torch.optim.Adam(groups, 1e-3)
    theirs = seconds(
        lambda: plain.train_epoch(
            whole, optimiser, tiles, torch.from_numpy(labels).to(device), list(range(len(paths)))
        ),
        2,
    )

    reuse_freed_memory()
    encoder = Encoder(weights, device, resolve_precision("auto", device), "paper", blocks=1)
    prepared, store = ArrayStore(setup.scratch / "prepared"), ArrayStore(setup.scratch / "tokens")
    with prepared.writing() as keep:
        hashes = [inspect_image(str(path), Images(fast_decode=False), None, keep).facts["sha256"] for path in paths]
    encode_to_store(encoder, prepared, store, hashes, Tiles(), Stop())
    method = Method.model_validate({"head": {"dropout": 0}, "encode": {"pooling": "cls"}, "finetune": {"blocks": 1}})
    trainer = trainer_for(setup, method, CachedTokens([[sha256] for sha256 in hashes], store), labels, encoder)
    ours = seconds(lambda: train_in_order(trainer, len(paths)), 2)
    assert trainer.model.tail is not None
    with torch.no_grad():
        tuned = trainer.model.tail(read_bag(store, hashes[0], "tokens")[0].to(device))
        agreement = torch.cosine_similarity(tuned, vit(tiles[0])).mean().item()
    share = share_of_rate(6 * BLOCK_MACS * 25 * len(paths), ours, device, encoder.dtype)
    check = f"tuned features' cosine {agreement:.4f}; {share}"
    yield Row("Fine-tuning step, ViT-B", ours / len(paths), "s", theirs / len(paths), check, agreement >= 0.997)
