"""Where a sweep keeps what its steps hand to each other."""

from abc import abstractmethod
from collections.abc import Callable
from dataclasses import asdict, dataclass
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple

from uwfmil.cluster.ledger import STATE, Ledger
from uwfmil.cluster.step import Context, Outcome, Step
from uwfmil.cohort.audit import Audit
from uwfmil.cohort.cohort import Cohort
from uwfmil.core.errors import WorkError
from uwfmil.core.files import DamagedFile, Json, read_json, read_json_if_there, write_json, write_once
from uwfmil.core.keys import key_of
from uwfmil.core.stop import Stop
from uwfmil.encoders.weights import Weights
from uwfmil.migrations.sweep_folder import shared_model_folder
from uwfmil.mil.saved.locations import ENCODERS, MODELS, encoder_file_name, sweeps_holding

# What the steps after the split need to know of each image.
_SPLIT_FACTS = ("sha256", "digest", "width", "height", "black", "burned_in", "rejected")


class RunPlace(NamedTuple):
    """Which of an arm's runs this is. Its task and its model's file are named by it."""

    seed: int
    fold: int
    fraction: float  # of the labels

    @property
    def fraction_name(self) -> str:
        if self.fraction < 1:
            return f"fraction{self.fraction:g}"
        return ""

    def task_name(self, *arm_parts: str) -> str:
        """Empty parts are left out."""
        parts = [*arm_parts, self.fraction_name, f"seed{self.seed}", f"fold{self.fold}"]
        return "/".join(filter(None, parts))


@dataclass(frozen=True)
class SweepFolder:
    """A sweep's --out folder: its models, and the files under state/ that its steps read and write."""

    ledger: Ledger

    @classmethod
    def holding(cls, model: Path) -> "SweepFolder | None":
        """The sweep whose models/ this file lies in."""
        for out in sweeps_holding(model.resolve().parent):
            ledger = Ledger(out / STATE)
            if ledger.exists():
                return cls(ledger)
        return None

    @property
    def out(self) -> Path:
        return self.ledger.folder.parent

    def path(self, kind: str, key: str, suffix: str = "safetensors") -> Path:
        return self.ledger.folder / kind / f"{key}.{suffix}"

    def model_file(self, arm_folder: str, place: RunPlace, key: str) -> Path:
        """Where a run's model is, or will be. `arm_folder` is relative to models/."""
        folder = f"{arm_folder}/{place.fraction_name}"
        name = f"seed{place.seed}-fold{place.fold}-{key[:10]}.safetensors"
        earlier = self.out / MODELS / shared_model_folder(folder) / name
        if earlier.is_file():
            return earlier
        return self.out / MODELS / folder / name

    def encoder_file(self, weights: Weights) -> Path:
        """The one copy, for all the runs' models, of an encoder that cannot be fetched again."""
        return self.out / ENCODERS / encoder_file_name(weights)

    def precision(self, weights_id: str, choose: Callable[[], str]) -> str:
        """What `auto` means for these weights. The first worker settles it, so that nodes' precisions never mix."""
        path = self.ledger.folder / "precision" / key_of(weights_id)
        settled = path.read_text() if path.is_file() else ""
        return settled or write_once(path, choose())

    def cohort(self, key: str) -> Cohort:
        return _read_cohort(self.path("cohorts", key, "json"))

    def write_cohort(self, key: str, cohort: Cohort) -> None:
        path = self.path("cohorts", key, "json")
        if not read_json_if_there(path):
            write_json(path, {"cohort": cohort.to_json()})

    def split(self, key: str) -> tuple[Audit, list[Json]]:
        """The folds and what the checks found, and the facts of each of the cohort's images."""
        content = read_json(self.path("splits", key, "json"))
        return Audit(**content["audit"]), content["facts"]

    def write_split(self, key: str, audit: Audit, facts: list[Json]) -> Path:
        needed = []
        for image in facts:
            needed.append({name: image[name] for name in _SPLIT_FACTS if name in image})
        path = self.path("splits", key, "json")
        write_json(path, {"audit": asdict(audit), "facts": needed})
        return path


@lru_cache(maxsize=2)  # the file is named by its content, so it cannot go stale
def _read_cohort(path: Path) -> Cohort:
    return Cohort.from_json(read_json(path)["cohort"])


class SweepStep(Step):
    """A step that reads and writes a sweep's folder."""

    def run(self, context: Context) -> Outcome:
        try:
            return self.work(SweepFolder(context.ledger), context.stop)
        except (DamagedFile, FileNotFoundError) as error:
            # Slurm can start a task whose dependency it has forgotten, and scratch space gets purged.
            raise WorkError(f"An input is missing or cut short ({error}); run the command again to make it.") from None

    @abstractmethod
    def work(self, folder: SweepFolder, stop: Stop) -> Outcome: ...
