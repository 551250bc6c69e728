"""Decodes a chunk of a data set's images into the cache."""

from uwfmil.cluster.step import Needs, Outcome
from uwfmil.cohort.example import Example
from uwfmil.core.iterables import map_ahead
from uwfmil.core.keys import key_of
from uwfmil.core.machine import cores
from uwfmil.core.stop import Stop
from uwfmil.core.version import REVISIONS
from uwfmil.features.cache import prepared_store
from uwfmil.features.prepare import Inspected, Manifest, inspect_image
from uwfmil.imaging.settings import Images
from uwfmil.workflows.sweep.folder import SweepFolder, SweepStep


class PrepareStep(SweepStep):
    stage = "prepare"
    default_needs = Needs(cpus=4)

    dataset: str
    cohort: str
    images: Images
    cache: str
    chunk: int
    size: int
    files: str  # a hash of the chunk's paths and stamps

    def group(self) -> str:
        return f"prepare/{self.dataset}/{key_of(REVISIONS['prepare'], self.images)[:6]}"

    def name(self) -> str:
        return f"{self.group()}/{self.chunk}"

    def key(self) -> str:
        return key_of(REVISIONS["decode"], REVISIONS["prepare"], self.dataset, self.images, self.cache, self.files)

    def work(self, folder: SweepFolder, stop: Stop) -> Outcome:
        store, path = prepared_store(folder.out / self.cache, self.images), folder.path("prepared", self.key())
        examples = folder.cohort(self.cohort).examples[self.chunk * self.size : (self.chunk + 1) * self.size]
        with store.writing() as keep:

            def prepare(example: Example) -> Inspected:
                stop.check()
                image = inspect_image(example.image.path, self.images, store, keep)
                return image._replace(facts={**image.facts, "first": example.image.first_path or example.image.path})

            manifest = Manifest.of(map_ahead(prepare, examples, min(cores(), 16)))
        manifest.write(path)
        return Outcome([path], store.files(fact["sha256"] for fact in manifest.facts if "rejected" not in fact))
