"""Encodes a chunk of prepared images."""

from uwfmil.cluster.ledger import Ledger
from uwfmil.cluster.step import Needs, Outcome
from uwfmil.core.keys import key_of
from uwfmil.core.machine import cores
from uwfmil.core.messages import counted, say
from uwfmil.core.stop import Stop
from uwfmil.features.prepare import read_facts
from uwfmil.workflows.sweep.feature_set import FeatureSet, missing_from
from uwfmil.workflows.sweep.folder import SweepFolder, SweepStep


class EncodeStep(SweepStep):
    stage = "encode"
    default_needs = Needs("process", cpus=4, memory_gb=12)

    dataset: str
    features: FeatureSet
    chunk: int
    manifests: list[str]
    piece: int = 0
    pieces: int = 1  # that share these images

    def group(self) -> str:
        return f"encode/{self.dataset}/{self.features.weights.name}/{self.features.key()[:6]}"

    def name(self) -> str:
        return f"{self.group()}/{self.chunk}"

    def needs(self) -> Needs:
        return self.default_needs._replace(gpu=self.features.device != "cpu")

    def key(self) -> str:
        piece = (self.piece, self.pieces) if self.pieces > 1 else ()
        return key_of(self.group(), *self.manifests, self.features.key(), *piece)

    def is_still_valid(self, ledger: Ledger) -> bool:
        return self.features.has_same_weights(lambda: ledger.result(self.key()).get("weights"))

    def work(self, folder: SweepFolder, stop: Stop) -> Outcome:
        import torch

        here = self.features.resolve(folder)
        facts = read_facts([folder.path("prepared", key) for key in self.manifests])[self.piece :: self.pieces]
        sources = {fact["sha256"]: fact["path"] for fact in facts if "rejected" not in fact}
        missing = missing_from(here.features, sources)
        say(f"Encoding {len(missing):,} of {counted(len(sources), 'image')} on {here.device.type} in {here.precision}.")
        torch.set_num_threads(cores())
        here.encode(missing, stop)
        return Outcome(
            published=here.features.files(sources), result={"weights": here.weights.sha256, "precision": here.precision}
        )
