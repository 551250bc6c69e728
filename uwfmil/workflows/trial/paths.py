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
from uwfmil.pretrain.methods.registry import PRETEXTS
from uwfmil.pretrain.ranks import Ranks
from uwfmil.pretrain.schedule import Schedule
from uwfmil.pretrain.settings import Pretraining
from uwfmil.targets.binary import Binary

MOST_APART = 0.05  # of the length of the plain form's answer, which is a cosine of 0.999
WIDTH = 768


class Scale(NamedTuple):
    vit: str
    cnn: str
    side: int  # of an image
    images: int
    pretraining: Json
    seconds: float  # that each form is timed for


SCALES = {
    "cuda": Scale("vit_base_patch16_224", "resnet50", 1024, 40, {}, 2),
    "cpu": Scale("vit_tiny_patch16_224", "resnet10t", 420, 1, {"model": "tiny", "batch_size": 2, "prototypes": 64}, 0),
}


class Form(NamedTuple):
    answer: torch.Tensor
    rate: float
    gave_way: bool = False  # to the plain form


class Trial:
    def __init__(self, device: torch.device, scratch: Path) -> None:
        self.device, self.scratch, self.scale = device, scratch, SCALES[device.type]
        pixels = np.random.default_rng(0).integers(256, size=(1, self.scale.side, self.scale.side), dtype=np.uint8)
        self.tiles, self.layout = cut(pixels, Tiles())

    def _timed(self, work: Callable[[], torch.Tensor], items: int) -> Form:
        """The first answer, and the rate after it."""
        answer, started, count = work().detach().float().cpu(), time.perf_counter(), 0
        while not count or time.perf_counter() - started < self.scale.seconds:
            last, count = work(), count + 1
        last.cpu()  # waits for the device
        return Form(answer, count * items / (time.perf_counter() - started))

    def _weights(self, architecture: str) -> Weights:
        if not (path := self.scratch / f"{architecture}.safetensors").exists():
            torch.manual_seed(0)
            save_file(timm.create_model(architecture).state_dict(), path)
        return pin(parse_encoder(f"timm:{architecture}", self.scratch).model_copy(update={"path": str(path)}))

    def _encoder(self, architecture: str, fast: bool, blocks: int = 0) -> Encoder:
        precision = resolve_precision("auto", self.device) if fast else "fp32"
        return Encoder(self._weights(architecture), self.device, precision, "paper", blocks)

    def encoding(self, architecture: str, fast: bool) -> Form:
        encoder, tiles = self._encoder(architecture, fast), torch.from_numpy(np.stack(self.tiles))
        if not fast:
            return self._timed(lambda: encoder(tiles)["mean"], len(tiles))
        bags = [(self.tiles, self.layout)] * self.scale.images
        return self._timed(lambda: [*encode_bags(encoder, bags)][-1][0]["mean"], len(bags) * len(tiles))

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

    def _training(self, trainer: Trainer) -> Form:
        rows, labels = trainer.problem.train
        return self._timed(lambda: trainer.train_window(rows, labels, np.random.default_rng(0)), len(rows))

    def head(self, fast: bool) -> Form:
        features = np.random.default_rng(0).normal(size=(WINDOW, len(self.tiles), WIDTH)).astype(np.float32)
        bags = CachedFeatures(*self._stored_bags(f"features-{fast}", "mean", features), "mean")
        trainer = self._trainer(FastHeadTrainer if fast else Trainer, bags)
        form = self._training(trainer)
        if isinstance(trainer, FastHeadTrainer) and trainer.replayer:
            return form._replace(gave_way=not trainer.replayer.trusted)
        return form

    def tuning(self, fast: bool) -> Form:
        encoder = self._encoder(self.scale.vit, fast, blocks=1)
        tokens = encoder(torch.from_numpy(np.stack(self.tiles)))["tokens"].float().cpu().numpy()
        bags = CachedTokens(*self._stored_bags(f"tokens-{fast}", "tokens", np.stack([tokens, tokens])))
        return self._training(self._trainer(Trainer, bags, encoder))

    def pretraining(self, method: str, fast: bool) -> Form:
        asked = {"method": method, "cuda_graph": fast, "learning_rate": 1e-4, "warmup_epochs": 0}
        how = Pretraining.model_validate(asked | self.scale.pretraining)
        crops = min(how.batch_size, how.micro_batch)
        AcceleratorState._reset_state(reset_partial_state=True)  # the trainer's was in another precision
        ranks = Ranks(how, self.device.type, 1, self.scratch)
        torch.manual_seed(0)
        pretext = build_pretext(how, None, 1).to(ranks.device)
        batch = pretext.random_batch(crops, 2, ranks.device)
        with torch.no_grad():
            in_fp32 = pretext(batch)["loss"]
        stepper = Stepper(pretext, make_optimiser(pretext), Schedule(how, crops), ranks)
        losses = [stepper.step([batch], crops, number) for number in range(3)]
        rate = self._timed(lambda: stepper.step([batch], crops, 3), crops).rate
        ranks.accelerator.free_memory()
        answer = torch.stack([losses[0] if fast else in_fp32, *losses[1:]]).cpu()
        return Form(answer, rate, gave_way=fast and self.device.type == "cuda" and not stepper.graphed)


def try_paths(device_name: str) -> Iterator[Finding]:
    device = resolve_device(device_name)
    name = f"{torch.cuda.get_device_name()}, CUDA {torch.version.cuda}" if device.type == "cuda" else "no GPU"
    yield Finding(True, "Machine", f"{name}, {cores()} cores, torch {torch.__version__}, uwfmil {code_version()}")
    with tempfile.TemporaryDirectory() as scratch:
        trial = Trial(device, Path(scratch))
        for architecture in (trial.scale.vit, trial.scale.cnn):
            yield _compared("Encoding", f"{architecture} tiles", partial(trial.encoding, architecture))
        yield _compared("Head", "steps", trial.head)
        yield _compared("Fine-tuning", "bags", trial.tuning)
        for method in PRETEXTS:
            yield _compared("Pretraining", f"{method} crops", partial(trial.pretraining, method))


def _compared(subject: str, unit: str, run: Callable[[bool], Form]) -> Finding:
    try:
        fast, plain = run(True), run(False)
    except RuntimeError as error:  # the other paths are still worth trying
        return Finding(False, subject, f"{unit}: {first_line(error)}")
    apart = ((fast.answer - plain.answer).norm() / plain.answer.norm()).item()
    text = f"{fast.rate:,.0f} {unit}/s, {fast.rate / plain.rate:.1f} times the plain form; answers {apart:.1%} apart"
    ending = "; its CUDA graph was refused" if fast.gave_way else ""
    return Finding(apart <= MOST_APART and not fast.gave_way, subject, text + ending)
