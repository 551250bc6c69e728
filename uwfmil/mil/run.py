"""One run: trains a head on one fold, and leaves its model and its test outputs."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from uwfmil.core.ahead import map_ahead
from uwfmil.core.arrays import Array, write_arrays
from uwfmil.core.errors import WorkError
from uwfmil.core.files import Json
from uwfmil.core.tensors import to_arrays
from uwfmil.encoders.encoder import Encoder
from uwfmil.encoders.weights import Weights
from uwfmil.features.cache import Shelf
from uwfmil.features.encode import encode_prepared, read_bag, read_layout, stored_kind
from uwfmil.features.prepare import read_pixels
from uwfmil.heads.head import Head
from uwfmil.imaging.tiles import Layout, cut
from uwfmil.method import Method
from uwfmil.mil.bags import Bags, Window, windows_of
from uwfmil.mil.fit import Checkpointing, Fitted, Problem, Trainer, solve_ridge
from uwfmil.mil.learners import FrozenLearner, TuningLearner, apply_head
from uwfmil.mil.objective import Objective
from uwfmil.mil.stored import ModelCard, save_model

MOST_VECTORS = 4000  # bag vectors are kept to be drawn, and more would only crowd the figure


@dataclass(frozen=True)
class Run:
    method: Method
    problem: Problem
    columns: list[str]  # of the table, where --target named them
    test_rows: Array  # with no labels: nothing here can learn from them
    groups: Array
    facts: Sequence[Json]  # of every image of the data set
    weights: Weights
    precision: str
    prepared: Shelf
    features: Shelf | None  # None where fine-tuning recomputes the frozen blocks
    encoder: Callable[[], Encoder]
    device: torch.device

    def hashes(self, rows: Iterable[int]) -> list[str]:
        return [self.facts[row]["sha256"] for row in rows]


@dataclass(frozen=True)
class _Trained:
    head: Head
    fitted: Fitted
    test: Iterable[Window]
    tail: dict[str, Array]


def execute(run: Run, saving: Checkpointing, model_path: Path, outputs_path: Path) -> None:
    # A head that fits its training set has gradients so small that a CPU handles them many times slower.
    torch.set_flush_denormal(True)
    try:
        trained = _tune(run, saving) if run.method.finetune.blocks else _fit_frozen(run, saving)
    finally:
        torch.set_flush_denormal(False)
    step = math.ceil(len(run.test_rows) / MOST_VECTORS)
    applied, decision = apply_head(trained.head, trained.test, step=step), trained.fitted.decision
    if not np.isfinite(applied.outputs).all():
        raise WorkError("The trained head gives outputs that are not finite; lower the learning rate.")
    stored = asdict(decision)  # type: ignore[call-overload]
    card = ModelCard(
        method=run.method,
        classes=run.problem.target.classes,
        task=run.problem.target.task,
        columns=run.columns,
        decision=stored,
        encoder=run.weights,
        precision=run.precision,
    )
    seen = [run.facts[row] for row in np.concatenate([run.problem.train.rows, run.problem.val.rows])]
    save_model(model_path, card, to_arrays(trained.head.state_dict(), "head.") | trained.tail, seen)
    arrays = {
        "probabilities": decision.probabilities(applied.outputs),
        "predicted": decision.predicted(applied.outputs),
        "vectors": applied.vectors,
        "vector_places": np.arange(0, len(run.test_rows), step),
    }
    if applied.attention:
        arrays |= _attention_arrays(applied.attention, _layouts(run))
    about = {**trained.fitted.about, "decision": stored, "precision": run.precision}
    write_arrays(outputs_path, arrays, {**about, "weights": run.weights.sha256, "device": _device_name(run.device)})
    saving.path.unlink(missing_ok=True)


def _device_name(device: torch.device) -> str:
    return torch.cuda.get_device_name(device) if device.type == "cuda" else "CPU"


def _new_head(run: Run, width: int) -> tuple[Head, Objective]:
    how, problem = run.method.head, run.problem
    torch.manual_seed(problem.seed)
    head = Head(how, width, problem.target.goal(how.objective).outputs).to(run.device)
    return head, Objective(how, problem.target, problem.train.labels, run.device)


def _fit_frozen(run: Run, saving: Checkpointing) -> _Trained:
    assert run.features is not None
    problem, files = run.problem, [run.features.path(sha256) for sha256 in run.hashes(range(len(run.facts)))]
    first = files[problem.train.rows[0]]
    kind = stored_kind(first, run.method.encode, run.weights)
    head, objective = _new_head(run, read_bag(first, kind)[0].shape[1])
    bags = Bags(files, kind, head)
    if head.how.standardise:
        bags.standardise_on(problem.train.rows)
    if head.how.objective == "ridge":
        fitted = solve_ridge(head, bags, problem, run.groups)
    else:
        bags.hold(np.concatenate([problem.train.rows, problem.val.rows]))
        fitted = Trainer(FrozenLearner(head, bags, objective), problem, saving).fit()
    return _Trained(head, fitted, bags.windows(windows_of(run.test_rows)), {})


def _tune(run: Run, saving: Checkpointing) -> _Trained:
    encoder, shelf = run.encoder(), run.features

    def tokens(rows: Array) -> Iterator[tuple[Tensor, Array]]:
        if shelf:
            return map_ahead(lambda sha256: read_bag(shelf.path(sha256), "tokens"), run.hashes(rows), 2)
        bags = encode_prepared(encoder, run.prepared, run.hashes(rows), run.method.tiles)
        return ((features["tokens"], layout.places) for features, layout in bags)

    tail = encoder.tail(run.method.encode.pooling)
    head, objective = _new_head(run, next(tokens(run.problem.train.rows[:1]))[0].shape[-1])
    learner = TuningLearner(head, tail, tokens, objective, run.method.finetune.learning_rate)
    fitted = Trainer(learner, run.problem, saving).fit()
    return _Trained(head, fitted, learner.windows(run.test_rows), to_arrays(tail.blocks.state_dict(), "blocks."))


def _layouts(run: Run) -> list[Layout]:
    if run.features:
        return [read_layout(run.features.path(sha256)) for sha256 in run.hashes(run.test_rows)]
    return [cut(read_pixels(run.prepared, sha256), run.method.tiles)[1] for sha256 in run.hashes(run.test_rows)]


def _attention_arrays(attention: list[Array], layouts: list[Layout]) -> dict[str, Array]:
    """All the bags end to end, with `counts` to part them again."""
    return {
        "counts": np.array([len(weights) for weights in attention]),
        "attention": np.concatenate(attention),
        "coords": np.concatenate([layout.coords for layout in layouts]),
        "black": np.concatenate([layout.black for layout in layouts]),
        "canvas": np.stack([layout.canvas for layout in layouts]),
    }
