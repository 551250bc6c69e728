"""The sweep's tasks that run a network."""

from functools import lru_cache
from typing import NamedTuple

import numpy as np
import torch

from uwfmil.cluster.attempt import Outcome
from uwfmil.cluster.graph import Task
from uwfmil.core.arrays import is_whole
from uwfmil.core.files import file_name
from uwfmil.core.keys import key_of
from uwfmil.core.machine import cores, resolve_device, resolve_precision
from uwfmil.core.messages import counted, say
from uwfmil.core.settings import Method
from uwfmil.core.stop import Stop
from uwfmil.core.version import REVISIONS
from uwfmil.features.cache import Shelf, feature_shelf, prepared_shelf
from uwfmil.features.encode import encode_to_shelf
from uwfmil.features.prepare import read_facts
from uwfmil.mil.fit import Checkpointing, Part, Problem
from uwfmil.mil.run import Run, execute
from uwfmil.models.encoder import Encoder
from uwfmil.models.names import Weights
from uwfmil.models.weights import verified
from uwfmil.study.frozen import Frozen
from uwfmil.study.sweep_plan import head_recipe


class Resolved(NamedTuple):
    """What only a worker can know."""

    method: Method
    weights: Weights
    device: torch.device
    precision: str
    prepared: Shelf
    features: Shelf

    def encoder(self) -> Encoder:
        return _encoder(
            self.weights, self.device, self.precision, self.method.encode.normalise, self.method.finetune.blocks
        )


_encoder = lru_cache(maxsize=1)(Encoder)  # a worker's next task usually wants the same one


def resolve(frozen: Frozen, task: Task, device_name: str | None = None) -> Resolved:
    name, method = task.arguments["encoder"], frozen.method(task.arguments["method"])
    device, weights = (resolve_device(device_name or frozen.plan.shared["device"]), verified(frozen.weights(name)))
    precision = frozen.precision(name, method.encode.precision, resolve_precision("auto", device))
    shelves = (prepared_shelf(frozen.cache, method.images), feature_shelf(frozen.cache, method, weights, precision))
    return Resolved(method, weights, device, precision, *shelves)


def encode(frozen: Frozen, task: Task, stop: Stop) -> Outcome:
    here, facts = resolve(frozen, task), read_facts([frozen.manifest_path(task.arguments["manifest"])])
    hashes = list(dict.fromkeys(fact["sha256"] for fact in facts if "rejected" not in fact))
    missing = [sha256 for sha256 in hashes if not is_whole(here.features.path(sha256))]
    say(f"Encoding {len(missing):,} of {counted(len(hashes), 'image')} on {here.device.type} in {here.precision}.")
    if missing:
        torch.set_num_threads(cores())
        encode_to_shelf(here.encoder(), here.prepared, here.features, missing, here.method.tiles, stop)
    return Outcome([here.features.path(sha256) for sha256 in hashes])


def head(frozen: Frozen, task: Task, stop: Stop) -> Outcome:
    here, names = resolve(frozen, task), task.arguments
    run = _run(frozen, task, here)
    key = _content_key(run, here.features)
    folder = frozen.out.joinpath("models", *(file_name(names[part]) for part in ("dataset", "encoder", "variant")))
    model = folder / f"seed{names['seed']}-fold{names['fold']}-{key[:10]}.safetensors"
    outputs = frozen.ledger.folder / "outputs" / f"{key}.safetensors"
    if not (is_whole(model, "model") and is_whole(outputs)):
        # One thread is the fastest for steps this small, and gives the same bits in any allocation.
        torch.set_num_threads(cores() if here.method.finetune.blocks else 1)
        checkpoint = frozen.ledger.folder / "checkpoints" / f"{key_of(task.id, key)}.safetensors"
        execute(run, Checkpointing(checkpoint, frozen.plan.shared["checkpoint_seconds"], stop), model, outputs)
    paths = {"model": str(model.relative_to(frozen.out)), "outputs": str(outputs.relative_to(frozen.out))}
    return Outcome([model, outputs], result=paths)


def _run(frozen: Frozen, task: Task, here: Resolved) -> Run:
    cohort, (audit, facts) = frozen.cohort(task.arguments["dataset"]), frozen.split(task.arguments["split"])
    fold, labels = audit.folds[task.arguments["fold"]], np.array([sample.label for sample in cohort.samples])
    train, val = (Part(np.array(fold[part]), labels[fold[part]]) for part in ("train", "val"))
    return Run(
        method=here.method,
        problem=Problem(cohort.task, len(cohort.classes), train, val, task.arguments["seed"]),
        classes=cohort.classes,
        test_rows=np.array(fold["test"]),
        groups=np.array(audit.groups),
        facts=facts,
        weights=here.weights,
        precision=here.precision,
        prepared=here.prepared,
        features=here.features if task.arguments["cached"] else None,
        encoder=here.encoder,
        device=here.device,
    )


def _content_key(run: Run, features: Shelf) -> str:
    problem = run.problem
    fitted = [(run.hashes(rows), labels.tolist()) for rows, labels in (problem.train, problem.val)]
    groups = np.unique(run.groups[np.concatenate([problem.train.rows, problem.val.rows])], return_inverse=True)[1]
    data = fitted, groups.tolist(), run.hashes(run.test_rows), run.classes, problem.task
    return key_of(REVISIONS["head"], features.key, run.weights.pooling, head_recipe(run.method), data, problem.seed)
