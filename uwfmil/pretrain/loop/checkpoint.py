"""A run's whole state, saved as one file. It is replaced by rename, so a kill during a save leaves the one before."""

from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import torch

from uwfmil.core.arrays import Array, read_arrays, write_arrays
from uwfmil.core.files import Json
from uwfmil.core.tensors import optimiser_arrays, restore_optimiser, to_arrays, to_tensors
from uwfmil.encoders.sources.pretrained import CHECKPOINT
from uwfmil.migrations.pretraining import upgrade_checkpoint
from uwfmil.pretrain.methods.pretext import Pretext


@dataclass
class Progress:
    """How far a run has come. A checkpoint stores these fields under these names."""

    epoch: int = 0  # the number of finished epochs
    best_epoch: int = 0  # 0 is the start
    history: list[Json] = field(default_factory=list)  # the lines of metrics.jsonl
    start_rank: float = 0.0  # the effective rank before the first step
    collapsed: bool = False

    # Of the epoch that is under way
    step: int = 0  # the number of finished steps
    loss: float = 0.0  # summed over the crops
    crops: float = 0.0
    unreadable: int = 0  # images

    # Of the process that saved it
    ranks: int = 0
    precision: str = ""

    # It began in that format, or before. See migrations/pretraining.py
    first_format: bool = False
    second_format: bool = False

    def best_line(self) -> Json:
        return next((line for line in self.history if line["epoch"] == self.best_epoch), {})

    def start_next_epoch(self) -> None:
        self.epoch += 1
        self.step = 0
        self.loss = 0.0
        self.crops = 0.0
        self.unreadable = 0


def read_progress(folder: Path) -> Progress:
    """Of the checkpoint in `folder`, or of a new run."""
    if not (folder / CHECKPOINT).exists():
        return Progress()
    _, about = read_arrays(folder / CHECKPOINT, (), "checkpoint")
    return Progress(**upgrade_checkpoint(about)["progress"])


@dataclass
class PretrainState:
    """All that a run needs to resume."""

    model: Pretext
    optimiser: torch.optim.Optimizer
    scaler: Any  # fp16's loss scaler, or None
    progress: Progress
    best: dict[str, Array] = field(default_factory=dict)  # the model's trained state at its best epoch
    scores: dict[str, Array] = field(default_factory=dict)  # the probe's, of the `start` and of the `best`

    def is_finite(self) -> bool:
        return bool(torch.stack([parameter.isfinite().all() for parameter in self.model.parameters()]).all())

    def save(self, folder: Path) -> None:
        arrays = to_arrays(self.model.trained_state(), "model.") | optimiser_arrays(self.optimiser)
        arrays |= {f"best.{name}": values for name, values in self.best.items()}
        arrays |= {f"scores.{name}": values for name, values in self.scores.items()}
        about = {"progress": asdict(self.progress), "scaler": self.scaler.state_dict() if self.scaler else None}
        write_arrays(folder / CHECKPOINT, arrays, about, "checkpoint", durable=True)

    def restore(self, folder: Path) -> bool:
        """Loads all but the progress, which is read before the model is built. Returns whether there was any."""
        if not (folder / CHECKPOINT).exists():
            return False
        arrays, about = read_arrays(folder / CHECKPOINT, kind="checkpoint")
        self.model.load_trained_state(to_tensors(arrays, "model."))
        restore_optimiser(self.optimiser, arrays)
        if self.scaler and about["scaler"]:
            self.scaler.load_state_dict(about["scaler"])
        self.best = _under("best.", arrays)
        self.scores = _under("scores.", arrays)
        return True


def _under(prefix: str, arrays: dict[str, Array]) -> dict[str, Array]:
    return {name.removeprefix(prefix): values for name, values in arrays.items() if name.startswith(prefix)}
