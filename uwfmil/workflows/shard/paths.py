"""Where the steps that make a shard set keep what they hand to each other."""

from dataclasses import dataclass
from pathlib import Path

from uwfmil.cluster.step import Context, Step
from uwfmil.core.errors import WorkError
from uwfmil.core.files import Json, read_json
from uwfmil.core.keys import key_of
from uwfmil.core.version import REVISIONS
from uwfmil.shards.settings import Sharding


def inputs_file(state: Path, key: str) -> Path:
    """The planner's list of the images, and of the shard that each goes into."""
    return state / "inputs" / f"{key}.json"


@dataclass(frozen=True)
class ShardPaths:
    """Where the steps of one plan keep their files."""

    state: Path  # OUT/private/state
    set_key: str

    @property
    def out(self) -> Path:
        return self.state.parent.parent

    @property
    def work(self) -> Path:
        return self.state / "work" / self.set_key

    def arrays(self, name: str) -> Path:
        return self.work / f"{name}.safetensors"

    def selection(self, tar: str) -> Path:
        return self.work / f"{tar}.json"

    def draft_tar(self, tar: str) -> Path:
        """Under a suffix that no reader of shards picks up."""
        return (self.work / tar).with_suffix(".draft")

    @property
    def pack_records(self) -> Path:
        return self.state / "packed"

    def pack_record(self, content_key: str) -> Path:
        """What packing certain images gave. It outlives the plan, since copying a project changes every task's key."""
        return self.pack_records / f"{content_key}.safetensors"


class ShardStep(Step):
    """What the four steps have in common."""

    inputs: str  # the key of `inputs_file`
    settings: Sharding

    def recipe_key(self) -> str:
        """All that decides a shard's bytes, apart from its images."""
        return key_of(REVISIONS["shard"], REVISIONS["prepare"], self.settings.identity())

    def set_key(self) -> str:
        return key_of(self.recipe_key(), self.inputs)

    def paths(self, context: Context) -> ShardPaths:
        # Every plan writes the same file names, so only the latest may go on.
        if self.key() not in context.ledger.current()[0].by_key:
            raise WorkError("These shards have been submitted again with other images or settings.")
        return ShardPaths(context.ledger.folder, self.set_key())

    def read_inputs(self, context: Context) -> Json:
        return read_json(inputs_file(context.ledger.folder, self.inputs))
