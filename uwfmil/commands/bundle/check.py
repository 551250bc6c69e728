"""Runs the file in onnxruntime and the model as `predict` does, on the same generated images, and compares them."""

import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import onnxruntime

from uwfmil.cohort.example import Example, ImageFile
from uwfmil.cohort.synthetic import draw_eye
from uwfmil.commands.bundle.covariates import CovariateInput
from uwfmil.commands.bundle.graph import IMAGE, MORE_IMAGES, covariates_of
from uwfmil.core.arrays import Array
from uwfmil.core.errors import WorkError
from uwfmil.core.machine import cores
from uwfmil.mil.saved.ensemble import Ensemble, Prediction
from uwfmil.workflows.predict.reading import ExampleReader

# Widths and heights: one is shrunk to most canvases, and one enlarged.
SIZES = ((1300, 1100), (390, 330))
LESIONS = ((0.4, 0.35, 0.01), (0.62, 0.6, 0.02))
TOLERANCE = 0.005  # of a probability. For any other number, this share of its size as well


class Case(NamedTuple):
    """One example, as the file's inputs and as `predict` answers for it."""

    inputs: dict[str, Any]
    prediction: Prediction


def predicted_cases(ensemble: Ensemble) -> list[Case]:
    card = ensemble.card
    covariates = covariates_of(ensemble.cards)
    pictures = [draw_eye(seed, LESIONS, size) for seed, size in enumerate(SIZES)]

    examples = []
    every_input = []
    with tempfile.TemporaryDirectory() as folder:
        files = [ImageFile(f"{number}", f"{folder}/{number}.bmp") for number in range(len(pictures))]
        for number, picture in enumerate(pictures):
            picture.save(files[number].path)
            inputs: dict[str, Any] = {IMAGE: np.asarray(picture)}
            own_files = [files[number]]
            if card.unit != "image":  # it has the earlier images too
                inputs[MORE_IMAGES] = [np.asarray(earlier) for earlier in pictures[:number]]
                own_files += files[:number]

            cells = {}
            for covariate in covariates:
                value = _value_of(covariate, ensemble, number)
                inputs[covariate.input_name] = value
                cells[covariate.name] = str(value.item())
            every_input.append(inputs)
            examples.append(Example(tuple(own_files), None, covariates=cells))

        readings = [read.reading for read in ExampleReader(ensemble, card.method.images).read(examples)]
    outputs = np.stack([reading.results.outputs for reading in readings if reading.results])
    return [Case(*pair) for pair in zip(every_input, ensemble.predict(examples, outputs), strict=True)]


def _value_of(covariate: CovariateInput, ensemble: Ensemble, turn: int) -> Array:
    """A usual value, and another on the next turn."""
    if covariate.categories:
        return np.array(covariate.categories[turn])
    coding = next(coding for coding in ensemble.card.codings if coding.covariate.name == covariate.name)
    return np.array(coding.centre + turn * coding.spread, np.float32)


def largest_difference(path: Path, cases: Sequence[Case]) -> float:
    """In a probability or, where there are none, in the predicted number. Raises if any output is too far off."""
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = cores()
    options.log_severity_level = 3  # errors only
    session = onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])

    largest = 0.0
    for inputs, prediction in cases:
        probabilities, predicted, scores = session.run(["probabilities", "predicted", "scores"], inputs)
        _require_close("probabilities", probabilities, prediction.probabilities, 0)
        # Probabilities near 0 or 1 would agree whatever the encoder had done. The scores behind them would not.
        _require_close("scores", scores[0], prediction.outputs, TOLERANCE)
        _require_close("answers", predicted, np.asarray(prediction.predicted), TOLERANCE)
        if len(probabilities):
            difference = probabilities - prediction.probabilities
        else:
            difference = predicted - prediction.predicted
        largest = max(largest, float(np.abs(difference).max()))
    return largest


def _require_close(name: str, found: Array, expected: Array, share: float) -> None:
    allowed = TOLERANCE + share * np.abs(expected).max(initial=0)
    difference = np.abs(found - expected).max(initial=0)
    if not difference <= allowed:  # NaN fails too
        raise WorkError(
            f"In ONNX, this model's {name} differ from those of `predict` by {difference:.2g}, where {allowed:.2g} is "
            "allowed. Nothing was written; use `uwfmil predict`, or try newer versions of torch and onnxscript."
        )
