"""A planned sweep as its tasks see it: the settings that it was submitted with, and where its files are."""

from dataclasses import asdict, dataclass
from functools import lru_cache
from pathlib import Path

from uwfmil.cluster.graph import Plan
from uwfmil.cluster.ledger import Ledger
from uwfmil.cohort.audit import Audit
from uwfmil.cohort.cohort import Cohort
from uwfmil.core.files import Json, read_json, read_json_if_there, write_json, write_once
from uwfmil.core.keys import key_of
from uwfmil.core.settings import Method
from uwfmil.models.names import Weights


@dataclass(frozen=True)
class Frozen:
    ledger: Ledger
    plan: Plan

    @property
    def out(self) -> Path:
        return self.ledger.folder.parent

    @property
    def cache(self) -> Path:
        return self.out / str(self.plan.shared["cache"])

    def method(self, key: str) -> Method:
        return Method(**self.plan.shared["methods"][key])

    def weights(self, encoder: str) -> Weights:
        return Weights(**self.plan.shared["encoders"][encoder]["weights"])

    def precision(self, encoder: str, asked: str, here: str) -> str:
        """The first worker settles what `auto` means, so one feature set never mixes GPUs' precisions."""
        if asked != "auto":
            return asked
        return write_once(
            self.ledger.folder / "precision" / key_of(self.plan.shared["encoders"][encoder]["token"]), here
        )

    def _cohort_path(self, dataset: str) -> Path:
        return self.ledger.folder / "cohorts" / f"{self.plan.shared['cohorts'][dataset]}.json"

    def cohort(self, dataset: str) -> Cohort:
        return _read_cohort(self._cohort_path(dataset))

    def keep_cohort(self, dataset: str, cohort: Cohort) -> None:
        if not self._cohort_path(dataset).exists():
            write_json(self._cohort_path(dataset), {"cohort": cohort.to_json()})

    def manifest_path(self, key: str) -> Path:
        return self.ledger.folder / "prepared" / f"{key}.safetensors"

    def split_path(self, key: str) -> Path:
        return self.ledger.folder / "splits" / f"{key}.json"

    def keep_split(self, key: str, audit: Audit, facts: list[Json]) -> None:
        needed = ("sha256", "digest", "width", "height", "black")
        slim = [{name: fact[name] for name in needed if name in fact} for fact in facts]
        write_json(self.split_path(key), {"audit": asdict(audit), "facts": slim})

    def split(self, key: str) -> tuple[Audit, list[Json]]:
        content = read_json(self.split_path(key))
        return Audit(**content["audit"]), content["facts"]

    def results_key(self) -> str:
        return key_of(
            [task.key for task in self.plan.tasks if task.stage in ("split", "head")], self.plan.shared["report"]
        )

    def merged(self) -> Json:
        """The `key` of the plan that the tables describe, and the runs `missing` from them."""
        return read_json_if_there(self.ledger.folder / "merged.json")

    def is_merged(self) -> bool:
        return self.merged().get("key") == self.results_key() and (self.out / "summary.csv").exists()

    def keep_merged(self, missing: list[str]) -> None:
        write_json(self.ledger.folder / "merged.json", {"key": self.results_key(), "missing": missing})


@lru_cache(maxsize=2)
def _read_cohort(path: Path) -> Cohort:
    """Named by its content, so it can be kept."""
    return Cohort.from_json(read_json(path)["cohort"])
