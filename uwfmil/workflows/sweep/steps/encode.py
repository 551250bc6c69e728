"""Encodes a chunk of prepared images."""

from uwfmil.cluster.step import Needs, Outcome
from uwfmil.core.arrays import is_whole
from uwfmil.core.keys import key_of
from uwfmil.core.machine import cores
from uwfmil.core.messages import counted, say
from uwfmil.core.stop import Stop
from uwfmil.features.prepare import read_facts
from uwfmil.workflows.sweep.feature_set import FeatureSet
from uwfmil.workflows.sweep.folder import SweepFolder, SweepStep


class EncodeStep(SweepStep):
    stage = "encode"
    usual = Needs("process", cpus=4, memory_gb=12)

    dataset: str
    features: FeatureSet
    chunk: int
    manifest: str

    def group(self) -> str:
        return f"encode/{self.dataset}/{self.features.weights.name}/{self.features.key()[:6]}"

    def name(self) -> str:
        return f"{self.group()}/{self.chunk}"

    def needs(self) -> Needs:
        return self.usual._replace(gpu=self.features.device != "cpu")

    def key(self) -> str:
        return key_of(self.group(), self.manifest, self.features.key())

    def work(self, folder: SweepFolder, stop: Stop) -> Outcome:
        import torch

        here, facts = self.features.resolve(folder), read_facts([folder.path("prepared", self.manifest)])
        hashes = list(dict.fromkeys(fact["sha256"] for fact in facts if "rejected" not in fact))
        missing = [sha256 for sha256 in hashes if not is_whole(here.features.path(sha256))]
        say(f"Encoding {len(missing):,} of {counted(len(hashes), 'image')} on {here.device.type} in {here.precision}.")
        torch.set_num_threads(cores())
        here.encode(missing, stop)
        return Outcome([here.features.path(sha256) for sha256 in hashes])
