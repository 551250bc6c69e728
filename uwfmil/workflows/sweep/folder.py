"""Where a sweep keeps what its steps hand to each other."""

from abc import abstractmethod
from collections.abc import Callable
from dataclasses import asdict, dataclass
from functools import lru_cache
from pathlib import Path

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


@dataclass(frozen=True)
class SweepFolder:
    ledger: Ledger

    @property
    def out(self) -> Path:
        return self.ledger.folder.parent

    def path(self, kind: str, key: str, suffix: str = "safetensors") -> Path:
        return self.ledger.folder / kind / f"{key}.{suffix}"

    def model_file(self, folder: str, name: str) -> Path:
        """Where a run's model is, or will be. `folder` is relative to models/."""
        earlier = self.out / MODELS / shared_model_folder(folder) / name
        if earlier.is_file():
            return earlier
        return self.out / MODELS / folder / name

    def encoder_file(self, weights: Weights) -> Path:
        """The one copy of an encoder that cannot be fetched again, for all the runs' models."""
        return self.out / ENCODERS / encoder_file_name(weights)

    @classmethod
    def holding(cls, model: Path) -> "SweepFolder | None":
        """The sweep whose models/ this file lies in."""
        found = (cls(Ledger(out / STATE)) for out in sweeps_holding(model.resolve().parent))
        return next((folder for folder in found if folder.ledger.exists()), None)

    def precision(self, token: str, here: Callable[[], str]) -> str:
        """The first worker settles what `auto` means, so one feature set never mixes nodes' precisions."""
        path = self.ledger.folder / "precision" / key_of(token)
        return (path.is_file() and path.read_text()) or write_once(path, here())

    def cohort(self, key: str) -> Cohort:
        return _read_cohort(self.path("cohorts", key, "json"))

    def keep_cohort(self, key: str, cohort: Cohort) -> None:
        if not read_json_if_there(path := self.path("cohorts", key, "json")):
            write_json(path, {"cohort": cohort.to_json()})

    def split(self, key: str) -> tuple[Audit, list[Json]]:
        content = read_json(self.path("splits", key, "json"))
        return Audit(**content["audit"]), content["facts"]

    def keep_split(self, key: str, audit: Audit, facts: list[Json]) -> Path:
        needed = ("sha256", "digest", "width", "height", "black", "burned_in")
        slim = [{name: fact[name] for name in needed if name in fact} for fact in facts]
        write_json(path := self.path("splits", key, "json"), {"audit": asdict(audit), "facts": slim})
        return path


@lru_cache(maxsize=2)
def _read_cohort(path: Path) -> Cohort:
    """Named by its content, so it can be kept."""
    return Cohort.from_json(read_json(path)["cohort"])


class SweepStep(Step):
    def run(self, context: Context) -> Outcome:
        try:
            return self.work(SweepFolder(context.ledger), context.stop)
        except (DamagedFile, FileNotFoundError) as error:
            # Slurm can start a task whose dependency it has forgotten, and scratch space gets purged.
            raise WorkError(f"An input is missing or cut short ({error}); run the command again to make it.") from None

    @abstractmethod
    def work(self, folder: SweepFolder, stop: Stop) -> Outcome: ...
