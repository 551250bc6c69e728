"""Training a whole encoder as `--recipe tuned` does, against the plain timm script, and what its feed costs."""

import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch
from PIL import Image
from torchvision.transforms.functional import normalize

from benchmarks import plain_tuned
from benchmarks.timing import Row, Setup
from benchmarks.turns import in_turns
from uwfmil.core.iterables import chunks
from uwfmil.core.machine import cores, resolve_device, resolve_precision
from uwfmil.core.stop import Stop
from uwfmil.encoders.loading import load_encoder
from uwfmil.encoders.pinning import pin
from uwfmil.encoders.sources.registry import parse_encoder
from uwfmil.features.prepare import inspect_image
from uwfmil.features.store import ArrayStore
from uwfmil.method import TUNED_CANVAS, Method
from uwfmil.mil.examples import Pixels
from uwfmil.mil.model import MilModel
from uwfmil.mil.problem import Checkpointing, Part, Problem
from uwfmil.mil.trainer import Trainer
from uwfmil.targets.graded import Graded
from uwfmil.workflows.sweep.layers import method_of
from uwfmil.workflows.sweep.settings import Study, Variant

NETWORKS = {"ResNet-18": ("resnet18.a1_in1k", 256), "ViT-Tiny": ("vit_tiny_patch16_224.augreg_in21k_ft_in1k", 224)}
STEPS = {"cpu": 1, "cuda": 50}  # in a turn
ROUNDS = 5
GRADES = ["0", "1", "2"]


def measure(setup: Setup) -> Iterator[Row]:
    device = resolve_device(setup.device)
    paths = _small_copies(setup)
    for title, (network, size) in NETWORKS.items():
        yield _training(title, network, size, paths, device, setup.scratch)
    yield _feed(paths, setup.scratch)


def _training(title: str, network: str, size: int, paths: list[Path], device: torch.device, scratch: Path) -> Row:
    """Both sides have the same precision. They share a process, so the plain script keeps freed memory too."""
    precision = resolve_precision("auto", device)
    count = plain_tuned.BATCH * STEPS[device.type]
    table = pd.DataFrame({"image": np.resize(np.array(paths), count), "label": np.arange(count) % len(GRADES)})
    workers = cores() if device.type == "cuda" else 0
    flags = f"--network={network} --size={size} --precision={precision} --device={device.type} --workers={workers}"
    theirs = plain_tuned.Script(table, plain_tuned.parser().parse_args(["unused", "unused", *flags.split()]))
    ours = _trainer(
        network, _pixels(list(table.image), _method(size), device, scratch), table.label.to_numpy(), scratch
    )
    agreement = _agreement(ours, theirs.model)

    their_seconds, our_seconds = in_turns([theirs.train_epoch, ours.train_epoch], ROUNDS)
    name = f"Tuning a whole {title} at {size} px in {precision}, an image"
    check = f"features' cosine {agreement:.4f}"
    return Row(name, 1000 * our_seconds / count, "ms", 1000 * their_seconds / count, check, agreement >= 0.997)


@torch.no_grad()
def _agreement(ours: Trainer, theirs: Any) -> float:
    """The cosine of the two sides' features, in training mode and before any step."""
    assert ours.whole_encoder
    tiles = torch.cat([bag.tiles for bag in ours.bags.read(range(4))]).to(ours.model.device)
    config = theirs.pretrained_cfg
    x = normalize(tiles / 255, config["mean"], config["std"])
    expected = theirs.train().forward_head(theirs.forward_features(x), pre_logits=True)
    with ours.model.in_training():
        return torch.cosine_similarity(ours.whole_encoder(tiles), expected).mean().item()


def _feed(paths: list[Path], scratch: Path) -> Row:
    """The CPU time that a GPU's host spends on an image. Ours reads bytes and joins them; theirs also augments."""
    method = _method(TUNED_CANVAS)
    method = method.model_copy(update={"finetune": method.finetune.model_copy(update={"augment": "none"})})
    ours = _pixels(paths, method, torch.device("cpu"), scratch)
    table = pd.DataFrame({"image": paths, "label": 0})
    theirs = plain_tuned.Photographs(table, TUNED_CANVAS, torch.nn.Identity(), augment=True)
    rows = np.resize(np.arange(len(paths)), 4 * plain_tuned.BATCH)

    start = time.process_time()
    for batch in chunks(rows, plain_tuned.BATCH):
        torch.stack([theirs[int(row)][0] for row in batch])
    between = time.process_time()
    for bags in chunks(ours.read(rows), plain_tuned.BATCH):
        ours.augmented(bags, np.random.default_rng(0))
    end = time.process_time()
    name = f"Feeding a GPU an image of {TUNED_CANVAS} px, in CPU time"
    return Row(name, 1000 * (end - between) / len(rows), "ms", 1000 * (between - start) / len(rows))


def _small_copies(setup: Setup) -> list[Path]:
    """Both sides decode an image once, before they are timed, so large files would only make the wait longer."""
    paths = []
    for source in setup.images()[:4]:
        image = Image.open(source)
        image.thumbnail((TUNED_CANVAS, TUNED_CANVAS))
        paths.append(setup.scratch / source.name)
        image.save(paths[-1])
    return paths


def _method(size: int) -> Method:
    study = Study.model_validate({"sweep": {"recipe": "tuned"}, "images": {"size": size}})
    return method_of(study, Variant(), "benchmark")


def _pixels(paths: list[Path], method: Method, device: torch.device, scratch: Path) -> Pixels:
    store = ArrayStore(scratch / f"prepared-{method.images.size}")
    with store.writing() as keep:
        hash_of = {path: inspect_image(str(path), method.images, None, keep).facts["sha256"] for path in set(paths)}
    return Pixels([[hash_of[path]] for path in paths], store, method, device)


def _trainer(network: str, bags: Pixels, labels: np.ndarray, scratch: Path) -> Trainer:
    method = bags.method
    weights = pin(parse_encoder(f"timm:{network}", scratch))
    encoder = load_encoder(weights, bags.device, resolve_precision("auto", bags.device), method.encoder_use)
    width = encoder(next(bags.read([0])).tiles)[encoder.pooling].shape[-1]
    rows = np.arange(len(labels))
    problem = Problem(method, Graded(GRADES), Part(rows, labels), Part(rows[:0], labels[:0]), rows, seed=0)
    model = MilModel.untrained(method, problem.target, width, encoder, bags.device)
    return Trainer(model, bags, problem, Checkpointing(scratch / "checkpoint", float("inf"), Stop()))
