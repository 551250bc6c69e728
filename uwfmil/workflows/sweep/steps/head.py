"""The stage that fits and tests the model of one seed and fold."""

from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
from safetensors import SafetensorError

from uwfmil.cluster.ledger import Ledger
from uwfmil.cluster.step import Needs, Outcome
from uwfmil.cohort.cohort import UsableImage
from uwfmil.cohort.fellows import fellow_rows
from uwfmil.cohort.subsets import fitted_rows
from uwfmil.core.arrays import Array, is_whole, read_arrays, write_arrays
from uwfmil.core.files import DamagedFile
from uwfmil.core.keys import key_of
from uwfmil.core.machine import cores
from uwfmil.core.messages import counted, say
from uwfmil.core.stop import Stop
from uwfmil.core.version import REVISIONS
from uwfmil.encoders.weights import Weights
from uwfmil.features.store import ArrayStore
from uwfmil.migrations.run_outputs import has_arrays
from uwfmil.stats.fellow_eye import fellows_among
from uwfmil.workflows.sweep.feature_set import FeatureSet, ResolvedFeatures, missing_from
from uwfmil.workflows.sweep.folder import RunPlace, SweepFolder, SweepStep

if TYPE_CHECKING:
    from uwfmil.mil.run import Run

MAX_REPAIRED = 512  # images. After a larger loss the encode tasks make them again, since they share the work out


class HeadStep(SweepStep):
    """One run of a sweep: an encoder and variant, on one fold, with one seed."""

    stage = "head"
    default_needs = Needs("process", minutes=120)

    dataset: str
    cohort: str
    data: str  # the split's data key
    split: str  # and its task's key
    features: FeatureSet
    cached: bool  # false where fine-tuning starts from the pixels
    target: str = ""  # where the data set has several
    labels_key: str = ""  # of the columns, map and drop that gave the labels, which the model's card records
    fellows_key: str = ""  # of which examples are fellow eyes, where the head uses them
    variant: str
    model_folder: str = ""  # under models/: its data set, target, encoder and variant, as file names
    arm_number: int = 0  # of its encoder and variant, in the study's order
    seed: int
    fold: int
    fraction: float = 1.0  # of the training and validation patients
    checkpoint_seconds: float
    # Arrays that the study has a use for. A finished run whose outputs lack one is fitted again.
    required_outputs: tuple[str, ...] = ()

    @property
    def encoder(self) -> str:
        return self.features.weights.name

    @property
    def device(self) -> str:
        if self.features.method.head.solver.uses_gpu:
            return self.features.device
        return "cpu"

    def group(self) -> str:
        if self.device == self.features.device:
            return self.family()
        return f"{self.family()}-cpu"

    def family(self) -> str:
        """Names the heads that read the same features."""
        family = f"head/{self.dataset}/{self.encoder}/{self.features.key()[:10]}"
        if self.cached:
            return family
        return f"{family}-recomputed"

    def name(self) -> str:
        return self._place.task_name(self.stage, self.dataset, self.target, self.encoder, self.variant)

    @property
    def _place(self) -> RunPlace:
        return RunPlace(self.seed, self.fold, self.fraction)

    def needs(self) -> Needs:
        needs = self.default_needs._replace(gpu=self.device != "cpu")
        if self.features.method.tunes_whole_encoder:
            # The cores read pixels ahead. The memory holds a checkpoint as it is written: four copies of the network.
            return needs._replace(minutes=240, cpus=4, memory_gb=24)
        return needs

    def key(self) -> str:
        inputs = key_of(REVISIONS["head"], self.data, self.features.key(), self._head_settings())
        if self.fellows_key:
            inputs = key_of(inputs, self.fellows_key)
        return key_of(self.name(), inputs, self.labels_key, *self._calibration_revision())

    def _head_settings(self) -> tuple[object, ...]:
        """The settings that change a head and not its features."""
        method = self.features.method
        return method.head, method.encode.pooling, method.finetune.learning_rate

    def _calibration_revision(self) -> list[int]:
        """It is in the keys of those heads alone whose probabilities are fitted, so the others are never redone."""
        settings = self.features.method.head
        if settings.calibrate or settings.solver.fits_probabilities:
            return [REVISIONS["calibration"]]
        return []

    def is_still_valid(self, ledger: Ledger) -> bool:
        def outputs() -> Path:
            return Path(ledger.folder.parent, ledger.result(self.key())["outputs"])

        def weights_hash() -> str:
            _, about = read_arrays(outputs(), ())
            return about["weights"]

        try:
            if self.required_outputs and not has_arrays(outputs(), self.required_outputs):
                return False
            return self.features.has_same_weights(weights_hash)
        except (DamagedFile, SafetensorError):
            return False

    def work(self, folder: SweepFolder, stop: Stop) -> Outcome:
        import torch

        from uwfmil.mil.problem import Checkpointing
        from uwfmil.mil.run import execute
        from uwfmil.mil.saved.model_file import correct_label_source

        resolved = self.features.resolve(folder, self.device)
        run = self.run_of(folder, resolved)
        training_key = self._training_key(run, resolved.features)
        key = training_key
        if self._calibration_revision():
            key = key_of(training_key, *self._calibration_revision())
        model = folder.model_file(self.model_folder, self._place, key)
        outputs = folder.path("outputs", key)
        encoder = _keep_encoder(folder, resolved.weights)

        if not self._is_written(model, outputs):
            # One thread is the fastest for a head's small steps, and gives the same bits in any allocation.
            torch.set_num_threads(cores() if resolved.method.tunes_encoder else 1)
            checkpoint = folder.path("checkpoints", key_of(self.name(), training_key))
            checkpointing = Checkpointing(checkpoint, self.checkpoint_seconds, stop)
            try:
                execute(run, checkpointing, model, outputs, encoder)
            except DamagedFile:
                if not self._repair_cache(folder, resolved, stop):
                    raise
                execute(run, checkpointing, model, outputs, encoder)
        correct_label_source(model, run.labels)

        paths = {"model": str(model.relative_to(folder.out)), "outputs": str(outputs.relative_to(folder.out))}
        return Outcome([model, outputs, *filter(None, [encoder])], result=paths)

    def _is_written(self, model: Path, outputs: Path) -> bool:
        if not (is_whole(model, "model") and is_whole(outputs)):
            return False
        return has_arrays(outputs, self.required_outputs)

    def _repair_cache(self, folder: SweepFolder, resolved: ResolvedFeatures, stop: Stop) -> bool:
        """Makes again the cached images that fail their check. Returns false if it leaves that to the encode tasks."""
        paths = {facts["sha256"]: file.path for images in self._usable_images(folder) for file, facts in images}
        store = resolved.features if self.cached else resolved.prepared
        damaged = missing_from(store, paths)
        # Features from a CPU must not be put among a GPU's.
        if len(damaged) > MAX_REPAIRED or self.features.device != resolved.device.type:
            store.mark_changed(damaged)
            return False
        say(f"The cache failed its check for {counted(len(damaged), 'image')}; making that again.")
        if self.cached:
            resolved.encode(damaged, stop)
        else:
            resolved.prepare(damaged, stop)
        return True

    def _usable_images(self, folder: SweepFolder) -> list[list[UsableImage]]:
        """For each example, those that its bag is made of."""
        _, facts = folder.split(self.split)
        return folder.cohort(self.cohort).usable_images(facts)

    def run_of(self, folder: SweepFolder, resolved: ResolvedFeatures) -> "Run":
        from uwfmil.mil.problem import Part, Problem
        from uwfmil.mil.run import Run
        from uwfmil.mil.saved.label_source import label_source_of

        cohort = folder.cohort(self.cohort).by_target[self.target]
        shared_audit, _ = folder.split(self.split)
        audit = shared_audit.of(cohort)
        train_rows, val_rows = fitted_rows(cohort, audit, self.fold, self.seed, self.fraction)
        train = Part(np.array(train_rows), np.array(cohort.labels(train_rows)))
        val = Part(np.array(val_rows), np.array(cohort.labels(val_rows)))
        target = cohort.target.fitted_to(train.labels)
        fellows = fellow_rows(cohort.examples) if resolved.method.head.fellow_eye else ()
        return Run(
            problem=Problem(resolved.method, target, train, val, np.array(audit.groups), self.seed, fellows),
            test_rows=np.array(audit.folds[self.fold]["test"]),
            image_facts=[[image.facts for image in images] for images in self._usable_images(folder)],
            columns=cohort.columns,
            labels=label_source_of(cohort, self.target),
            weights=resolved.weights,
            precision=resolved.precision,
            prepared=resolved.prepared,
            features=resolved.features if self.cached else None,
            load_encoder=resolved.encoder,
            device=resolved.device,
        )

    def _training_key(self, run: "Run", features: ArrayStore) -> str:
        """It comes from content alone, so a moved or renamed study finds its finished runs."""
        problem = run.problem

        def images_of(rows: Array) -> list[str]:
            return ["+".join(run.hashes[row]) for row in rows]

        fitted = [(images_of(part.rows), part.labels.tolist()) for part in (problem.train, problem.val)]
        _, groups = np.unique(problem.groups[run.seen_rows], return_inverse=True)
        target = problem.target
        data = fitted, groups.tolist(), images_of(run.test_rows), target.classes, target.task, *run.columns
        if problem.fellows:
            data = (*data, [fellows_among(rows, problem.fellows) for rows in (run.seen_rows, run.test_rows)])
        return key_of(REVISIONS["head"], features.key, run.weights.pooling, self._head_settings(), data, problem.seed)


def _keep_encoder(folder: SweepFolder, weights: Weights) -> Path | None:
    """Keeps one copy, for all the sweep's models, of an encoder that cannot be fetched again."""
    from uwfmil.mil.saved.model_file import carried_encoder

    path = folder.encoder_file(weights)
    if is_whole(path, "model"):
        return path
    carried = carried_encoder(weights)
    if not carried:
        return None
    write_arrays(path, carried, {}, "model")
    return path
