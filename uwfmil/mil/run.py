"""One run: trains a head on one fold, and leaves its model and its outputs."""

import math
from importlib.metadata import version
from pathlib import Path

import numpy as np
import torch

from uwfmil.core.arrays import Array, write_arrays
from uwfmil.core.errors import WorkError
from uwfmil.features.encode import read_layout
from uwfmil.features.prepare import read_pixels
from uwfmil.imaging.tiles import Layout, cut
from uwfmil.mil.fit import Checkpointing
from uwfmil.mil.learners import Applied, apply_head
from uwfmil.mil.saved.model_file import save_model
from uwfmil.mil.training import Run, training_of

MOST_VECTORS = 4000  # bag vectors are kept to be drawn, and more would only crowd the figure


def execute(run: Run, saving: Checkpointing, model_path: Path, outputs_path: Path, encoder_at: Path | None) -> None:
    training = training_of(run)
    decision, held_out, about = training.fit(saving)
    step, model = math.ceil(len(run.test_rows) / MOST_VECTORS), training.arrays()
    applied = apply_head(training.head, training.windows(run.test_rows), step=step, usual=model.get("usual"))
    if not np.isfinite(applied.outputs).all():
        raise WorkError("The trained head gives outputs that are not finite; lower the learning rate.")
    card = run.card(decision)
    save_model(model_path, card, model, (run.facts[row] for row in run.seen), encoder_at)
    arrays = {
        "outputs": applied.outputs,
        "probabilities": decision.probabilities(applied.outputs),
        "predicted": decision.predicted(applied.outputs),
        "held_places": held_out.places,
        "held_outputs": held_out.outputs,
        "held_probabilities": decision.probabilities(held_out.outputs),
        "held_predicted": decision.predicted(held_out.outputs),
        "vectors": applied.vectors,
        "vector_places": np.arange(0, len(run.test_rows), step),
    }
    made_with = {
        "decision": card.decision,
        "precision": run.precision,
        "weights": run.weights.sha256,
        "device": torch.cuda.get_device_name(run.device) if run.device.type == "cuda" else "CPU",
        "versions": {name: version(name) for name in ("torch", "timm", "numpy")},
    }
    write_arrays(outputs_path, arrays | _tile_arrays(run, applied), about | made_with)
    saving.path.unlink(missing_ok=True)


def _layouts(run: Run) -> list[Layout]:
    if run.features:
        return [read_layout(run.features, sha256) for sha256 in run.hashes(run.test_rows)]
    return [cut(read_pixels(run.prepared, sha256), run.method.tiles)[1] for sha256 in run.hashes(run.test_rows)]


def _tile_arrays(run: Run, applied: Applied) -> dict[str, Array]:
    """All the bags end to end, with `counts` to part them again."""
    if not applied.tiles:
        return {}
    layouts = _layouts(run)
    return {
        "counts": np.array([len(values) for values in applied.tiles]),
        run.method.head.pool.shows: np.concatenate(applied.tiles),
        "coords": np.concatenate([layout.coords for layout in layouts]),
        "black": np.concatenate([layout.black for layout in layouts]),
        "canvas": np.stack([layout.canvas for layout in layouts]),
    }
