"""One run: fits a model on one fold, tests it, and writes the model and its outputs."""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import asdict, dataclass
from functools import cached_property
from importlib.metadata import version
from pathlib import Path

import numpy as np
import torch

from uwfmil.core.arrays import Array, write_arrays
from uwfmil.core.errors import WorkError
from uwfmil.core.files import Json
from uwfmil.encoders.encoder import Encoder
from uwfmil.encoders.weights import Weights
from uwfmil.features.encode import stored_kind
from uwfmil.features.store import ArrayStore
from uwfmil.mil.examples import BagSource, CachedFeatures, CachedTokens, ComputedFeatures, Pixels
from uwfmil.mil.fitting import fit
from uwfmil.mil.model import MilModel
from uwfmil.mil.problem import Checkpointing, Fitted, Problem, prediction_arrays
from uwfmil.mil.saved.label_source import LabelSource
from uwfmil.mil.saved.model_file import ModelCard, save_model
from uwfmil.mil.saved.out_of_distribution import MAX_IMAGES, fit_ood_detector, mean_features
from uwfmil.stats.decision import DecisionRule
from uwfmil.stats.fellow_eye import fellows_among

MAX_VECTORS = 4000  # bag vectors are kept to be drawn, and more would only crowd the figure
MAX_VECTOR_NUMBERS = MAX_VECTORS * 4096  # 66 MB a run, so fewer of the very wide vectors are kept
MAX_TUNED_SAMPLE = 100  # examples for the mean bag vector, where each costs a whole encoder several passes


@dataclass(frozen=True)
class Run:
    """All that one encoder, variant, seed and fold needs. A row is an example's number in its cohort."""

    problem: Problem
    test_rows: Array  # with no labels, so that nothing here can learn from them
    image_facts: Sequence[Sequence[Json]]  # for each example, the hashes and size of each of its images
    columns: list[str]  # those that --target named
    labels: LabelSource
    weights: Weights
    precision: str
    prepared: ArrayStore
    features: ArrayStore | None  # None where fine-tuning computes the frozen blocks again in each epoch
    load_encoder: Callable[[], Encoder]
    device: torch.device

    @cached_property
    def hashes(self) -> list[list[str]]:
        """For each example, the hash of each of its images."""
        return [[facts["sha256"] for facts in images] for images in self.image_facts]

    @property
    def seen_rows(self) -> Array:
        """The examples that the model trains or is validated on."""
        return np.concatenate([self.problem.train.rows, self.problem.val.rows])

    def facts_of(self, rows: Iterable[int]) -> list[Json]:
        """Those of every image of these examples."""
        return [facts for row in rows for facts in self.image_facts[row]]

    def card(self, decision: DecisionRule) -> ModelCard:
        return ModelCard(
            method=self.problem.method,
            classes=self.problem.target.classes,
            task=self.problem.target.task,
            labels=self.labels,
            decision=asdict(decision),  # type: ignore[call-overload]
            encoder=self.weights,
            precision=self.precision,
        )


def execute(
    run: Run, checkpointing: Checkpointing, model_path: Path, outputs_path: Path, encoder_at: Path | None
) -> None:
    method = run.problem.method
    encoder = run.load_encoder() if method.tunes_encoder else None
    frozen = _frozen_bags(run, encoder)
    bags = Pixels(run.hashes, run.prepared, method, run.device) if method.tunes_whole_encoder else frozen
    first_bag = next(frozen.read(run.problem.train.rows[:1]))
    torch.manual_seed(run.problem.seed)
    model = MilModel.untrained(method, run.problem.target, first_bag.tiles.shape[-1], encoder, run.device)

    fitted = fit(model, bags, run.problem, checkpointing)
    model.describe_outputs(fitted.held_out.outputs)

    # A sample of the training examples tells what an ordinary one looks like.
    shuffled = np.random.default_rng(0).permutation(run.seen_rows)
    sample = np.sort(shuffled[:MAX_IMAGES])
    if method.head.pool.shows == "evidence":
        rows = shuffled[:MAX_TUNED_SAMPLE] if method.tunes_whole_encoder else sample
        model.mean_vector = model.vectors(bags.read(rows)).mean(axis=0)
    summaries = torch.stack([mean_features(bag.tiles) for bag in frozen.read(sample)])
    detector = fit_ood_detector(summaries, run.problem.groups[sample])

    outputs = _test(run, model, bags, fitted)

    card = run.card(fitted.decision)
    model_arrays = model.arrays()
    if detector:
        model_arrays |= detector.arrays()
    if fitted.fellow_blend:
        model_arrays |= fitted.fellow_blend.arrays()
    save_model(model_path, card, model_arrays, run.facts_of(run.seen_rows), encoder_at)
    write_arrays(outputs_path, outputs, fitted.about | {"decision": card.decision} | _provenance(run))
    checkpointing.path.unlink(missing_ok=True)


def _frozen_bags(run: Run, tuned_encoder: Encoder | None) -> BagSource:
    """What the frozen encoder gives. Where a copy of it is tuned whole, only the detector reads these."""
    method = run.problem.method
    if tuned_encoder and run.features is None:
        kind = method.frozen_kind(tuned_encoder.pooling)
        return ComputedFeatures(run.hashes, run.prepared, method.tiles, tuned_encoder, kind)
    assert run.features is not None
    if tuned_encoder:
        return CachedTokens(run.hashes, run.features)
    any_image = run.hashes[run.problem.train.rows[0]][0]
    kind = stored_kind(run.features, any_image, method.encode, run.weights)
    return CachedFeatures(run.hashes, run.features, kind)


def _test(run: Run, model: MilModel, bags: BagSource, fitted: Fitted) -> dict[str, Array]:
    """The arrays of the run's outputs file, which the report reads."""
    max_vectors = min(MAX_VECTORS, MAX_VECTOR_NUMBERS // model.head.classifier.in_features)
    vector_step = math.ceil(len(run.test_rows) / max_vectors)
    outputs, vectors, tile_scores = model.predict(bags.read(run.test_rows), vector_step)
    if not np.isfinite(outputs).all():
        raise WorkError("The trained head gives outputs that are not finite; lower the learning rate.")
    if fitted.fellow_blend:
        outputs = fitted.fellow_blend.apply(outputs, fellows_among(run.test_rows, run.problem.fellows))
    arrays = prediction_arrays(fitted.decision, outputs, fitted.held_out)
    arrays["vectors"] = vectors
    arrays["vector_places"] = np.arange(0, len(run.test_rows), vector_step)
    if tile_scores:
        layouts = bags.layouts(run.test_rows)
        # All the bags' tiles lie end to end, and `counts` parts them again.
        arrays["counts"] = np.array([len(scores) for scores in tile_scores])
        arrays["image_counts"] = np.array([len(layout.coords) for layout in layouts])  # and this, by image
        arrays[run.problem.method.head.pool.shows] = np.concatenate(tile_scores)
        arrays["coords"] = np.concatenate([layout.coords for layout in layouts])
        arrays["black"] = np.concatenate([layout.black for layout in layouts])
        arrays["canvas"] = np.stack([layout.canvas for layout in layouts])
    return arrays


def _provenance(run: Run) -> Json:
    return {
        "precision": run.precision,
        "weights": run.weights.sha256,
        "device": torch.cuda.get_device_name(run.device) if run.device.type == "cuda" else "CPU",
        "versions": {name: version(name) for name in ("torch", "timm", "numpy")},
    }
