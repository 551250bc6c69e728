"""Trains and tests the head of one seed and fold."""

from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, TypeVar

import numpy as np
from safetensors import SafetensorError

from uwfmil.cluster.ledger import Ledger
from uwfmil.cluster.step import Needs, Outcome
from uwfmil.cohort.subsets import fitted_rows
from uwfmil.core.arrays import is_whole, read_arrays, write_arrays
from uwfmil.core.files import DamagedFile
from uwfmil.core.keys import key_of
from uwfmil.core.machine import cores
from uwfmil.core.messages import counted, say
from uwfmil.core.stop import Stop
from uwfmil.core.version import REVISIONS
from uwfmil.encoders.weights import Weights
from uwfmil.features.store import ArrayStore
from uwfmil.migrations.run_outputs import has_held_out
from uwfmil.mil.saved.label_source import label_source_of
from uwfmil.workflows.sweep.feature_set import FeatureSet, ResolvedFeatures, missing_from
from uwfmil.workflows.sweep.folder import SweepFolder, SweepStep

if TYPE_CHECKING:
    from uwfmil.mil.training import Run


Done = TypeVar("Done")
MOST_MENDED = 512


class HeadStep(SweepStep):
    stage = "head"
    default_needs = Needs("process", minutes=120)

    dataset: str
    cohort: str
    data: str  # the split's identity
    split: str  # and its key
    features: FeatureSet
    cached: bool  # false where fine-tuning recomputes the frozen blocks
    target: str = ""  # where the data set has several
    variant: str
    model_folder: str = ""  # under models/: its data set, target, encoder and variant, as file names
    place: int = 0  # of its encoder and variant, among the study's
    seed: int
    fold: int
    fraction: float = 1.0  # of the training and validation patients
    checkpoint_seconds: float
    # The first release kept no validation outputs. Its runs stand, unless the study has a use for those.
    needs_validation: bool = False

    @property
    def encoder(self) -> str:
        return self.features.weights.name

    @property
    def device(self) -> str:
        """Ridge regression is NumPy's work."""
        return "cpu" if self.features.method.head.is_ridge else self.features.device

    def group(self) -> str:
        return self.family() + ("" if self.device == self.features.device else "-cpu")

    def family(self) -> str:
        """The heads that read the same features."""
        return f"head/{self.dataset}/{self.encoder}/{self.features.key()[:6]}{'' if self.cached else '-recomputed'}"

    def name(self) -> str:
        data = f"{self.dataset}/{self.target}" if self.target else self.dataset
        variant = "/".join(filter(None, (self.variant, self._share)))
        return f"head/{data}/{self.encoder}/{variant}/seed{self.seed}/fold{self.fold}"

    @property
    def _share(self) -> str:
        return f"fraction{self.fraction:g}" if self.fraction < 1 else ""

    def needs(self) -> Needs:
        return self.default_needs._replace(gpu=self.device != "cpu")

    def key(self) -> str:
        return key_of(self.name(), key_of(REVISIONS["head"], self.data, self.features.key(), self._recipe()))

    def is_still_valid(self, ledger: Ledger) -> bool:
        def outputs() -> Path:
            return Path(ledger.folder.parent, ledger.result(self.key())["outputs"])

        try:
            is_lacking = self.needs_validation and not has_held_out(outputs())
            return not is_lacking and self.features.has_same_weights(lambda: read_arrays(outputs(), ())[1]["weights"])
        except (DamagedFile, SafetensorError):
            return False

    def _recipe(self) -> tuple[object, ...]:
        method = self.features.method
        return method.head, method.encode.pooling, method.finetune.learning_rate

    def work(self, folder: SweepFolder, stop: Stop) -> Outcome:
        import torch

        from uwfmil.mil.fit import Checkpointing
        from uwfmil.mil.run import execute

        here = self.features.resolve(folder, self.device)
        run = self.run_of(folder, here)
        key = self._content_key(run, here.features)
        name = f"seed{self.seed}-fold{self.fold}-{key[:10]}.safetensors"
        model = folder.model_file(f"{self.model_folder}/{self._share}", name)
        outputs = folder.path("outputs", key)
        encoder = _keep_encoder(folder, here.weights)
        is_there = is_whole(model, "model") and is_whole(outputs)
        if not is_there or (self.needs_validation and not has_held_out(outputs)):
            # One thread is the fastest for steps this small, and gives the same bits in any allocation.
            torch.set_num_threads(cores() if here.method.finetune.blocks else 1)
            checkpoint = folder.path("checkpoints", key_of(self.name(), key))
            saving = Checkpointing(checkpoint, self.checkpoint_seconds, stop)
            self.mending(folder, here, stop, lambda: execute(run, saving, model, outputs, encoder))
        paths = {"model": str(model.relative_to(folder.out)), "outputs": str(outputs.relative_to(folder.out))}
        return Outcome([model, outputs, *filter(None, [encoder])], result=paths)

    def mending(self, folder: SweepFolder, here: ResolvedFeatures, stop: Stop, work: Callable[[], Done]) -> Done:
        """Makes again what fails its check. After a purge, that is left to the encode tasks, which share it out."""
        try:
            return work()
        except DamagedFile:
            examples, (audit, facts) = folder.cohort(self.cohort).examples, folder.split(self.split)
            store = here.features if self.cached else here.prepared
            lacking = missing_from(store, {facts[row]["sha256"]: examples[row].image.path for row in audit.usable})
            # Features from a CPU must not be put among a GPU's.
            if len(lacking) > MOST_MENDED or self.features.device != here.device.type:
                store.mark_changed(lacking)
                raise
        say(f"The cache failed its check for {counted(len(lacking), 'image')}; making that again.")
        (here.encode if self.cached else here.prepare)(lacking, stop)
        return work()

    def run_of(self, folder: SweepFolder, here: ResolvedFeatures) -> "Run":
        from uwfmil.mil.fit import Part, Problem
        from uwfmil.mil.training import Run

        cohort, (audit, facts) = folder.cohort(self.cohort).by_target[self.target], folder.split(self.split)
        audit = audit.of(cohort)
        parts = fitted_rows(cohort, audit, self.fold, self.seed, self.fraction)
        train, val = (Part(np.array(rows), np.array(cohort.labels(rows))) for rows in parts)
        return Run(
            method=here.method,
            problem=Problem(cohort.target.fitted_to(train.labels), train, val, self.seed),
            columns=cohort.columns,
            labels=label_source_of(cohort, self.target),
            test_rows=np.array(audit.folds[self.fold]["test"]),
            groups=np.array(audit.groups),
            facts=facts,
            weights=here.weights,
            precision=here.precision,
            prepared=here.prepared,
            features=here.features if self.cached else None,
            encoder=here.encoder,
            device=here.device,
        )

    def _content_key(self, run: "Run", features: ArrayStore) -> str:
        target, train, val, seed = run.problem
        fitted = [(run.hashes(rows), labels.tolist()) for rows, labels in (train, val)]
        groups = np.unique(run.groups[run.seen], return_inverse=True)[1]
        data = fitted, groups.tolist(), run.hashes(run.test_rows), target.classes, target.task, *run.columns
        return key_of(REVISIONS["head"], features.key, run.weights.pooling, self._recipe(), data, seed)


def _keep_encoder(folder: SweepFolder, weights: Weights) -> Path | None:
    from uwfmil.mil.saved.model_file import carried_encoder

    if not is_whole(path := folder.encoder_file(weights), "model"):
        if not (carried := carried_encoder(weights)):
            return None
        write_arrays(path, carried, {}, "model")
    return path
