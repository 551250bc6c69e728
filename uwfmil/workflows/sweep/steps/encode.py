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
    """Runs an encoder over the images of some prepare steps, but for those whose features are in the cache."""

    stage = "encode"
    default_needs = Needs("process", cpus=4, memory_gb=12)

    dataset: str
    features: FeatureSet
    chunk: int  # its number in its group
    manifests: list[str]  # the keys of the prepare steps
    piece: int = 0  # it takes every `pieces`th of their images, starting with this one
    pieces: int = 1

    def group(self) -> str:
        return f"encode/{self.dataset}/{self.features.weights.name}/{self.features.key()[:10]}"

    def name(self) -> str:
        return f"{self.group()}/{self.chunk}"

    def needs(self) -> Needs:
        return self.default_needs._replace(gpu=self.features.device != "cpu")

    def key(self) -> str:
        return key_of(self.group(), self.manifests, self.features.key(), self.piece, self.pieces)

    def is_still_valid(self, ledger: Ledger) -> bool:
        return self.features.has_same_weights(lambda: ledger.result(self.key()).get("weights"))

    def work(self, folder: SweepFolder, stop: Stop) -> Outcome:
        import torch

        resolved = self.features.resolve(folder)
        every_image = read_facts([folder.path("prepared", key) for key in self.manifests])
        own_images = every_image[self.piece :: self.pieces]
        sources = {facts["sha256"]: facts["path"] for facts in own_images if "rejected" not in facts}
        missing = missing_from(resolved.features, sources)

        total = counted(len(sources), "image")
        if missing:
            say(f"Encoding {len(missing):,} of {total} on {resolved.device.type} in {resolved.precision}.")
        else:
            say(f"The cache has the features of its {total}.")
        torch.set_num_threads(cores())
        resolved.encode(missing, stop)
        result = {"weights": resolved.weights.sha256, "precision": resolved.precision}
        return Outcome(published=resolved.features.files(sources), result=result)
