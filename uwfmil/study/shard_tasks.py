"""Runs the tasks of `uwfmil shard`."""

import re
from dataclasses import asdict
from pathlib import Path

import numpy as np

from uwfmil.cluster.attempt import Context, Outcome
from uwfmil.cluster.graph import Task
from uwfmil.cohort.audit import by_reason, too_many_rejected
from uwfmil.cohort.pixels import unreadable_source
from uwfmil.cohort.repeats import SIGNATURE
from uwfmil.core.ahead import map_ahead
from uwfmil.core.arrays import read_arrays, write_arrays
from uwfmil.core.errors import WorkError
from uwfmil.core.files import Json, read_json, remove_drafts, write_json
from uwfmil.core.keys import hash_file
from uwfmil.core.machine import cores
from uwfmil.core.settings import Sharding
from uwfmil.core.spreadsheet import write_csv
from uwfmil.features.prepare import Inspected, Manifest, inspect_image
from uwfmil.shards.index import INDEX, Index, Shard
from uwfmil.shards.layout import Source
from uwfmil.shards.pack import canvas_settings, pack_shard
from uwfmil.shards.sources import LEFT_OUT, SIGNATURES, SOURCES


def run_task(task: Task, context: Context) -> Outcome:
    # Every plan writes the same file names.
    if context.ledger.current()[0].shared["key"] != context.plan.shared["key"]:
        raise WorkError(
            "These shards have been submitted again with other images or settings, which replace this task."
        )
    return getattr(_Work(context), task.stage)(task)


class _Work:
    def __init__(self, context: Context) -> None:
        self.context, self.how = context, Sharding(**context.plan.shared["settings"])
        self.private = context.ledger.folder.parent
        self.out, self.scratch = (self.private.parent, context.ledger.folder / "work" / context.plan.shared["key"])

    def _inputs(self) -> Json:
        return read_json(self.context.ledger.folder / "inputs" / f"{self.context.plan.shared['inputs']}.json")

    def _file(self, task: Task) -> Path:
        return self.scratch / f"{task.key}.safetensors"

    def _hash(self, path: str) -> str:
        self.context.stop.check()
        try:
            return hash_file(path)
        except OSError as error:
            raise unreadable_source(error) from None

    def _inspect(self, path: str) -> Inspected:
        self.context.stop.check()
        return inspect_image(path, canvas_settings(self.how))

    def scan(self, task: Task) -> Outcome:
        kind = task.arguments["kind"]
        rows = self._inputs()[kind][slice(*task.arguments["rows"])]
        if kind == "sources":
            write_arrays(
                self._file(task),
                {},
                {"hashes": list(map_ahead(self._hash, [Source(*row).path for row in rows], cores()))},
            )
        else:
            Manifest.of(map_ahead(self._inspect, [path for path, _ in rows], cores())).write(self._file(task))
        return Outcome([self._file(task)])

    def select(self, task: Task) -> Outcome:
        inputs, scans = self._inputs(), self.context.plan.groups["scan"]
        hashes = [h for t in scans if t.arguments["kind"] == "sources" for h in read_arrays(self._file(t))[1]["hashes"]]
        excluded = Manifest.read([self._file(t) for t in scans if t.arguments["kind"] != "sources"])
        sources = [Source(*row) for row in inputs["sources"]]
        reasons = _reasons(
            sources, hashes, {fact["sha256"] for fact in excluded.facts}, set(inputs["excluded_patients"])
        )
        write_arrays(self.scratch / "excluded.safetensors", {"signatures": excluded.signatures}, {})
        written = [self.scratch / "excluded.safetensors"]
        for name, rows in inputs["shards"].items():
            listing = [{**sources[row]._asdict(), "sha256": hashes[row], "reason": reasons[row]} for row in rows]
            written.append(self.scratch / f"{name}.json")
            write_json(written[-1], {"sources": listing})
        return Outcome(written)

    def pack(self, task: Task) -> Outcome:
        name = task.arguments["name"]
        listing = read_json(self.scratch / f"{name}.json")["sources"]
        wanted = [source for source in listing if not source["reason"]]
        excluded = read_arrays(self.scratch / "excluded.safetensors")[0]["signatures"]
        packed = pack_shard(
            self.out / name, [source["path"] for source in wanted], self.how, excluded, self.context.stop
        )
        for source, key, reason in zip(wanted, packed.keys, packed.reasons, strict=True):
            source |= {"key": key, "reason": reason, "shard": name}
        write_arrays(
            self._file(task), {"signatures": packed.signatures}, {"shard": asdict(packed.shard), "sources": listing}
        )
        return Outcome([self._file(task)], [self.out / name])

    def index(self, _: Task) -> Outcome:
        if not all(self.context.ledger.is_intact(task) for task in self.context.plan.groups["pack"]):
            raise WorkError("A shard is missing, or has changed since it was packed; run the command again.")
        packs = [read_arrays(self._file(task)) for task in self.context.plan.groups["pack"]]
        sources = [{**source, "image": source["name"]} for _, about in packs for source in about["sources"]]
        left_out = [source for source in sources if source["reason"]]
        left_out += [{"image": image, "reason": reason} for image, reason in self._inputs()["missing"]]
        write_csv(self.private / LEFT_OUT, ("image", "reason"), left_out)
        stored = [source for source in sources if not source["reason"]]
        reasons = [source["reason"] for source in left_out]
        if fault := too_many_rejected(reasons, len(stored) + len(left_out), self.how.max_rejected):
            raise WorkError(f"{fault} They are listed in {self.private / LEFT_OUT}.")
        if not stored:
            raise WorkError(f"Every image was left out ({by_reason(reasons)}); check --exclude.")
        write_csv(self.private / SOURCES, ("key", "shard", "image", "patient", "sha256"), stored)
        signatures = np.concatenate([arrays["signatures"] for arrays, _ in packs]).reshape(-1, SIGNATURE)
        write_arrays(self.private / SIGNATURES, {"signatures": signatures}, {})
        shards = [Shard(**about["shard"]) for _, about in packs]
        self._remove_strays({shard.name for shard in shards})
        about = {
            **self.how.model_dump(),
            "by_patient": any(source["patient"] for source in stored),
            "left_out": by_reason(reasons),
        }
        Index(self.out, shards, about).write()
        tars = [self.out / shard.name for shard in shards]
        return Outcome(published=[*tars, self.out / INDEX, self.private / SOURCES, self.private / SIGNATURES])

    def _remove_strays(self, names: set[str]) -> None:
        """Shards of an earlier, larger set would be read by anyone who lists the folder."""
        remove_drafts(self.out)
        for path in self.out.glob("*.tar"):
            if path.name not in names and re.fullmatch(r"(train|val|test)-\d{6}\.tar", path.name):
                path.unlink()


def _reasons(sources: list[Source], hashes: list[str], files: set[str], patients: set[str]) -> list[str]:
    """Why each source stays out, or empty. A file that an excluded patient has is excluded under any name."""
    pairs = list(zip(sources, hashes, strict=True))
    theirs = {sha256 for source, sha256 in pairs if source.patient.casefold() in patients}
    # An excluded image names its patient here, even where the cohort's table does not.
    patients = patients | {source.patient.casefold() for source, sha256 in pairs if sha256 in files and source.patient}
    seen: set[str] = set()
    reasons = []
    for source, sha256 in pairs:
        if sha256 in files:
            reasons.append("excluded: an image of a labelled cohort")
        elif sha256 in theirs or source.patient.casefold() in patients:
            reasons.append("excluded: a patient of a labelled cohort")
        else:
            reasons.append("duplicate: the same bytes as another file" if sha256 in seen else "")
            seen.add(sha256)
    return reasons
