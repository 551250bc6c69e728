"""The stage that checks a new shard set, and publishes it with its index."""

import shutil
from pathlib import Path

import numpy as np

from uwfmil.cluster.step import Context, Needs, Outcome
from uwfmil.core.arrays import Array, read_arrays, write_arrays
from uwfmil.core.errors import WorkError
from uwfmil.core.files import Json
from uwfmil.core.keys import key_of, size_and_time
from uwfmil.core.messages import counted
from uwfmil.core.spreadsheet import write_csv
from uwfmil.imaging.reasons import by_reason, too_many_rejected
from uwfmil.imaging.repeats import SIGNATURE
from uwfmil.shards import PRIVATE
from uwfmil.shards.index import INDEX, STATE_FOLDER, Index, Shard
from uwfmil.shards.publish import ShardSetFolder
from uwfmil.shards.sources import LEFT_OUT, SIGNATURES, SOURCE_MAP
from uwfmil.workflows.shard.origin import ORIGIN_FILE, Origin
from uwfmil.workflows.shard.paths import ShardPaths, ShardStep
from uwfmil.workflows.shard.selection import blame_copies_of_bad_files, leaked_images, lost_images
from uwfmil.workflows.shard.steps.pack import (
    PackStep,
)

LEFT_OUT_COLUMNS = ("image", "reason")
SOURCE_MAP_COLUMNS = ("key", "shard", "image", "patient", "sha256")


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
    for record in paths.pack_records.glob("*.safetensors"):
        if record.stem not in content_keys:
            record.unlink(missing_ok=True)
