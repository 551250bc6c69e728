"""A run's whole state as one file, replaced by rename: a kill during a save leaves the one before."""

from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import torch
from torch import nn

from uwfmil.core.arrays import Array, read_arrays, write_arrays
from uwfmil.core.errors import WorkError
from uwfmil.core.files import Json
from uwfmil.core.tensors import optimiser_arrays, restore_optimiser, to_arrays, to_tensors

CHECKPOINT = "checkpoint.safetensors"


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


@dataclass
class State:
    model: nn.Module
    optimiser: torch.optim.Optimizer
    scaler: Any
    progress: Progress = field(default_factory=Progress)
    best: dict[str, Array] = field(default_factory=dict)

    def require_finite(self) -> None:
        if not torch.stack([parameter.isfinite().all() for parameter in self.model.parameters()]).all():
            raise diverged(self.progress)

    def save(self, folder: Path) -> None:
        arrays = to_arrays(self.model.state_dict(), "model.") | optimiser_arrays(self.optimiser)
        arrays |= {f"best.{name}": values for name, values in self.best.items()}
        about = {"progress": asdict(self.progress), "scaler": self.scaler.state_dict() if self.scaler else None}
        write_arrays(folder / CHECKPOINT, arrays, about, "checkpoint", durable=True)

    def restore(self, folder: Path) -> bool:
        if not (folder / CHECKPOINT).exists():
            return False
        arrays, about = read_arrays(folder / CHECKPOINT, kind="checkpoint")
        self.model.load_state_dict(to_tensors(arrays, "model."))
        restore_optimiser(self.optimiser, arrays)
        if self.scaler and about["scaler"]:
            self.scaler.load_state_dict(about["scaler"])
        self.progress = Progress(**about["progress"])
        self.best = {name.removeprefix("best."): values for name, values in arrays.items() if name.startswith("best.")}
        return True


def diverged(progress: Progress) -> WorkError:
    return WorkError(
        f"The loss is not finite in epoch {progress.epoch + 1}, and the last checkpoint is left as it was; "
        "resume with --set precision=fp32, or start again with a lower learning_rate."
    )
