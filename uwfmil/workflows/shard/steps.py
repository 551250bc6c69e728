"""The steps that make a shard set: scan, select, pack and index. Only the last one replaces a file of the old set."""

import shutil
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Literal

import numpy as np

from uwfmil.cluster.step import Context, Needs, Outcome, Step
from uwfmil.core.arrays import Array, is_whole, read_arrays, write_arrays
from uwfmil.core.errors import WorkError
from uwfmil.core.files import Json, read_json, write_json
from uwfmil.core.iterables import map_ahead
from uwfmil.core.keys import hash_file, key_of, size_and_time, stamp_of
from uwfmil.core.machine import cores
from uwfmil.core.messages import counted
from uwfmil.core.spreadsheet import write_csv
from uwfmil.core.stop import Stop
from uwfmil.core.version import REVISIONS
from uwfmil.features.prepare import Inspected, Manifest, inspect_image
from uwfmil.imaging.pixels import content_hash, unreadable_source
from uwfmil.imaging.reasons import by_reason, too_many_rejected
from uwfmil.imaging.repeats import SIGNATURE
from uwfmil.shards import PRIVATE
from uwfmil.shards.index import INDEX, STATE_FOLDER, Index, Shard
from uwfmil.shards.layout import SourceFile
from uwfmil.shards.pack import PackedShard, pack_shard
from uwfmil.shards.publish import ShardSetFolder
from uwfmil.shards.settings import Sharding
from uwfmil.shards.sources import LEFT_OUT, SIGNATURES, SOURCE_MAP
from uwfmil.workflows.shard.origin import ORIGIN_FILE, Origin
from uwfmil.workflows.shard.selection import blame_copies_of_bad_files, leaked_images, lost_images, reasons_to_leave_out

LEFT_OUT_COLUMNS = ("image", "reason")
SOURCE_MAP_COLUMNS = ("key", "shard", "image", "patient", "sha256")


def inputs_file(state: Path, key: str) -> Path:
    """The planner's list of the images, and of the shard that each goes into."""
    return state / "inputs" / f"{key}.json"


@dataclass(frozen=True)
class ShardPaths:
    """Where the steps of one plan keep their files."""

    state: Path  # OUT/private/state
    set_key: str

    @property
    def out(self) -> Path:
        return self.state.parent.parent

    @property
    def work(self) -> Path:
        return self.state / "work" / self.set_key

    def arrays(self, name: str) -> Path:
        return self.work / f"{name}.safetensors"

    def selection(self, tar: str) -> Path:
        return self.work / f"{tar}.json"

    def draft_tar(self, tar: str) -> Path:
        """Under a suffix that no reader of shards picks up."""
        return (self.work / tar).with_suffix(".draft")

    def pack_record(self, content_key: str) -> Path:
        """What packing certain images gave. It outlives the plan, since copying a project changes every task's key."""
        return self.state / "packed" / f"{content_key}.safetensors"


class ShardStep(Step):
    """What the four steps have in common."""

    inputs: str  # the key of `inputs_file`
    settings: Sharding

    def recipe_key(self) -> str:
        """All that decides a shard's bytes, apart from its images."""
        return key_of(REVISIONS["shard"], REVISIONS["prepare"], self.settings.identity())

    def set_key(self) -> str:
        return key_of(self.recipe_key(), self.inputs)

    def paths(self, context: Context) -> ShardPaths:
        # Every plan writes the same file names, so only the latest may go on.
        if self.key() not in context.ledger.current()[0].by_key:
            raise WorkError("These shards have been submitted again with other images or settings.")
        return ShardPaths(context.ledger.folder, self.set_key())

    def read_inputs(self, context: Context) -> Json:
        return read_json(inputs_file(context.ledger.folder, self.inputs))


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
            return _hash_image(SourceFile(*row).path)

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


class SelectStep(ShardStep):
    """Lists each shard's sources, and marks the duplicates and those that --exclude names."""

    stage = "select"
    default_needs = Needs(memory_gb=4)

    def key(self) -> str:
        return key_of(self.set_key(), "select")

    def run(self, context: Context) -> Outcome:
        paths = self.paths(context)
        inputs = self.read_inputs(context)
        hashes = []
        excluded_scans = []
        for task, scan in context.plan.steps(ScanStep):
            if scan.kind == "sources":
                hashes += read_arrays(paths.arrays(task.key))[1]["hashes"]
            else:
                excluded_scans.append(paths.arrays(task.key))
        excluded = Manifest.read(excluded_scans)
        excluded_hashes = {facts["sha256"] for facts in excluded.facts}

        sources = [SourceFile(*row) for row in inputs["sources"]]
        reasons = reasons_to_leave_out(sources, hashes, excluded_hashes, set(inputs["excluded_patients"]))

        about = {"key": key_of(sorted(excluded_hashes))}
        write_arrays(paths.arrays("excluded"), {"signatures": excluded.signatures}, about)
        for tar, rows in inputs["shards"].items():
            selection = [{**sources[row]._asdict(), "sha256": hashes[row], "reason": reasons[row]} for row in rows]
            write_json(paths.selection(tar), {"sources": selection})
        return Outcome([paths.arrays("excluded"), *map(paths.selection, inputs["shards"])])


class PackStep(ShardStep):
    """Writes one tar, unless the one in place was made from the same content."""

    stage = "pack"
    default_needs = Needs("process", cpus=4, memory_gb=4)

    tar: str
    pillow_png: bool = False

    def name(self) -> str:
        return f"pack/{self.tar}"

    def key(self) -> str:
        return key_of(self.set_key(), self.tar)

    def run(self, context: Context) -> Outcome:
        paths = self.paths(context)
        sources = read_json(paths.selection(self.tar))["sources"]
        wanted = [source for source in sources if not source["reason"]]
        excluded, about_excluded = read_arrays(paths.arrays("excluded"))
        hashes = [source["sha256"] for source in wanted]
        content_key = key_of(self.recipe_key(), self.pillow_png, self.tar, hashes, about_excluded["key"])

        path = paths.out / self.tar
        packed = _read_pack_record(paths.pack_record(content_key))
        if not (packed and _holds(path, packed.shard)):
            path, packed = self._pack(paths, wanted, excluded["signatures"], context.stop)
            _write_pack_record(paths.pack_record(content_key), packed)

        for source, key, reason in zip(wanted, packed.keys, packed.reasons, strict=True):
            source |= {"key": key, "reason": reason, "shard": self.tar}
        shard = replace(packed.shard, stamp=size_and_time(path))
        about = {"shard": asdict(shard), "sources": sources, "content_key": content_key}
        write_arrays(paths.arrays(self.key()), {"signatures": packed.signatures}, about)
        return Outcome([paths.arrays(self.key())], [path])

    def _pack(self, paths: ShardPaths, wanted: list[Json], excluded: Array, stop: Stop) -> tuple[Path, PackedShard]:
        """Also returns where the tar lies: it stays a draft if there is an old set to keep."""
        draft = paths.draft_tar(self.tar)
        final = paths.out / self.tar
        files = [source["path"] for source in wanted]
        packed = pack_shard(draft, files, self.settings, excluded, stop, self.pillow_png)
        _require_unchanged(wanted)
        if _holds(final, packed.shard):
            draft.unlink(missing_ok=True)
            return final, packed
        if final.exists() or (paths.out / INDEX).exists():
            return draft, packed
        return draft.replace(final), packed


class IndexStep(ShardStep):
    """Checks the new set as a whole, and only then puts it in the place of the old one."""

    stage = "index"
    default_needs = Needs(memory_gb=4)

    origin: Origin | None = None  # only a plan of an earlier release has none
    overwrite: bool = False

    def key(self) -> str:
        return key_of(self.set_key(), "index", self.settings.max_rejected)

    def run(self, context: Context) -> Outcome:
        paths = self.paths(context)
        folder = ShardSetFolder(paths.out)
        folder.finish_publishing()  # of an attempt that was killed

        packs = [read_arrays(paths.arrays(task.key)) for task in context.plan.groups[PackStep.stage]]
        shards = [Shard(**about["shard"]) for _, about in packs]
        drafts = _draft_tars(paths, shards)
        rows = self._rows(context, [about for _, about in packs])
        self._check(paths, rows)

        signatures = np.concatenate([arrays["signatures"] for arrays, _ in packs]).reshape(-1, SIGNATURE)
        drafts |= self._draft_records(paths.work, shards, rows, signatures)
        tars = [shard.name for shard in shards]
        folder.publish(drafts, tars)
        _remove_earlier_work(paths, {about["content_key"] for _, about in packs})

        names = [*tars, INDEX, f"{PRIVATE}/{SOURCE_MAP}", f"{PRIVATE}/{SIGNATURES}"]
        return Outcome(published=[paths.out / name for name in names])

    def _rows(self, context: Context, packs: list[Json]) -> list[Json]:
        """One for each image that was listed. Its `reason` is empty if it is stored."""
        rows = []
        for pack in packs:
            rows += [{**source, "image": source["name"]} for source in pack["sources"]]
        for image, reason in self.read_inputs(context)["missing"]:
            rows.append({"image": image, "reason": reason, "sha256": ""})
        blame_copies_of_bad_files(rows)
        return rows

    def _check(self, paths: ShardPaths, rows: list[Json]) -> None:
        private = paths.out / PRIVATE
        has_old_set = (private / SOURCE_MAP).is_file()

        def refusal(problem: str, culprits: list[Json]) -> WorkError:
            listing = paths.state / "refused.csv" if has_old_set else private / LEFT_OUT
            write_csv(listing, LEFT_OUT_COLUMNS, culprits)
            kept = " The shards that were there are kept." if has_old_set else ""
            return WorkError(f"{problem} They are listed in {listing}.{kept}")

        left_out = [row for row in rows if row["reason"]]
        reasons = [row["reason"] for row in left_out]
        problem = too_many_rejected(reasons, len(rows), self.settings.max_rejected)
        if problem:
            raise refusal(problem, left_out)
        if len(left_out) == len(rows):
            raise refusal(f"Every image was left out ({by_reason(reasons)}); check --exclude.", left_out)
        if self.overwrite or not has_old_set:
            return

        lost = lost_images(private, rows)
        if lost:
            raise refusal(
                f"The new shards would lose {counted(len(lost), 'image')} whose files are now missing or damaged; "
                "restore the files, or pass --overwrite to go on without them.",
                lost,
            )
        leaked = leaked_images(private, rows)
        if leaked:
            raise refusal(
                f"The new shards would gain {counted(len(leaked), 'image')} that --exclude used to keep out; "
                "restore the excluded cohort's files, or pass --overwrite to let them in.",
                leaked,
            )

    def _draft_records(self, work: Path, shards: list[Shard], rows: list[Json], signatures: Array) -> dict[str, Path]:
        """Writes the index and the private records into `work`. Returns them by their names in the set."""
        stored = [row for row in rows if not row["reason"]]
        left_out = [row for row in rows if row["reason"]]
        write_csv(work / SOURCE_MAP, SOURCE_MAP_COLUMNS, stored)
        write_csv(work / LEFT_OUT, LEFT_OUT_COLUMNS, left_out)
        write_arrays(work / SIGNATURES, {"signatures": signatures}, {})
        drafts = {f"{PRIVATE}/{name}": work / name for name in (SOURCE_MAP, LEFT_OUT, SIGNATURES)}

        assert self.origin
        self.origin.write(work / ORIGIN_FILE)
        drafts[f"{STATE_FOLDER}/{ORIGIN_FILE}"] = work / ORIGIN_FILE

        about = self.settings.model_dump()
        about["by_patient"] = any(row["patient"] for row in stored)
        about["left_out"] = by_reason(row["reason"] for row in left_out)
        Index(work, shards, about).write()
        drafts[INDEX] = work / INDEX
        return drafts


def _hash_image(path: str) -> str:
    try:
        return content_hash(Path(path))
    except OSError as error:
        raise unreadable_source(error) from None


def _require_unchanged(sources: list[Json]) -> None:
    """A file that changed after it was hashed would be recorded under the hash of other bytes."""
    for source in sources:
        if stamp_of(source["path"]) != source["stamp"] and _hash_image(source["path"]) != source["sha256"]:
            raise WorkError("An image changed while it was being packed; run the command again once copying has ended.")


def _holds(path: Path, shard: Shard) -> bool:
    return path.is_file() and path.stat().st_size == shard.bytes and hash_file(path) == shard.sha256


def _write_pack_record(path: Path, packed: PackedShard) -> None:
    about = {"shard": asdict(packed.shard), "keys": packed.keys, "reasons": packed.reasons}
    write_arrays(path, {"signatures": packed.signatures}, about)


def _read_pack_record(path: Path) -> PackedShard | None:
    if not is_whole(path):
        return None
    arrays, about = read_arrays(path)
    return PackedShard(Shard(**about["shard"]), about["keys"], about["reasons"], arrays["signatures"])


def _draft_tars(paths: ShardPaths, shards: list[Shard]) -> dict[str, Path]:
    """The tars that are not yet in place, by name. Each of the others must be as its pack step left it."""

    def is_as_packed(path: Path, shard: Shard) -> bool:
        return path.is_file() and size_and_time(path) == shard.stamp

    drafts = {}
    for shard in shards:
        if is_as_packed(paths.draft_tar(shard.name), shard):
            drafts[shard.name] = paths.draft_tar(shard.name)
        elif not is_as_packed(paths.out / shard.name, shard):
            raise WorkError("A shard is missing, or has changed since it was packed; run the command again.")
    return drafts


def _remove_earlier_work(paths: ShardPaths, content_keys: set[str]) -> None:
    """A plan that was refused or given up can have left a whole set of drafts."""
    for work in paths.work.parent.iterdir():
        if work != paths.work:
            shutil.rmtree(work, ignore_errors=True)
    for record in (paths.state / "packed").glob("*.safetensors"):
        if record.stem not in content_keys:
            record.unlink(missing_ok=True)
