"""The stage that settles which images go into each shard."""

from uwfmil.cluster.step import Context, Needs, Outcome
from uwfmil.core.arrays import read_arrays, write_arrays
from uwfmil.core.files import write_json
from uwfmil.core.keys import key_of
from uwfmil.features.prepare import Manifest
from uwfmil.shards.layout import SourceFile
from uwfmil.workflows.shard.paths import ShardStep
from uwfmil.workflows.shard.selection import reasons_to_leave_out
from uwfmil.workflows.shard.steps.scan import ScanStep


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
