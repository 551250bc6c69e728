"""A head's step on 25 × 768 bags, against a plain loop and torchmil's Trainer. One thread on each side."""

from collections.abc import Iterator
from contextlib import redirect_stdout
from io import StringIO

import numpy as np
import torch
from tensordict import TensorDict
from torch import Tensor
from torchmil.models import ABMIL
from torchmil.utils import Trainer as TorchmilTrainer

from benchmarks import plain
from benchmarks.machine import share_of_rate
from benchmarks.timing import Row, Setup, seconds
from benchmarks.trainers import WIDTH, train_in_order, trainer_for
from uwfmil.core.machine import resolve_device, reuse_freed_memory
from uwfmil.features.store import ArrayStore
from uwfmil.method import Method
from uwfmil.mil.examples import CachedFeatures
from uwfmil.mil.trainer import Trainer

BAGS = 1024


def _ours(setup: Setup, bags: Tensor, labels: np.ndarray, dropout: float) -> Trainer:
    store, hashes = ArrayStore(setup.scratch / "bags"), [f"{number:032}" for number in range(BAGS)]
    with store.writing() as keep:
        for sha256, bag in zip(hashes, bags.cpu().numpy(), strict=True):
            keep(sha256, {"mean": bag, "places": plain.PLACES.numpy()}, {})
    # The baselines' bags have their position embedding added beforehand too.
    method = Method.model_validate({"head": {"dropout": dropout, "position": 0}})
    return trainer_for(setup, method, CachedFeatures([[sha256] for sha256 in hashes], store, "mean"), labels)


def _torchmil_epoch(bags: Tensor, labels: Tensor) -> float:
    model = ABMIL((WIDTH,))
    batches = [TensorDict({"X": bag[None], "Y": label[None]}) for bag, label in zip(bags, labels, strict=True)]
    trainer = TorchmilTrainer(
        model.to(bags.device),
        torch.optim.Adam(model.parameters(), 1e-3),
        device=str(bags.device),
        disable_pbar=True,
        verbose=False,
    )
    with redirect_stdout(StringIO()):
        return seconds(lambda: trainer.train(1, batches, val_dataloader=batches[:2]))


def _gap(setup: Setup, bags: Tensor, labels: Tensor) -> float:
    """Between the outputs after 128 steps from the same start, without dropout's randomness."""
    torch.manual_seed(0)
    theirs = plain.PlainHead(WIDTH, 1, dropout=0).to(bags.device)
    plain.train_epoch(theirs, torch.optim.Adam(theirs.parameters(), 1e-3), bags, labels, list(range(128)))
    ours = _ours(setup, bags, labels.cpu().numpy(), 0)
    train_in_order(ours, 128)
    outputs = ours.model.head(bags[-16:], torch.ones(16, 25, dtype=torch.bool, device=bags.device)).outputs
    return (outputs - torch.stack([theirs(bag) for bag in bags[-16:]])).abs().max().item()


def measure(setup: Setup) -> Iterator[Row]:
    torch.set_num_threads(1)
    torch.manual_seed(0)
    device, each = resolve_device(setup.device), 1000 / BAGS
    bags, labels = torch.randn(BAGS, 25, WIDTH).to(device), torch.randint(2, (BAGS,)).to(device)
    head = plain.PlainHead(WIDTH, 1).to(device)
    optimiser = torch.optim.Adam(head.parameters(), 1e-3)
    loop = seconds(lambda: plain.train_epoch(head, optimiser, bags, labels, list(range(BAGS))))
    library = _torchmil_epoch(bags, labels)
    reuse_freed_memory()
    torch.set_flush_denormal(True)
    trainer = _ours(setup, bags, labels.cpu().numpy(), 0.3)
    ours, gap = seconds(lambda: train_in_order(trainer, BAGS)), _gap(setup, bags, labels)
    share = share_of_rate(
        BAGS * 4 * 25 * (1 if device.type == "cuda" else 0.7) * WIDTH * 128, ours, device, torch.float32
    )
    yield Row(
        "Head step, against a plain loop",
        ours * each,
        "ms",
        loop * each,
        f"outputs {gap:.0e} apart; {share}",
        gap < 1e-2,
    )
    yield Row(
        "Head step, against torchmil", ours * each, "ms", library * each, "its ABMIL has no dropout or layer norm"
    )
