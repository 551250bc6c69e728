"""The steps that make a shard set."""

import re
from dataclasses import asdict
from pathlib import Path
from typing import Literal, NamedTuple

import numpy as np
from pydantic import model_validator

from uwfmil.cluster.ledger import Ledger
from uwfmil.cluster.step import Context, Needs, Outcome, Step
from uwfmil.core.arrays import read_arrays, write_arrays
from uwfmil.core.errors import WorkError
from uwfmil.core.files import Json, read_json, remove_partial_files, write_json
from uwfmil.core.iterables import map_ahead
from uwfmil.core.keys import key_of
from uwfmil.core.machine import cores
from uwfmil.core.spreadsheet import write_csv
from uwfmil.core.version import REVISIONS
from uwfmil.features.prepare import Inspected, Manifest, inspect_image
from uwfmil.imaging.pixels import content_hash, unreadable_source
from uwfmil.imaging.reasons import Reason, Why, by_reason, too_many_rejected
from uwfmil.imaging.repeats import SIGNATURE
from uwfmil.migrations.pretraining import step_inputs
from uwfmil.shards.index import INDEX, Index, Shard
from uwfmil.shards.layout import Original
from uwfmil.shards.pack import pack_shard
from uwfmil.shards.settings import Sharding
from uwfmil.shards.sources import LEFT_OUT, SIGNATURES, SOURCE_MAP


class ShardStep(Step):
    inputs: str  # the key of the file that lists the images
    settings: Sharding

    @model_validator(mode="before")
    @classmethod
    def _migrated(cls, inputs: Json) -> Json:
        return step_inputs(inputs)

    def set_key(self) -> str:
        return key_of(REVISIONS["shard"], REVISIONS["prepare"], self.inputs, self.settings.identity())

    def folder(self, context: Context) -> "ShardFolder":
        # Every plan writes the same file names.
        if self.key() not in context.ledger.current()[0].by_key:
            raise WorkError("These shards have been submitted again with other images or settings.")
        return ShardFolder(context.ledger, self.inputs, self.set_key())


class ShardFolder(NamedTuple):
    ledger: Ledger
    inputs: str
    set_key: str

    @property
    def private(self) -> Path:
        return self.ledger.folder.parent

    @property
    def inputs_file(self) -> Path:
        return self.ledger.folder / "inputs" / f"{self.inputs}.json"

    def scratch(self, name: str, suffix: str = "safetensors") -> Path:
        return self.ledger.folder / "work" / self.set_key / f"{name}.{suffix}"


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
        def hashed(row: list[str]) -> str:
            context.stop.check()
            try:
                return content_hash(Path(Original(*row).path))
            except OSError as error:
                raise unreadable_source(error) from None

        def inspected(row: list[str]) -> Inspected:
            context.stop.check()
            return inspect_image(row[0], self.settings.canvas())

        folder = self.folder(context)
        rows = read_json(folder.inputs_file)[self.kind][self.start : self.start + self.size]
        if self.kind == "sources":
            write_arrays(folder.scratch(self.key()), {}, {"hashes": list(map_ahead(hashed, rows, cores()))})
        else:
            Manifest.of(map_ahead(inspected, rows, cores())).write(folder.scratch(self.key()))
        return Outcome([folder.scratch(self.key())])


class SelectStep(ShardStep):
    stage = "select"
    default_needs = Needs(memory_gb=4)

    def key(self) -> str:
        return key_of(self.set_key(), "select")

    def run(self, context: Context) -> Outcome:
        folder = self.folder(context)
        inputs = read_json(folder.inputs_file)
        scans = [(scan.kind, folder.scratch(task.key)) for task, scan in context.plan.steps(ScanStep)]
        hashes = [sha256 for kind, path in scans if kind == "sources" for sha256 in read_arrays(path)[1]["hashes"]]
        excluded = Manifest.read([path for kind, path in scans if kind != "sources"])
        sources, files = [Original(*row) for row in inputs["sources"]], {fact["sha256"] for fact in excluded.facts}
        reasons = _reasons(sources, hashes, files, set(inputs["excluded_patients"]))
        write_arrays(folder.scratch("excluded"), {"signatures": excluded.signatures}, {})
        for name, rows in inputs["shards"].items():
            listing = [{**sources[row]._asdict(), "sha256": hashes[row], "reason": reasons[row]} for row in rows]
            write_json(folder.scratch(name, "json"), {"sources": listing})
        return Outcome([folder.scratch("excluded"), *(folder.scratch(name, "json") for name in inputs["shards"])])


class PackStep(ShardStep):
    stage = "pack"
    default_needs = Needs("process", cpus=4, memory_gb=4)

    tar: str
    first_format: bool = False  # it mends a set that was made in that format

    def name(self) -> str:
        return f"pack/{self.tar}"

    def key(self) -> str:
        return key_of(self.set_key(), self.tar)

    def run(self, context: Context) -> Outcome:
        folder = self.folder(context)
        listing, path = read_json(folder.scratch(self.tar, "json"))["sources"], folder.private.parent / self.tar
        wanted = [source for source in listing if not source["reason"]]
        excluded = read_arrays(folder.scratch("excluded"))[0]["signatures"]
        files = [source["path"] for source in wanted]
        packed = pack_shard(path, files, self.settings, excluded, context.stop, self.first_format)
        for source, key, reason in zip(wanted, packed.keys, packed.reasons, strict=True):
            source |= {"key": key, "reason": reason, "shard": self.tar}
        about = {"shard": asdict(packed.shard), "sources": listing}
        write_arrays(folder.scratch(self.key()), {"signatures": packed.signatures}, about)
        return Outcome([folder.scratch(self.key())], [path])


class IndexStep(ShardStep):
    stage = "index"
    default_needs = Needs(memory_gb=4)

    def key(self) -> str:
        return key_of(self.set_key(), "index", self.settings.max_rejected)

    def run(self, context: Context) -> Outcome:
        folder, tasks = self.folder(context), context.plan.groups[PackStep.stage]
        if not all(map(context.ledger.is_intact, tasks)):
            raise WorkError("A shard is missing, or has changed since it was packed; run the command again.")
        packs, private = [read_arrays(folder.scratch(task.key)) for task in tasks], folder.private
        sources = [{**source, "image": source["name"]} for _, about in packs for source in about["sources"]]
        sources += [{"image": image, "reason": reason} for image, reason in read_json(folder.inputs_file)["missing"]]
        stored, left_out = [s for s in sources if not s["reason"]], [s for s in sources if s["reason"]]
        write_csv(private / LEFT_OUT, ("image", "reason"), left_out)
        reasons = [source["reason"] for source in left_out]
        if fault := too_many_rejected(reasons, len(sources), self.settings.max_rejected):
            raise WorkError(f"{fault} They are listed in {private / LEFT_OUT}.")
        if not stored:
            raise WorkError(f"Every image was left out ({by_reason(reasons)}); check --exclude.")
        write_csv(private / SOURCE_MAP, ("key", "shard", "image", "patient", "sha256"), stored)
        signatures = np.concatenate([arrays["signatures"] for arrays, _ in packs]).reshape(-1, SIGNATURE)
        write_arrays(private / SIGNATURES, {"signatures": signatures}, {})
        shards, out = [Shard(**about["shard"]) for _, about in packs], private.parent
        _remove_strays(out, {shard.name for shard in shards})
        found = {"by_patient": any(source["patient"] for source in stored), "left_out": by_reason(reasons)}
        Index(out, shards, self.settings.model_dump() | found).write()
        tars = [out / shard.name for shard in shards]
        return Outcome(published=[*tars, out / INDEX, private / SOURCE_MAP, private / SIGNATURES])


def _remove_strays(out: Path, names: set[str]) -> None:
    """Shards of an earlier, larger set would be read by anyone who lists the folder."""
    remove_partial_files(out)
    for path in out.glob("*.tar"):
        if path.name not in names and re.fullmatch(r"(train|val|test)-\d{6}\.tar", path.name):
            path.unlink()


def _reasons(sources: list[Original], hashes: list[str], files: set[str], patients: set[str]) -> list[str]:
    """Why each source stays out, or empty. A file that an excluded patient has is excluded under any name."""
    pairs = list(zip(sources, hashes, strict=True))
    theirs = {sha256 for source, sha256 in pairs if source.patient.casefold() in patients}
    # An excluded image names its patient here, even where the cohort's table does not.
    patients = patients | {source.patient.casefold() for source, sha256 in pairs if sha256 in files and source.patient}
    seen: set[str] = set()
    reasons = []
    for source, sha256 in pairs:
        if sha256 in files:
            reasons.append(str(Reason(Why.EXCLUDED, "an image of a labelled cohort")))
        elif sha256 in theirs or source.patient.casefold() in patients:
            reasons.append(str(Reason(Why.EXCLUDED, "a patient of a labelled cohort")))
        else:
            reasons.append(str(Reason(Why.DUPLICATE, "the same bytes as another file")) if sha256 in seen else "")
            seen.add(sha256)
    return reasons
