"""The stage that fits the covariates of one run: alone, or beside a head that has finished."""

from dataclasses import asdict
from importlib.metadata import version
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from uwfmil.cluster.ledger import Ledger
from uwfmil.cluster.step import Needs, Outcome
from uwfmil.cohort.covariates.variants import NO_ENCODER
from uwfmil.cohort.subsets import fitted_rows
from uwfmil.core.arrays import read_arrays, write_arrays
from uwfmil.core.keys import key_of
from uwfmil.core.stop import Stop
from uwfmil.core.version import REVISIONS
from uwfmil.workflows.sweep.feature_set import FeatureSet
from uwfmil.workflows.sweep.folder import RunPlace, SweepFolder, SweepStep

if TYPE_CHECKING:
    from uwfmil.cohort.covariates.cells import Values
    from uwfmil.mil.covariates.fitting import Training


class CovariateStep(SweepStep):
    """One run of the variant `covariates`, or of `NAME+covariates`.

    The second takes the head of NAME as it is, so the images are trained on once, and editing a covariate costs no GPU.
    """

    stage = "covariates"
    default_needs = Needs("process", minutes=30, cpus=1)

    dataset: str
    cohort: str
    data: str  # the split's data key
    split: str  # and its task's key
    values: str  # a hash of the covariates and their values
    target: str = ""
    variant: str
    seed: int
    fold: int
    fraction: float = 1.0
    # These are empty for the covariates alone.
    head: str = ""  # the key of its task
    features: FeatureSet | None = None  # that the head read
    model_folder: str = ""

    @property
    def encoder(self) -> str:
        return self.features.weights.name if self.features else NO_ENCODER

    def group(self) -> str:
        return f"covariates/{self.after[0]}"

    def name(self) -> str:
        encoder = self.encoder if self.features else ""
        return self._place.task_name(self.stage, self.dataset, self.target, encoder, self.variant)

    @property
    def _place(self) -> RunPlace:
        return RunPlace(self.seed, self.fold, self.fraction)

    def key(self) -> str:
        return key_of(self.name(), REVISIONS["head"], REVISIONS["calibration"], self.data, self.values, self.head)

    def is_still_valid(self, ledger: Ledger) -> bool:
        """Its head is trained again if the encoder's weights have changed."""
        return not self.features or self.features.has_same_weights(lambda: ledger.result(self.key()).get("weights"))

    def work(self, folder: SweepFolder, stop: Stop) -> Outcome:
        import torch

        from uwfmil.mil.covariates.fitting import fit_alone, fit_joint
        from uwfmil.mil.covariates.model import covariate_loss
        from uwfmil.mil.problem import HeldOut, prediction_arrays
        from uwfmil.mil.saved.model_file import save_with_covariates

        torch.set_num_threads(1)  # the same bits in any allocation
        training, test_values = self._examples(folder)
        loss = covariate_loss(training.target)
        head = folder.ledger.result(self.head) if self.head else {}
        about: dict[str, Any] = {"history": [], "versions": {"numpy": version("numpy")}}
        if self.head:
            if not head:
                raise FileNotFoundError("the run on the images alone")
            images, images_about = read_arrays(folder.out / head["outputs"], ("outputs", "held_places", "held_outputs"))
            places = images["held_places"]
            model, held_out = fit_joint(training, HeldOut(places, images["held_outputs"], training.labels[places]))
            outputs = model.joint_outputs(test_values, images["outputs"], loss)
            about = images_about | {"history": [], "image_weight": model.image_weight}
        else:
            model, held_out = fit_alone(training)
            outputs = model.outputs(test_values)

        decision: Any = training.target.decide(held_out.outputs, held_out.labels, loss, calibrate=False)
        arrays = prediction_arrays(decision, outputs, held_out)
        key = key_of(self.key(), head.get("outputs"))
        written: dict[str, Path] = {"outputs": folder.path("outputs", key)}
        if self.head:
            written["model"] = folder.model_file(self.model_folder, self._place, key)
            save_with_covariates(written["model"], folder.out / head["model"], model, asdict(decision))
        write_arrays(written["outputs"], arrays, about | {"decision": asdict(decision)})

        paths = {kind: str(path.relative_to(folder.out)) for kind, path in written.items()}
        return Outcome(list(written.values()), result={"model": "", **paths, "weights": about.get("weights")})

    def _examples(self, folder: SweepFolder) -> tuple["Training", list["Values"]]:
        """The examples to fit to, and the test examples' covariates, without their labels."""
        from uwfmil.mil.covariates.fitting import Training

        cohort = folder.cohort(self.cohort).by_target[self.target]
        shared_audit, _ = folder.split(self.split)
        audit = shared_audit.of(cohort)
        train_rows, val_rows = fitted_rows(cohort, audit, self.fold, self.seed, self.fraction)
        rows = train_rows + val_rows
        values = cohort.covariate_values
        training = Training(
            target=cohort.target.fitted_to(np.array(cohort.labels(train_rows))),
            covariates=cohort.covariates,
            values=[values[row] for row in rows],
            labels=np.array(cohort.labels(rows)),
            patients=np.array(audit.groups)[rows],
        )
        return training, [values[row] for row in audit.folds[self.fold]["test"]]
