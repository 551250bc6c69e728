"""A study as a graph of tasks: prepare, split, encode, head, merge."""

import math
from collections import Counter
from pathlib import Path

from uwfmil.cluster.graph import Plan, Stage, Task
from uwfmil.cohort.cohort import Cohort
from uwfmil.core.files import Json, free_bytes, in_units
from uwfmil.core.keys import key_of
from uwfmil.core.messages import say
from uwfmil.core.settings import Method
from uwfmil.core.version import REVISIONS, code_version
from uwfmil.features.cache import feature_recipe
from uwfmil.study import space
from uwfmil.study.definition import Arm, Definition
from uwfmil.study.preflight import Pinned, shards_behind
from uwfmil.study.stamps import Stamps

MODULE = "uwfmil.study.sweep_tasks"
ORDER = ("prepare", "split", "weights", "encode", "head", "merge")
# About sixteen chunks: enough to share out, and few enough that starting a job is not most of its time.
CHUNKS, CHUNK_RANGE = 16, (48, 2048)


class SweepPlanner:
    def __init__(
        self,
        definition: Definition,
        cohorts: dict[str, Cohort],
        pins: dict[str, Pinned],
        stamps: Stamps,
        out: Path,
        cache: Path,
    ) -> None:
        self.definition, self.cohorts, self.pins, self.cache = definition, cohorts, pins, cache
        # Relative where it can be, so that a finished folder can be moved.
        self.cache_name = str(cache.relative_to(out) if cache.is_relative_to(out) else cache)
        self.tokens = {name: stamps.tokens(s.path for s in cohort.samples) for name, cohort in cohorts.items()}
        self.cohort_keys = {name: key_of(cohort.to_json()) for name, cohort in cohorts.items()}
        self.groups: dict[str, list[Task]] = {}
        self.methods: dict[str, Method] = {}
        self.split_identities: dict[str, str] = {}
        self.needs: Counter[str] = Counter()  # bytes, by group

    def plan(self, folds: dict[str, int], device: str, draw: bool) -> Plan:
        # Fine-tuning last: whether its tokens are cached depends on the room that the rest leaves.
        for arm in sorted(self.definition.arms, key=lambda arm: arm.method.finetune.blocks > 0):
            self._heads(arm, folds[arm.dataset])
        tasks = sorted(
            (task for tasks in self.groups.values() for task in tasks), key=lambda task: ORDER.index(task.stage)
        )
        merged = [task for task in tasks if task.stage in ("split", "head")]
        report = self.definition.study.report
        key = key_of("merge", [task.key for task in merged], report, draw, code_version())
        tasks.append(
            Task("merge", "merge", key, "merge", tuple(dict.fromkeys(task.group for task in merged)), {"draw": draw})
        )
        shared = {
            "device": device,
            "cache": self.cache_name,
            "cohorts": self.cohort_keys,
            "methods": {key: method.model_dump() for key, method in self.methods.items()},
            "encoders": {
                name: {"weights": pin.weights.model_dump(), "token": pin.token} for name, pin in self.pins.items()
            },
            "base_variant": self.definition.base_variant,
            "report": report.model_dump(),
            "checkpoint_seconds": self.definition.study.sweep.checkpoint_seconds,
        }
        return Plan(MODULE, _stages(device), tasks, shared)

    def _remember(self, method: Method) -> str:
        self.methods[key := key_of(method)] = method
        return key

    def _parts(self, dataset: str) -> list[str]:
        spec = self.cohorts[dataset].spec
        return list(dict.fromkeys(name or dataset for name in (spec.train_on, spec.test_on)))

    def _prepare(self, dataset: str, method: Method) -> str:
        recipe = key_of(REVISIONS["prepare"], method.images)
        if (group := f"prepare/{dataset}/{recipe[:6]}") not in self.groups:
            paths, tokens = [sample.path for sample in self.cohorts[dataset].samples], self.tokens[dataset]
            size = self.definition.study.sweep.chunk or min(
                max(math.ceil(len(paths) / CHUNKS), CHUNK_RANGE[0]), CHUNK_RANGE[1]
            )
            self.groups[group] = []
            for number, start in enumerate(range(0, len(paths), size)):
                key = key_of(group, self.cache_name, paths[start : start + size], tokens[start : start + size], recipe)
                arguments = {"dataset": dataset, "method": self._remember(method), "rows": [start, start + size]}
                self.groups[group].append(Task(f"{group}/{number}", "prepare", key, group, (), arguments))
            self.needs[group] = round(space.prepared_bytes(self.cache, method, len(paths)))
        return group

    def _split(self, dataset: str) -> str:
        if (group := f"split/{dataset}") not in self.groups:
            cohort, method = self.cohorts[dataset], self.definition.base_method()
            after = tuple(self._prepare(part, method) for part in self._parts(dataset))
            how = cohort.spec.model_dump(include={"folds", "validation", "split_seed", "group_repeats"})
            samples = [(s.path, s.order, s.label, s.patient, s.split) for s in cohort.samples]
            # What the heads depend on. The task itself also runs again for a new note or subgroup column.
            identity = key_of(
                REVISIONS["split"], samples, self.tokens[dataset], cohort.classes, cohort.task, how, method.images
            )
            self.split_identities[dataset] = identity
            used = dict.fromkeys(arm.encoder for arm in self.definition.arms if arm.dataset == dataset)
            arguments = {
                "dataset": dataset,
                "manifests": [task.key for name in after for task in self.groups[name]],
                "shards": {name: found for name in used if (found := shards_behind(self.pins[name].weights))},
            }
            self.groups[group] = [
                Task(
                    group,
                    "split",
                    key_of(group, identity, self.cohort_keys[dataset], arguments["shards"]),
                    group,
                    after,
                    arguments,
                )
            ]
        return group

    def _weights(self, encoder: str) -> tuple[str, ...]:
        if not (pin := self.pins[encoder]).gate:
            return ()
        group = f"weights/{encoder}"
        self.groups[group] = [
            Task(group, "weights", key_of(group, pin.token), group, (), {"encoder": encoder}, pin.gate)
        ]
        return (group,)

    def _features(self, arm: Arm) -> str:
        return key_of(feature_recipe(arm.method), self.pins[arm.encoder].token, arm.method.encode.precision)

    def _encode_group(self, part: str, arm: Arm) -> str:
        return f"encode/{part}/{arm.encoder}/{self._features(arm)[:6]}"

    def _encode(self, part: str, arm: Arm) -> str:
        if (group := self._encode_group(part, arm)) not in self.groups:
            prepared = self._prepare(part, arm.method)
            # After the pixel checks too, so that no GPU is spent on a data set that they refuse.
            after = (prepared, self._split(arm.dataset), *self._weights(arm.encoder))
            known = {"encoder": arm.encoder, "method": self._remember(arm.method)}
            self.groups[group] = [
                Task(
                    f"{group}/{number}",
                    "encode",
                    key_of(group, chunk.key, self._features(arm)),
                    group,
                    after,
                    {**known, "manifest": chunk.key},
                )
                for number, chunk in enumerate(self.groups[prepared])
            ]
            self.needs[group] = self._feature_bytes(part, arm)
        return group

    def _feature_bytes(self, part: str, arm: Arm) -> int:
        return round(
            space.feature_bytes(self.cache, arm.method, self.pins[arm.encoder].weights, len(self.tokens[part]))
        )

    def _caches_features(self, arm: Arm) -> bool:
        tuning = arm.method.finetune
        if not tuning.blocks or tuning.cache is False:
            return not tuning.blocks
        size = sum(
            self._feature_bytes(part, arm)
            for part in self._parts(arm.dataset)
            if self._encode_group(part, arm) not in self.groups
        )
        fits = not size or tuning.cache is True or size < 0.8 * (free_bytes(self.cache) - self.needs.total())
        if size:
            choice = "it will be cached" if fits else "there is no room, so it will be recomputed each epoch"
            say(
                f"Fine-tuning {arm.encoder} on {arm.dataset}: the frozen blocks' output takes about "
                f"{in_units(size)}; {choice}."
            )
        return fits

    def _heads(self, arm: Arm, folds: int) -> None:
        split, cached, parts = self._split(arm.dataset), self._caches_features(arm), self._parts(arm.dataset)
        inputs = [self._encode(part, arm) if cached else self._prepare(part, arm.method) for part in parts]
        if arm.method.finetune.blocks and not cached:
            inputs += self._weights(arm.encoder)
        group = f"head/{arm.dataset}/{arm.encoder}/{self._features(arm)[:6]}{'' if cached else '-recomputed'}"
        identity = key_of(
            REVISIONS["head"], self.split_identities[arm.dataset], self._features(arm), head_recipe(arm.method)
        )
        known: Json = {"dataset": arm.dataset, "encoder": arm.encoder, "variant": arm.variant, "cached": cached}
        known |= {"method": self._remember(arm.method), "split": self.groups[split][0].key}
        for seed in arm.seeds:
            for fold in range(folds):
                name = f"head/{arm.dataset}/{arm.encoder}/{arm.variant}/seed{seed}/fold{fold}"
                task = Task(
                    name, "head", key_of(name, identity), group, (split, *inputs), {**known, "seed": seed, "fold": fold}
                )
                self.groups.setdefault(group, []).append(task)


def head_recipe(method: Method) -> tuple[object, ...]:
    return method.head, method.encode.pooling, method.finetune.learning_rate


def _stages(device: str) -> dict[str, Stage]:
    light, heavy = Stage("thread"), Stage("process", gpu=device != "cpu")
    return dict(zip(ORDER, (light, light, light, heavy, heavy, Stage("main", tolerant=True)), strict=True))
