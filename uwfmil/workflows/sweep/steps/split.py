"""Checks a data set's pixels, and deals its folds."""

from pathlib import Path

from uwfmil.cluster.step import Outcome
from uwfmil.cohort.audit import Audit, audit_pixels
from uwfmil.cohort.cohort import Cohort
from uwfmil.cohort.crossing import written_patients
from uwfmil.core.keys import key_of
from uwfmil.core.stop import Stop
from uwfmil.features.prepare import Manifest
from uwfmil.imaging.reasons import by_reason
from uwfmil.pretrain.probe.images import Probed, probe_notes
from uwfmil.shards.sources import in_shards, overlap_note
from uwfmil.workflows.sweep.folder import SweepFolder, SweepStep


class SplitStep(SweepStep):
    """Looks for repeats and overlap among a data set's prepared images, and assigns its examples to folds."""

    stage = "split"

    dataset: str
    cohort: str  # its key
    first_cohort: str = ""  # the key that it has with each file at its first path, which a move does not change
    data_key: str  # of what the heads depend on. The step also runs again for a new note or subgroup column
    manifests: list[str]  # the keys of the prepare steps
    shards: dict[str, str]  # by encoder: what it pretrained on
    probes: dict[str, tuple[Path, str]] = {}  # by encoder: the run that has a record of its probe, and its hash

    def group(self) -> str:
        return f"split/{self.dataset}"

    def key(self) -> str:
        return key_of(self.group(), self.data_key, self.first_cohort, self.shards, self.probes)

    def work(self, folder: SweepFolder, stop: Stop) -> Outcome:
        cohort = folder.cohort(self.cohort)
        manifest = self._manifest_of(cohort, folder)
        audit = audit_pixels(cohort, manifest.facts, manifest.signatures)
        audit.require_sound(self.dataset)
        audit.notes += self._pretraining_notes(cohort, manifest, audit)

        notes = list(audit.notes)
        if audit.rejected:
            notes.insert(0, f"Left out: {by_reason(reason for _, reason in audit.rejected)}; see rejected.csv.")
        return Outcome(cached=[folder.write_split(self.key(), audit, manifest.facts)], result={"notes": notes})

    def _manifest_of(self, cohort: Cohort, folder: SweepFolder) -> Manifest:
        """With a row for each image, in order. A data set that pairs two others uses only some of theirs."""
        prepared = Manifest.read([folder.path("prepared", key) for key in self.manifests])
        row_of = {facts["first"]: row for row, facts in enumerate(prepared.facts)}
        rows = [row_of[image.first_path or image.path] for image in cohort.images]
        return Manifest([prepared.facts[row] for row in rows], prepared.signatures[rows])

    def _pretraining_notes(self, cohort: Cohort, manifest: Manifest, audit: Audit) -> list[str]:
        """Which of these images an encoder has already seen, in its shards or in its probe."""
        hashes = [facts["sha256"] for facts in manifest.facts]
        patient_of = written_patients(cohort)
        patients = [patient_of[row] for row in cohort.image_owners]
        test_rows: set[int] = set()
        for fold in audit.folds:
            test_rows.update(fold["test"])
        test_images = [image for image, row in enumerate(cohort.image_owners) if row in test_rows]

        notes = []
        for encoder, shards in self.shards.items():
            is_seen = in_shards(Path(shards), hashes, patients, manifest.signatures)  # (images,)
            if not is_seen.any():
                continue
            note = overlap_note(f"The pretraining set of {encoder}", int(is_seen.sum()))
            if len(audit.folds) == 1:  # with several folds, every image is a test image
                note += f" Test images among them: {int(is_seen[test_images].sum()):,}."
            notes.append(note)
        for encoder, (run, _) in self.probes.items():
            notes += probe_notes(encoder, run, Probed(hashes, patients, manifest.signatures), test_images)
        return notes
