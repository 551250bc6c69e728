"""A step: one piece of work, whose fields are all that it needs to know."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, ClassVar, Literal, NamedTuple

from uwfmil.core.config import Settings
from uwfmil.core.files import Json
from uwfmil.core.stop import Stop

if TYPE_CHECKING:
    from uwfmil.cluster.graph import Plan
    from uwfmil.cluster.ledger import Ledger


class Needs(NamedTuple):
    runs_in: Literal["thread", "process", "main", "ranks"] = "thread"  # where a local run puts it
    minutes: int = 60  # this, cpus and memory_gb are what it gets where the profile is silent
    cpus: int = 2  # a rank
    memory_gb: float = 8  # a rank
    gpu: bool = False
    ranks: int = 1  # on each node
    nodes: int = 1

    @property
    def gpus(self) -> int:
        return self.ranks * self.nodes if self.gpu else 0


class Context(NamedTuple):
    ledger: "Ledger"
    plan: "Plan"
    stop: Stop
    job: str  # the name of the submission
    rank: int = 0


class Outcome(NamedTuple):
    cached: Sequence[Path] = ()
    published: Sequence[Path] = ()
    result: Json = {}


class Step(Settings, ABC):
    stage: ClassVar[str]
    default_needs: ClassVar[Needs] = Needs()
    runs_after_failure: ClassVar[bool] = False  # runs even when some of what it waits for has failed

    after: tuple[str, ...] = ()  # groups

    def group(self) -> str:
        """Steps of one group wait for the same things and need the same, so they can share an array."""
        return self.stage

    def name(self) -> str:
        return self.group()

    def needs(self) -> Needs:
        return self.default_needs

    def is_still_valid(self, ledger: "Ledger") -> bool:
        """Whether its finished work still serves, by what its key cannot show. It is asked before each start."""
        return True

    def awaited_folder(self) -> str:
        """The state folder of another plan, which must end first."""
        return ""

    @abstractmethod
    def key(self) -> str:
        """Changes whenever the step must run again, and is known without reading the data."""

    @abstractmethod
    def run(self, context: "Context") -> Outcome: ...
