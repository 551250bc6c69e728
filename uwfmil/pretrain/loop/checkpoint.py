"""A run's whole state as one file, replaced by rename: a kill during a save leaves the one before."""

from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import torch

from uwfmil.core.arrays import Array, read_arrays, write_arrays
from uwfmil.core.errors import WorkError
from uwfmil.core.files import Json
from uwfmil.core.tensors import optimiser_arrays, restore_optimiser, to_arrays, to_tensors
from uwfmil.encoders.sources.pretrained import CHECKPOINT
from uwfmil.pretrain.methods.pretext import Pretext


@dataclass
class Progress:
    epoch: int = 0  # those finished
    step: int = 0  # within the next
    loss: float = 0.0  # summed over that epoch's crops so far
    crops: float = 0.0
    best_epoch: int = 0
    history: list[Json] = field(default_factory=list)
    ranks: int = 0
    precision: str = ""
    unreadable: int = 0  # images, in that epoch so far
    start_rank: float = 0.0  # the effective rank before the first step
    collapsed: bool = False
    first_format: bool = False  # the run began in it, and keeps its order of images

    def best_line(self) -> Json:
        return next((line for line in self.history if line["epoch"] == self.best_epoch), {})

    def has_ended(self, epochs: int, patience: int) -> bool:
        return self.collapsed or self.epoch >= epochs or self.epoch - self.best_epoch >= patience

    def start_next_epoch(self) -> None:
        self.epoch, self.step, self.loss, self.crops, self.unreadable = self.epoch + 1, 0, 0.0, 0.0, 0


@dataclass
class State:
    model: Pretext
    optimiser: torch.optim.Optimizer
    scaler: Any
    progress: Progress = field(default_factory=Progress)
    best: dict[str, Array] = field(default_factory=dict)
    scores: dict[str, Array] = field(default_factory=dict)  # the probe's, of the start and of the best

    def require_finite(self) -> None:
        if not torch.stack([parameter.isfinite().all() for parameter in self.model.parameters()]).all():
            raise diverged(self.progress)

    def save(self, folder: Path) -> None:
        arrays = to_arrays(self.model.learnt(), "model.") | optimiser_arrays(self.optimiser)
        arrays |= {f"best.{name}": values for name, values in self.best.items()}
        arrays |= {f"scores.{name}": values for name, values in self.scores.items()}
        about = {"progress": asdict(self.progress), "scaler": self.scaler.state_dict() if self.scaler else None}
        write_arrays(folder / CHECKPOINT, arrays, about, "checkpoint", durable=True)

    def restore(self, folder: Path) -> bool:
        if not (folder / CHECKPOINT).exists():
            return False
        arrays, about = read_arrays(folder / CHECKPOINT, kind="checkpoint")
        self.model.restore(to_tensors(arrays, "model."))
        restore_optimiser(self.optimiser, arrays)
        if self.scaler and about["scaler"]:
            self.scaler.load_state_dict(about["scaler"])
        self.progress = Progress(**about["progress"])
        self.best = _under("best.", arrays)
        self.scores = _under("scores.", arrays)
        return True


def _under(prefix: str, arrays: dict[str, Array]) -> dict[str, Array]:
    return {name.removeprefix(prefix): values for name, values in arrays.items() if name.startswith(prefix)}


def began_in_first_format(folder: Path) -> bool:
    if not (folder / CHECKPOINT).exists():
        return False
    about = read_arrays(folder / CHECKPOINT, (), "checkpoint")[1]
    return about["version"] == 1 or about["progress"]["first_format"]


def diverged(progress: Progress) -> WorkError:
    first = "" if progress.precision == "fp32" else "resume with --set precision=fp32, or "
    return WorkError(
        f"The loss is not finite in epoch {progress.epoch + 1}, and the last checkpoint is left as it was; "
        f"{first}start again with a lower learning_rate."
    )


def too_large_a_pass(crops: int) -> WorkError:
    return WorkError(
        f"The GPU ran out of memory on {crops} crops at a time; resume with --set micro_batch={max(1, crops // 2)}, "
        "which gathers the same batch over more passes."
    )
