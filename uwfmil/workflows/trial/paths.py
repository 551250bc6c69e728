"""Each fast path beside its plain form, on generated weights and inputs, so that it needs no network or data."""

import tempfile
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
import timm
import torch
from accelerate.state import AcceleratorState
from safetensors.torch import save_file

from uwfmil.core.errors import first_line
from uwfmil.core.files import Json
from uwfmil.core.machine import cores, resolve_device, resolve_precision
from uwfmil.core.messages import Finding
from uwfmil.core.stop import Stop
from uwfmil.core.version import code_version
from uwfmil.encoders.encoder import Encoder
from uwfmil.encoders.pinning import pin
from uwfmil.encoders.sources.registry import parse_encoder
from uwfmil.encoders.weights import Weights
from uwfmil.features.encode import encode_bags
from uwfmil.features.store import ArrayStore
from uwfmil.imaging.settings import Tiles
from uwfmil.imaging.tiles import cut
from uwfmil.method import Method
from uwfmil.mil.examples import BagSource, CachedFeatures, CachedTokens
from uwfmil.mil.fast_head.trainer import FastHeadTrainer
from uwfmil.mil.model import MilModel
from uwfmil.mil.problem import Checkpointing, Part, Problem
from uwfmil.mil.trainer import WINDOW, Trainer
from uwfmil.pretrain.loop.step import Stepper, make_optimiser
from uwfmil.pretrain.methods.pretext import build_pretext
from uwfmil.pretrain.methods.registry import METHODS_FROM_SCRATCH
from uwfmil.pretrain.ranks import Ranks
from uwfmil.pretrain.schedule import Schedule
from uwfmil.pretrain.settings import Pretraining
from uwfmil.targets.binary import Binary

MAX_DIFFERENCE = 0.05  # as a share of the length of the plain form's answer. That is a cosine of 0.999
FEATURE_WIDTH = 768


class TrialSize(NamedTuple):
    """How large the trial's networks and inputs are."""

    vit: str
    cnn: str
    image_size: int
    images: int  # that the fast path encodes at a time
    pretraining: Json  # settings
    seconds: float  # that each form is timed for


SCALES = {
    "cuda": TrialSize("vit_base_patch16_224", "resnet50", image_size=1024, images=40, pretraining={}, seconds=2),
    "cpu": TrialSize(
        "vit_tiny_patch16_224",
        "resnet10t",
        image_size=420,
        images=1,
        pretraining={"model": "tiny", "batch_size": 2, "prototypes": 64},
        seconds=0,
    ),
}


class Measurement(NamedTuple):
    """What one form of a path, fast or plain, gave."""

    answer: torch.Tensor
    rate: float  # items a second
    graph_refused: bool = False  # its CUDA graph failed, so it ran the plain form after all


class Trial:
    """The paths to try. Each public method runs one, in its fast or its plain form, on the same inputs."""

    def __init__(self, device: torch.device, scratch: Path) -> None:
        self.device = device
        self.scratch = scratch
        self.scale = SCALES[device.type]
        side = self.scale.image_size
        pixels = np.random.default_rng(0).integers(256, size=(1, side, side), dtype=np.uint8)
        self.tiles, self.layout = cut(pixels, Tiles())

    def _timed(self, work: Callable[[], torch.Tensor], items: int) -> Measurement:
        """The answer of the first call, which also warms up, and the rate of the calls after it."""
        answer = work().detach().float().cpu()
        start_time = time.perf_counter()
        calls = 0
        while calls == 0 or time.perf_counter() - start_time < self.scale.seconds:
            latest = work()
            calls += 1
        latest.cpu()  # waits for the device
        return Measurement(answer, calls * items / (time.perf_counter() - start_time))

    def _weights(self, architecture: str) -> Weights:
        path = self.scratch / f"{architecture}.safetensors"
        if not path.exists():
            torch.manual_seed(0)
            save_file(timm.create_model(architecture).state_dict(), path)
        weights = parse_encoder(f"timm:{architecture}", self.scratch)
        return pin(weights.model_copy(update={"path": str(path)}))

    def _encoder(self, architecture: str, fast: bool, blocks: int = 0) -> Encoder:
        precision = resolve_precision("auto", self.device) if fast else "fp32"
        return Encoder(self._weights(architecture), self.device, precision, "paper", blocks)

    def encoding(self, architecture: str, fast: bool) -> Measurement:
        encoder = self._encoder(architecture, fast)
        if not fast:
            tiles = torch.from_numpy(np.stack(self.tiles))  # [tiles, channels, height, width]
            return self._timed(lambda: encoder(tiles)["mean"], len(tiles))
        bags = [(self.tiles, self.layout)] * self.scale.images

        def features_of_last_bag() -> torch.Tensor:
            encoded = list(encode_bags(encoder, bags))
            return encoded[-1][0]["mean"]  # [tiles, width]

        return self._timed(features_of_last_bag, len(bags) * len(self.tiles))

    def _stored_bags(self, name: str, kind: str, bags: np.ndarray) -> tuple[list[list[str]], ArrayStore]:
        """Puts the bags in a store. Returns each example's image hashes, and the store."""
        store = ArrayStore(self.scratch / name)
        hashes = [f"{number:032}" for number in range(len(bags))]
        with store.writing() as keep:
            for sha256, bag in zip(hashes, bags, strict=True):
                keep(sha256, {kind: bag, "places": self.layout.positions}, {})
        return [[sha256] for sha256 in hashes], store

    def _trainer(self, kind: type[Trainer], bags: BagSource, encoder: Encoder | None = None) -> Trainer:
        """One that trains on all the bags, whose labels alternate."""
        finetune = {"blocks": 1 if encoder else 0, "learning_rate": 1e-6}
        method = Method.model_validate({"head": {"learning_rate": 1e-4}, "finetune": finetune})
        rows = np.arange(len(bags.hashes))
        problem = Problem(method, Binary(["0", "1"]), Part(rows, rows % 2), Part(rows[:0], rows[:0]), rows, seed=0)
        width = next(bags.read([0])).tiles.shape[-1]
        torch.manual_seed(0)
        model = MilModel.untrained(method, problem.target, width, encoder, self.device)
        return kind(model, bags, problem, Checkpointing(self.scratch / "unused", float("inf"), Stop()))

    def _training(self, trainer: Trainer) -> Measurement:
        rows, labels = trainer.problem.train
        return self._timed(lambda: trainer.train_window(rows, labels, np.random.default_rng(0)), len(rows))

    def head(self, fast: bool) -> Measurement:
        features = np.random.default_rng(0).normal(size=(WINDOW, len(self.tiles), FEATURE_WIDTH)).astype(np.float32)
        bags = CachedFeatures(*self._stored_bags(f"features-{fast}", "mean", features), "mean")
        trainer = self._trainer(FastHeadTrainer if fast else Trainer, bags)
        measurement = self._training(trainer)
        if isinstance(trainer, FastHeadTrainer) and trainer.replayer:
            return measurement._replace(graph_refused=not trainer.replayer.trusted)
        return measurement

    def tuning(self, fast: bool) -> Measurement:
        encoder = self._encoder(self.scale.vit, fast, blocks=1)
        tokens = encoder(torch.from_numpy(np.stack(self.tiles)))["tokens"].float().cpu().numpy()
        bags = CachedTokens(*self._stored_bags(f"tokens-{fast}", "tokens", np.stack([tokens, tokens])))
        return self._training(self._trainer(Trainer, bags, encoder))

    def pretraining(self, method: str, fast: bool) -> Measurement:
        values = {"method": method, "cuda_graph": fast, "learning_rate": 1e-4, "warmup_epochs": 0}
        settings = Pretraining.model_validate(values | self.scale.pretraining)
        crops = min(settings.batch_size, settings.micro_batch)
        AcceleratorState._reset_state(reset_partial_state=True)  # the trainer's was in another precision
        ranks = Ranks(settings, self.device.type, 1, self.scratch)
        torch.manual_seed(0)
        pretext = build_pretext(settings, None, 1).to(ranks.device)
        batch = pretext.random_batch(crops, 2, ranks.device)
        with torch.no_grad():
            in_fp32 = pretext(batch)["loss"]
        stepper = Stepper(pretext, make_optimiser(pretext), Schedule(settings, crops), ranks)
        losses = [stepper.step([batch], crops, number) for number in range(3)]
        rate = self._timed(lambda: stepper.step([batch], crops, 3), crops).rate
        ranks.accelerator.free_memory()
        if not fast:
            losses[0] = in_fp32  # so that mixed precision is checked too, and not only the graph
        graph_refused = fast and self.device.type == "cuda" and not stepper.graphed
        return Measurement(torch.stack(losses).cpu(), rate, graph_refused)


def try_paths(device_name: str) -> Iterator[Finding]:
    device = resolve_device(device_name)
    name = "no GPU"
    if device.type == "cuda":
        name = f"{torch.cuda.get_device_name()}, CUDA {torch.version.cuda}"
    yield Finding(True, "Machine", f"{name}, {cores()} cores, torch {torch.__version__}, uwfmil {code_version()}")
    with tempfile.TemporaryDirectory() as scratch:
        trial = Trial(device, Path(scratch))
        for architecture in (trial.scale.vit, trial.scale.cnn):
            yield _compared("Encoding", f"{architecture} tiles", partial(trial.encoding, architecture))
        yield _compared("Head", "steps", trial.head)
        yield _compared("Fine-tuning", "bags", trial.tuning)
        for method in METHODS_FROM_SCRATCH:
            yield _compared("Pretraining", f"{method} crops", partial(trial.pretraining, method))


def _compared(subject: str, unit: str, run: Callable[[bool], Measurement]) -> Finding:
    try:
        fast = run(True)
        plain = run(False)
    except RuntimeError as error:  # the other paths are still worth trying
        return Finding(False, subject, f"{unit}: {first_line(error)}")
    difference = ((fast.answer - plain.answer).norm() / plain.answer.norm()).item()
    speed_up = fast.rate / plain.rate
    text = f"{fast.rate:,.0f} {unit}/s, {speed_up:.1f} times the plain form; answers {difference:.1%} apart"
    if fast.graph_refused:
        text += "; its CUDA graph was refused"
    return Finding(difference <= MAX_DIFFERENCE and not fast.graph_refused, subject, text)
