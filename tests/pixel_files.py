"""Tiny networks and generated canvases, and the means to tune the one on the other."""

from pathlib import Path

import numpy as np
import timm
import torch
from safetensors.torch import save_file
from support import pinned, target

from uwfmil.core.stop import Stop
from uwfmil.encoders.loading import load_encoder
from uwfmil.features.store import ArrayStore
from uwfmil.mil.examples import Pixels
from uwfmil.mil.model import MilModel
from uwfmil.mil.problem import Checkpointing, Part, Problem
from uwfmil.mil.trainer import Trainer
from uwfmil.workflows.sweep.layers import method_of
from uwfmil.workflows.sweep.settings import Study, Variant

CNN, VIT = "test_resnet", "test_vit"
SIZE, TRAIN, VAL = 32, 80, 12  # two windows an epoch


def tuned_method(**sections):
    study = Study.model_validate({"sweep": {"recipe": "tuned"}, "images": {"size": SIZE}, **sections})
    return method_of(study, Variant(), "test")


def generated(architecture, folder=Path()):
    """Its weights, and a timm model that has them."""
    torch.manual_seed(0)
    model = timm.create_model(architecture)
    for module in model.modules():
        if isinstance(module, torch.nn.BatchNorm2d):
            torch.nn.init.ones_(module.weight)  # timm starts each block switched off
    path = folder / f"{architecture}.safetensors"
    if not path.exists():
        save_file(model.state_dict(), path)
    return pinned(f"timm:{architecture}", path.absolute()), model


def write_canvases():
    """The higher an image's grade, the redder it is."""
    rng, store = np.random.default_rng(0), ArrayStore(Path("prepared"))
    labels = np.arange(TRAIN + VAL) % 3
    hashes = [f"{number:032}" for number in range(len(labels))]
    with store.writing() as keep:
        for sha256, label in zip(hashes, labels, strict=True):
            pixels = rng.integers(0, 120, (3, SIZE, SIZE), dtype=np.uint8)
            pixels[0] += np.uint8(60 * label)
            keep(sha256, {"pixels": pixels}, {})
    return [[sha256] for sha256 in hashes], store, labels


def whole_trainer(weights, stop=None, device="cpu", precision="fp32", **sections):
    method, device = tuned_method(**sections), torch.device(device)
    hashes, store, labels = write_canvases()
    train, val = (Part(rows, labels[rows]) for rows in (np.arange(TRAIN), TRAIN + np.arange(VAL)))
    problem = Problem(method, target("graded", 3), train, val, np.arange(len(labels)), 0)
    encoder = load_encoder(weights, device, precision, method.encoder_use)
    width = encoder(torch.zeros(1, 3, SIZE, SIZE, dtype=torch.uint8))[encoder.pooling].shape[-1]
    torch.manual_seed(0)
    model = MilModel.untrained(method, problem.target, width, encoder, device)
    checkpointing = Checkpointing(Path("checkpoint"), 1e9, stop or Stop())
    return Trainer(model, Pixels(hashes, store, method, device), problem, checkpointing)


def state_of(trainer):
    return [tensor.detach().cpu().clone() for tensor in trainer.state]
