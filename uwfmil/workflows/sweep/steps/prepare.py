"""Decodes a chunk of a data set's images into the cache."""

from uwfmil.cluster.step import Needs, Outcome
from uwfmil.cohort.example import ImageFile
from uwfmil.core.iterables import map_ahead
from uwfmil.core.keys import key_of
from uwfmil.core.machine import cores
from uwfmil.core.stop import Stop
from uwfmil.core.version import REVISIONS
from uwfmil.features.cache import prepared_store
from uwfmil.features.prepare import Inspected, Manifest, inspect_image
from uwfmil.imaging.settings import Images
from uwfmil.workflows.sweep.folder import SweepFolder, SweepStep

MAX_THREADS = 16


class PrepareStep(SweepStep):
    """Hashes and decodes one chunk of images. It stores their canvases, and a manifest of what it found."""

    stage = "prepare"
    default_needs = Needs(cpus=4)

    dataset: str
    cohort: str  # its key
    images: Images
    cache: str
    chunk: int  # its number
    size: int  # images in a full chunk
    files: str  # a hash of the chunk's first paths and content ids

    @staticmethod
    def group_for(dataset: str, images: Images) -> str:
        return f"prepare/{dataset}/{key_of(images)[:10]}"

    def group(self) -> str:
        return self.group_for(self.dataset, self.images)

    def name(self) -> str:
        return f"{self.group()}/{self.chunk}"

    def key(self) -> str:
        return key_of(REVISIONS["decode"], REVISIONS["prepare"], self.dataset, self.images, self.cache, self.files)

    def work(self, folder: SweepFolder, stop: Stop) -> Outcome:
        start = self.chunk * self.size
        files = folder.cohort(self.cohort).images[start : start + self.size]
        store = prepared_store(folder.out / self.cache, self.images)
        with store.writing() as keep:

            def prepare(image: ImageFile) -> Inspected:
                stop.check()
                inspected = inspect_image(image.path, self.images, store, keep)
                return inspected._replace(facts={**inspected.facts, "first": image.first_path or image.path})

            manifest = Manifest.of(map_ahead(prepare, files, min(cores(), MAX_THREADS)))

        path = folder.path("prepared", self.key())
        manifest.write(path)
        stored = [facts["sha256"] for facts in manifest.facts if "rejected" not in facts]
        return Outcome(cached=[path], published=store.files(stored))
