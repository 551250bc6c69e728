"""What pretraining needs of several ranks, tried on generated weights and images. Every rank runs all of it."""

import io
import socket
import tarfile
import time
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from torch.nn.utils import parameters_to_vector

from uwfmil.core.errors import Interrupted, listed
from uwfmil.core.files import Json
from uwfmil.core.messages import Finding, counted
from uwfmil.core.stop import Stop
from uwfmil.core.version import code_version
from uwfmil.encoders.sources.pretrained import CHECKPOINT
from uwfmil.imaging.settings import Images
from uwfmil.pretrain.feed.fork_server import loader_count
from uwfmil.pretrain.loop.step import Stepper, make_optimiser
from uwfmil.pretrain.loop.trainer import Pretrainer
from uwfmil.pretrain.methods.pretext import build_pretext
from uwfmil.pretrain.methods.registry import METHODS_FROM_SCRATCH
from uwfmil.pretrain.ranks import Ranks, sum_on_device
from uwfmil.pretrain.schedule import Schedule
from uwfmil.pretrain.settings import Pretraining
from uwfmil.shards.foreign import index_foreign
from uwfmil.shards.index import Index
from uwfmil.workflows.trial.watch import Watch

MAX_DIFFERENCE = 0.05  # as a share of the length of Adam's mean gradient. A GPU adds in no fixed order
STEPS = 3
CROPS_A_RANK = 2
SUMMED_NUMBERS = {"cuda": 25_000_000, "cpu": 250_000}  # on a GPU, as many as a ViT-S has gradients
MODELS: dict[str, Json] = {"cuda": {"model": "small"}, "cpu": {"model": "tiny", "prototypes": 64, "local_views": 2}}
IMAGE_SIDE = 256


class RankChecks:
    """One rank's part in the checks. `folder` is an empty one that all the ranks share."""

    def __init__(self, device: str, count: int, folder: Path, watch: Watch) -> None:
        self.device = device
        self.count = count
        self.folder = folder
        self.watch = watch
        watch.mark("connecting to the other ranks")
        self.ranks = self._fresh_ranks(self._settings())

    def findings(self) -> Iterator[Finding]:
        yield self._machines()
        yield self._all_reduce()
        for method in METHODS_FROM_SCRATCH:
            yield self._graph(method)
        yield self._resume()
        self._begin("ending")

    def _begin(self, doing: str) -> None:
        """A rank that is stuck in the check before is then a mark behind all the others."""
        self.watch.mark("waiting for the other ranks")
        self.ranks.barrier()
        self.watch.mark(doing)

    def _settings(self, **changes: object) -> Pretraining:
        short = {"epochs": 1, "warmup_epochs": 0, "frozen_share": 0, "learning_rate": 1e-4, "workers": 2}
        batch = {"batch_size": CROPS_A_RANK * self.count, "crops": 1}
        return Pretraining.model_validate(MODELS[self.device] | short | batch | changes)

    def _fresh_ranks(self, settings: Pretraining) -> Ranks:
        """With an accelerator, and so a loss scaler, that no other model has used."""
        return Ranks(settings, self.device, self.count, self.folder)

    def _ranks_where(self, flag: bool) -> str:
        """Such as "rank 1, rank 3". Empty if it is true on none."""
        flags = self.ranks.gather(flag)
        return listed(f"rank {rank}" for rank, is_set in enumerate(flags) if is_set)

    def _verdict(self, subject: str, text: str, faults: dict[str, bool]) -> Finding:
        """`faults` says which of them this rank has."""
        found = {fault: self._ranks_where(is_here) for fault, is_here in faults.items()}
        complaints = [f"{fault} on {where}" for fault, where in found.items() if where]
        return Finding(not complaints, subject, "; ".join([text, *complaints]))

    def _machines(self) -> Finding:
        self._begin("naming its device")
        device = torch.cuda.get_device_name() if self.device == "cuda" else "CPU"
        hosts = set(self.ranks.gather(socket.gethostname()))
        devices = listed(sorted(set(self.ranks.gather(device))))
        versions = f"torch {torch.__version__}, uwfmil {code_version()}"
        text = f"{self.count} on {counted(len(hosts), 'node')}: {devices}, {self.ranks.precision}, {versions}"
        return Finding(True, "Ranks", text)

    def _all_reduce(self) -> Finding:
        self._begin("in the all-reduce")
        values = torch.full((SUMMED_NUMBERS[self.device],), self.ranks.rank + 1.0, device=self.ranks.device)
        expected = self.count * (self.count + 1) / 2
        is_right = bool((sum_on_device(values) == expected).all())  # the first also sets up the connections
        start_time = time.perf_counter()
        sum_on_device(values)[0].item()
        milliseconds = 1000 * (time.perf_counter() - start_time)
        text = f"{values.nbytes / 1e6:,.0f} MB in {milliseconds:,.1f} ms"
        return self._verdict("All-reduce", text, {"a wrong sum": not is_right})

    def _graph(self, method: str) -> Finding:
        self._begin(f"taking {method} steps under a CUDA graph")
        graphed = self._after_steps(self._settings(method=method, cuda_graph=True))
        self._begin(f"taking plain {method} steps")
        plain = self._after_steps(self._settings(method=method, cuda_graph=False))
        difference = _difference(graphed, plain)
        forms = "under a CUDA graph and plain" if self.device == "cuda" else "twice, as a CPU has no graphs"
        faults = {
            "too far apart": not difference <= MAX_DIFFERENCE,
            "its CUDA graph was refused": self.device == "cuda" and not graphed.graphed,
            "other weights than rank 0's": self._has_drifted(graphed),
        }
        return self._verdict("Steps", f"{STEPS} of {method}, {forms}: gradients {difference:.1%} apart", faults)

    def _after_steps(self, settings: Pretraining) -> Stepper:
        """Each step has two passes, of other crops on each rank."""
        ranks = self._fresh_ranks(settings)
        torch.manual_seed(0)
        pretext = build_pretext(settings, None, 1).to(ranks.device)
        stepper = Stepper(pretext, make_optimiser(pretext), Schedule(settings, 1000 * settings.batch_size), ranks)
        passes = []
        for number in range(2):
            batch = pretext.random_batch(CROPS_A_RANK, 2 * ranks.rank + number, ranks.device)
            passes.append(batch._replace(slots=batch.slots + CROPS_A_RANK * ranks.rank, size=settings.batch_size))
        for number in range(STEPS):
            stepper.step(passes, len(passes) * settings.batch_size, number)
        return stepper

    def _has_drifted(self, stepper: Stepper) -> bool:
        """Ranks that share their gradients have the same weights, to the last digit."""
        total = _weights(stepper).double().square().sum().item()
        return total != self.ranks.gather(total)[0]

    def _resume(self) -> Finding:
        """With the real loop, loaders and checkpoint."""
        settings = self._settings(model="tiny")
        self._begin("reading generated shards")
        index = self._shards(settings.batch_size * STEPS)

        self._begin("training from shards")
        unbroken = self._trained("unbroken", index, settings, Stop())

        self._begin("stopping and saving")
        stop = Stop()
        if self.ranks.rank == self.count - 1:  # the others must learn of it from this one
            stop.request()
        stopped = self._trained("stopped", index, settings, stop)

        if self.ranks.rank == 0:  # a network file system can remember for a while that a name had no file
            (self.folder / "resumed").mkdir()
            (self.folder / "stopped" / CHECKPOINT).rename(self.folder / "resumed" / CHECKPOINT)
        self._begin("resuming")
        resumed = self._trainer("resumed", index, settings, Stop())
        is_restored = resumed.progress.step == 1 and torch.equal(_weights(resumed.stepper), _weights(stopped))
        resumed.train_epoch()

        difference = _difference(resumed.stepper, unbroken)
        loaders = counted(loader_count(settings), "loader")
        text = f"saved after step 1 of {STEPS}, with {loaders} a rank: gradients {difference:.1%} from an unbroken run"
        faults = {"too far apart": not difference <= MAX_DIFFERENCE, "other weights than were saved": not is_restored}
        return self._verdict("Resume", text, faults)

    def _shards(self, images: int) -> Index:
        tars = {self.folder / "train.tar": images, self.folder / "val.tar": 1}
        if self.ranks.rank == 0:
            for path, count in tars.items():
                _write_noise(path, count)
        self.ranks.barrier()
        return index_foreign(list(tars), Images(size=IMAGE_SIDE), self.folder)

    def _trainer(self, name: str, index: Index, settings: Pretraining, stop: Stop) -> Pretrainer:
        return Pretrainer(self.folder / name, index, settings, None, self._fresh_ranks(settings), stop)

    def _trained(self, name: str, index: Index, settings: Pretraining, stop: Stop) -> Stepper:
        trainer = self._trainer(name, index, settings, stop)
        with suppress(Interrupted):
            trainer.train_epoch()
        trainer.ranks.accelerator.free_memory()  # ends its loaders, whose threads would break into the next graph
        return trainer.stepper


def _weights(stepper: Stepper) -> Tensor:
    return parameters_to_vector(stepper.trained).detach()


def _difference(found: Stepper, expected: Stepper) -> float:
    """Of Adam's running mean of the gradients. The weights would magnify the noise of gradients near zero."""

    def mean_gradient(stepper: Stepper) -> Tensor:
        return parameters_to_vector(stepper.optimiser.state[each]["exp_avg"] for each in stepper.trained)

    return ((mean_gradient(found) - mean_gradient(expected)).norm() / mean_gradient(expected).norm()).item()


def _write_noise(path: Path, images: int) -> None:
    rng = np.random.default_rng(images)
    with tarfile.open(path, "w") as tar:
        for number in range(images):
            content = io.BytesIO()
            Image.fromarray(rng.integers(64, 256, (IMAGE_SIDE, IMAGE_SIDE), np.uint8)).save(content, "PNG")
            header = tarfile.TarInfo(f"{number}.png")
            header.size = content.tell()
            content.seek(0)
            tar.addfile(header, content)
