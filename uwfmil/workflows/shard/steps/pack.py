"""The stage that packs one shard, and the records by which it knows a shard that needs no packing again."""

from dataclasses import asdict, replace
from pathlib import Path

from uwfmil.cluster.step import Context, Needs, Outcome
from uwfmil.core.arrays import Array, is_whole, read_arrays, write_arrays
from uwfmil.core.errors import WorkError
from uwfmil.core.files import Json, read_json
from uwfmil.core.keys import hash_file, key_of, size_and_time, stamp_of
from uwfmil.core.stop import Stop
from uwfmil.shards.index import INDEX, Shard
from uwfmil.shards.pack import PackedShard, pack_shard
from uwfmil.workflows.shard.paths import ShardPaths, ShardStep
from uwfmil.workflows.shard.steps.scan import hash_image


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


def _require_unchanged(sources: list[Json]) -> None:
    """A file that changed after it was hashed would be recorded under the hash of other bytes."""
    for source in sources:
        if stamp_of(source["path"]) != source["stamp"] and hash_image(source["path"]) != source["sha256"]:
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
