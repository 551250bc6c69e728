"""The stage that reads each image once, so that the next can tell which stay out."""

from pathlib import Path
from typing import Literal

from uwfmil.cluster.step import Context, Needs, Outcome
from uwfmil.core.arrays import write_arrays
from uwfmil.core.iterables import map_ahead
from uwfmil.core.keys import key_of
from uwfmil.core.machine import cores
from uwfmil.features.prepare import Inspected, Manifest, inspect_image
from uwfmil.imaging.pixels import content_hash, unreadable_source
from uwfmil.shards.layout import SourceFile
from uwfmil.workflows.shard.paths import ShardStep


class ScanStep(ShardStep):
    """Hashes some of the sources, or decodes some of the images that are to be kept out."""

    stage = "scan"
    default_needs = Needs(cpus=4, memory_gb=4)

    kind: Literal["sources", "excluded_files"]
    start: int
    size: int

    def name(self) -> str:
        return f"scan/{self.kind}/{self.start // self.size}"

    def key(self) -> str:
        return key_of(self.set_key(), self.kind, self.start)

    def run(self, context: Context) -> Outcome:
        def hash_source(row: list[str]) -> str:
            context.stop.check()
            return hash_image(SourceFile(*row).path)

        def inspect_excluded(row: list[str]) -> Inspected:
            context.stop.check()
            path, _stamp = row
            return inspect_image(path, self.settings.canvas())

        output = self.paths(context).arrays(self.key())
        rows = self.read_inputs(context)[self.kind][self.start : self.start + self.size]
        if self.kind == "sources":
            write_arrays(output, {}, {"hashes": list(map_ahead(hash_source, rows, cores()))})
        else:
            Manifest.of(map_ahead(inspect_excluded, rows, cores())).write(output)
        return Outcome([output])


def hash_image(path: str) -> str:
    try:
        return content_hash(Path(path))
    except OSError as error:
        raise unreadable_source(error) from None
