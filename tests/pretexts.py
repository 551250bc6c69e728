"""Small starts, batches and trainers for the tests of pretraining."""

import json
from pathlib import Path

import numpy as np
import pytest
import timm
import torch
from safetensors.torch import save_file
from support import noise, pinned

from uwfmil.core.arrays import read_arrays
from uwfmil.core.stop import Stop
from uwfmil.pretrain.loop.trainer import Pretrainer
from uwfmil.pretrain.methods.pretext import Batch, build_pretext
from uwfmil.pretrain.ranks import Ranks
from uwfmil.pretrain.settings import Pretraining
from uwfmil.shards.index import read_index
from uwfmil.workflows.pretrain.step import PretrainStep

CPU = torch.device("cpu")
TINY = {"model": "tiny", "prototypes": 64, "local_views": 2, "lora_rank": 4, "workers": 0}


def tiny(**settings):
    return Pretraining(**TINY | settings)


def tiny_pretext(start=None, channels=1, **settings):
    torch.manual_seed(0)
    return build_pretext(tiny(init=start and start.name, **settings), start, channels)


def shaken(module, by=0.05):
    """New models have zero biases, unit norms and faint layer scales, under which a misplaced weight would not show."""
    generator = torch.Generator().manual_seed(0)
    for parameter in module.parameters():
        parameter.data += by * torch.randn(parameter.shape, generator=generator)
    return module


def timm_start(name, monkeypatch, **arguments):
    """A published architecture, cut down."""
    create = timm.create_model
    small = {"depth": 2, "embed_dim": 48, "num_heads": 3, **arguments}
    monkeypatch.setattr(timm, "create_model", lambda a, **k: create(a, **small | k) if a == name else create(a, **k))
    save_file(shaken(timm.create_model(name)).state_dict(), "start.safetensors")
    return pinned(f"timm:{name}", "start.safetensors")


def batch_of(pretext, images=2, seed=0):
    rng = np.random.default_rng(seed)
    canvases = noise(images, pretext.channels, 300, 300, seed=seed) | 16
    rows = [views for pixels in canvases for views in pretext.draw_views(pixels, rng)]
    views = {name: torch.from_numpy(np.stack([row[name] for row in rows])) for name in rows[0]}
    return Batch(views, torch.ones(len(rows)), torch.arange(len(rows)), len(rows), len(rows))


def trainer_for(shards, settings, folder="out", start=None, stop=None, probe=None, teacher=None):
    ranks = Ranks(settings, "cpu", 1, Path(folder))
    return Pretrainer(Path(folder), read_index(shards), settings, start, ranks, stop or Stop(), probe, teacher)


def distilling(shards, student, teacher):
    """A command that saves after each of its 16 steps."""
    command = ("pretrain", "--shards", shards, "--method=distil", "--init", student, "--teacher", teacher)
    return (*command, "--epochs=2", "--batch-size=6", "--set=crops=2", "--set=checkpoint_seconds=0", "--device=cpu")


@pytest.fixture
def in_this_process(monkeypatch):
    """Runs a one-rank `pretrain` here, which saves the seconds that a new process takes to import torch."""
    monkeypatch.setattr(PretrainStep, "default_needs", PretrainStep.default_needs._replace(runs_in="main"))


def metrics(folder):
    return [json.loads(line) for line in Path(folder, "metrics.jsonl").read_text().splitlines()]


def history(folder):
    """Without the speeds, which are never the same twice."""
    timings = ("images_per_second", "data_wait")
    return [[value or 0 for name, value in line.items() if name not in timings] for line in metrics(folder)]


def assert_same_run(one, other):
    assert history(one) == history(other)
    assert Path(one, "encoder.safetensors").read_bytes() == Path(other, "encoder.safetensors").read_bytes()
    ours, theirs = (read_arrays(Path(run, "checkpoint.safetensors"), kind="checkpoint")[0] for run in (one, other))
    assert all(ours[name].tobytes() == theirs[name].tobytes() for name in theirs)


def progress(folder="out"):
    path = Path(folder, "checkpoint.safetensors")
    found = read_arrays(path, (), "checkpoint")[1]["progress"] if path.exists() else {"epoch": 0, "step": 0}
    return found["epoch"], found["step"]
