"""The one step of a pretrain run."""

from pathlib import Path

from pydantic import model_validator

from uwfmil.cluster.ledger import STATE, Ledger
from uwfmil.cluster.step import Context, Needs, Outcome, Step
from uwfmil.core.errors import InputError
from uwfmil.core.files import DamagedFile, Json
from uwfmil.core.keys import hash_file
from uwfmil.encoders.pinning import verified
from uwfmil.encoders.sources.pretrained import ENCODER_FILE
from uwfmil.encoders.weights import Weights
from uwfmil.migrations.pretraining import step_inputs
from uwfmil.pretrain.probe.images import ProbeSet
from uwfmil.pretrain.settings import Pretraining
from uwfmil.shards.index import read_index


class PretrainStep(Step):
    stage = "pretrain"
    default_needs = Needs("ranks", minutes=240, cpus=8, memory_gb=16)

    id: str  # the same for every resume
    settings: Pretraining
    shards: Path
    index: str  # the key that the shards had when it was planned
    init: Weights | None
    device: str
    ranks: int = 1
    nodes: int = 1
    probe: ProbeSet | None = None

    @model_validator(mode="before")
    @classmethod
    def _migrated(cls, inputs: Json) -> Json:
        return step_inputs(inputs)

    def key(self) -> str:
        return self.id

    def needs(self) -> Needs:
        return self.default_needs._replace(gpu=self.device == "cuda", ranks=self.ranks, nodes=self.nodes)

    def run(self, context: Context) -> Outcome:
        from uwfmil.pretrain.loop.trainer import Pretrainer
        from uwfmil.pretrain.ranks import Ranks

        out, index = context.ledger.folder.parent, read_index(self.shards)
        if index.key != self.index:
            raise InputError(f"The shards in {self.shards} changed after this run was submitted; use a new --out.")
        ranks = Ranks(self.settings, self.device, self.ranks * self.nodes, out)
        start = self.init and verified(self.init)
        summary = Pretrainer(out, index, self.settings, start, ranks, context.stop, self.probe).run()
        if ranks.rank:
            return Outcome()
        return Outcome([out / ENCODER_FILE], result={**summary, "sha256": hash_file(out / ENCODER_FILE)})


def planned_run(folder: Path) -> PretrainStep | None:
    ledger = Ledger(folder / STATE)
    try:
        found = ledger.current()[0].steps(PretrainStep)
    except DamagedFile:
        return None
    return found[0][1] if found else None
