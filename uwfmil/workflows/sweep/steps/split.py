"""Checks a data set's pixels, and deals its folds."""

from pathlib import Path

from uwfmil.cluster.step import Outcome
from uwfmil.cohort.audit import audit_pixels
from uwfmil.cohort.crossing import written_patients
from uwfmil.core.config import added
from uwfmil.core.keys import key_of
from uwfmil.core.stop import Stop
from uwfmil.features.prepare import Manifest
from uwfmil.imaging.reasons import by_reason
from uwfmil.pretrain.probe.images import Probed, probe_notes
from uwfmil.shards.sources import in_shards, overlap_note
from uwfmil.workflows.sweep.folder import SweepFolder, SweepStep


class SplitStep(SweepStep):
    stage = "split"

    dataset: str
    cohort: str
    unmoved: str = ""  # the cohort's key where it first lay
    identity: str  # what the heads depend on. The step also runs again for a new note or subgroup column
    manifests: list[str]
    shards: dict[str, str]  # by encoder: what it pretrained on
    probes: dict[str, tuple[Path, str]] = added({})  # by encoder: the run that has a record of its probe, and its hash

    def group(self) -> str:
        return f"split/{self.dataset}"

    def key(self) -> str:
        return key_of(self.group(), self.identity, self.unmoved or self.cohort, self.shards, *self.probes.items())

    def work(self, folder: SweepFolder, stop: Stop) -> Outcome:
        cohort = folder.cohort(self.cohort)
        manifest = Manifest.read([folder.path("prepared", key) for key in self.manifests])
        places = {fact.get("first", fact["path"]): place for place, fact in enumerate(manifest.facts)}
        order = [places[example.image.first_path or example.image.path] for example in cohort.examples]
        facts, signatures = [manifest.facts[place] for place in order], manifest.signatures[order]
        audit = audit_pixels(cohort, facts, signatures)
        audit.require_sound(self.dataset)
        hashes, patients = [fact["sha256"] for fact in facts], written_patients(cohort)
        for encoder, shards in self.shards.items():
            if (seen := in_shards(Path(shards), hashes, patients, signatures)).any():
                note = overlap_note(f"The pretraining set of {encoder}", int(seen.sum()))
                tested = sum(bool(seen[row]) for fold in audit.folds for row in fold["test"])
                audit.notes.append(f"{note} Test images among them: {tested:,}." if len(audit.folds) == 1 else note)
        for encoder, (run, _) in self.probes.items():
            test_rows = sorted({row for fold in audit.folds for row in fold["test"]})
            audit.notes += probe_notes(encoder, run, Probed(hashes, patients, signatures), test_rows)
        left_out = by_reason(reason for _, reason in audit.rejected)
        notes = [f"Left out: {left_out}; see rejected.csv.", *audit.notes] if left_out else audit.notes
        return Outcome([folder.keep_split(self.key(), audit, facts)], result={"notes": notes})
