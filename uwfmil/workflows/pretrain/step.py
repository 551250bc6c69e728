"""The one step of a pretrain run."""

from pathlib import Path

from uwfmil.cluster.ledger import STATE, Ledger
from uwfmil.cluster.step import Context, Needs, Outcome, Step
from uwfmil.core.errors import InputError
from uwfmil.core.files import DamagedFile
from uwfmil.core.keys import hash_file
from uwfmil.encoders.pinning import verified
from uwfmil.encoders.sources.pretrained import ENCODER_FILE
from uwfmil.encoders.weights import Weights
from uwfmil.pretrain.feed.fork_server import loader_count, start_fork_server
from uwfmil.pretrain.probe.images import ProbeSet
from uwfmil.pretrain.settings import Pretraining
from uwfmil.shards.index import read_index


class PretrainStep(Step):
    """A whole pretrain run, as one task that every rank runs."""

    stage = "pretrain"
    default_needs = Needs("ranks", minutes=240, cpus=8, memory_gb=16)

    id: str  # the same for every resume
    settings: Pretraining
    shards: Path  # the folder of the index
    index: str  # the key that the shards had when it was planned
    init: Weights | None
    device: str
    ranks: int = 1  # on each node
    nodes: int = 1
    probe: ProbeSet | None = None
    teacher: Weights | None = None

    def key(self) -> str:
        return self.id

    def needs(self) -> Needs:
        return self.default_needs._replace(gpu=self.device == "cuda", ranks=self.ranks, nodes=self.nodes)

    def run(self, context: Context) -> Outcome:
        if loader_count(self.settings):
            start_fork_server()  # so that it imports torch while this process does
        from uwfmil.pretrain.loop.trainer import Pretrainer
        from uwfmil.pretrain.ranks import Ranks

        out = context.ledger.folder.parent
        index = read_index(self.shards)
        if index.key != self.index:
            raise InputError(f"The shards in {self.shards} changed after this run was submitted; use a new --out.")
        ranks = Ranks(self.settings, self.device, self.ranks * self.nodes, out)
        init = verified(self.init) if self.init else None
        teacher = verified(self.teacher) if self.teacher else None
        summary = Pretrainer(out, index, self.settings, init, ranks, context.stop, self.probe, teacher).run()
        if ranks.rank != 0:
            return Outcome()
        return Outcome([out / ENCODER_FILE], result={**summary, "sha256": hash_file(out / ENCODER_FILE)})


def planned_run(folder: Path) -> PretrainStep | None:
    """The step that was last started in a run's folder."""
    try:
        plan, _ = Ledger(folder / STATE).current()
    except DamagedFile:
        return None
    return next((step for _, step in plan.steps(PretrainStep)), None)
