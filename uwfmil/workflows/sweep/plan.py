"""A study as a graph of steps."""

import itertools
import math
from collections import Counter
from collections.abc import Callable, Sequence
from functools import partial
from itertools import chain
from pathlib import Path

from rich.filesize import decimal

from uwfmil.cluster.graph import Plan, Task
from uwfmil.cluster.step import Step
from uwfmil.cohort.cohort import Cohort
from uwfmil.core.errors import InputError
from uwfmil.core.files import file_name, free_bytes
from uwfmil.core.keys import key_of
from uwfmil.core.messages import say
from uwfmil.core.version import REVISIONS
from uwfmil.encoders.trial import Use
from uwfmil.imaging.settings import Images
from uwfmil.method import Method
from uwfmil.workflows.stages import STEPS
from uwfmil.workflows.sweep import space
from uwfmil.workflows.sweep.definition import Arm, ResolvedStudy
from uwfmil.workflows.sweep.feature_set import FeatureSet
from uwfmil.workflows.sweep.preflight import pin_encoder, probe_of, shards_behind
from uwfmil.workflows.sweep.stamps import Stamps
from uwfmil.workflows.sweep.steps.encode import EncodeStep
from uwfmil.workflows.sweep.steps.head import HeadStep
from uwfmil.workflows.sweep.steps.merge import MergeStep
from uwfmil.workflows.sweep.steps.prepare import PrepareStep
from uwfmil.workflows.sweep.steps.split import SplitStep
from uwfmil.workflows.sweep.steps.weights import AwaitStep

# About sixteen chunks: enough to share out, and few enough that starting a job is not most of its time.
CHUNKS, SMALLEST_CHUNK, LARGEST_CHUNK = 16, 48, 2048
TILES_A_GPU_JOB = 800_000  # two minutes at 7,000 tiles a second, and within the hour on a card twenty times slower
TILES_A_CPU_TASK = 200  # at the least: ten seconds of a core with ResNet-18
MOST_RUNS = 200_000


def _uses(arms: list[Arm], encoder: str) -> list[Use]:
    methods = [arm.method for arm in arms if arm.encoder == encoder]
    return [Use(method.encode, method.finetune.blocks, method.images.channels) for method in methods]


class SweepPlanner:
    def __init__(
        self, definition: ResolvedStudy, cohorts: dict[str, Cohort], stamps: Stamps, out: Path, cache: Path, device: str
    ) -> None:
        self.definition, self.cohorts, self.cache, self.device = definition, cohorts, cache, device
        self.pins = {
            name: pin_encoder(each, _uses(definition.arms, name), cache) for name, each in definition.encoders.items()
        }
        self.cache_name = str(cache.relative_to(out) if cache.is_relative_to(out) else cache)
        self.tokens = {name: [stamps.token(s.image.path) for s in cohort.examples] for name, cohort in cohorts.items()}
        self.cohort_keys = {name: key_of(cohort.to_json()) for name, cohort in cohorts.items()}
        self.unmoved = {name: stamps.unmoved(name, cohort) for name, cohort in cohorts.items()}
        self.groups: dict[str, list[Step]] = {}
        self.splits: dict[str, SplitStep] = {}
        self.bytes: Counter[str] = Counter()  # that each group adds to the cache

    def plan(self, folds: dict[str, int], draw: bool) -> Plan:
        runs = sum(
            len(arm.seeds) * folds[arm.dataset] * len(self.cohorts[arm.dataset].by_target)
            for arm in self.definition.arms
        )
        if (runs := runs * len(self.definition.label_fractions)) > MOST_RUNS:
            raise InputError(f"This study has {runs:,} runs, over the limit of {MOST_RUNS:,}; split it into several.")
        # Fine-tuning last: whether its tokens are cached depends on the room that the rest leaves.
        for place, arm in enumerate(sorted(self.definition.arms, key=lambda arm: arm.method.finetune.blocks > 0)):
            self._heads(arm, place, folds[arm.dataset])
        steps = sorted(chain(*self.groups.values()), key=lambda step: STEPS.index(type(step)))
        tasks = [Task.of(step) for step in steps]
        merged = [task for task in tasks if task.stage in (SplitStep.stage, HeadStep.stage)]
        merge = MergeStep(
            after=tuple(dict.fromkeys(task.group for task in merged)),
            runs=key_of([task.key for task in merged]),
            report=self.definition.report,
            base_variant=self.definition.base_variant,
            clinical=self.definition.clinical,
            candidates=self.definition.candidates,
            draw=draw,
        )
        return Plan([*tasks, Task.of(merge)])

    def _add(self, steps: Sequence[Step], size: Callable[[], float] = lambda: 0) -> str:
        """Arms share groups, and the first to ask for one makes it."""
        if (group := steps[0].group()) not in self.groups:
            self.bytes[group] = round(size())
            self.groups[group] = list(steps)
        return group

    def _parts(self, dataset: str) -> list[str]:
        spec = self.cohorts[dataset].spec
        return list(dict.fromkeys(name or dataset for name in (spec.train_on, spec.test_on)))

    def _prepare(self, dataset: str, images: Images) -> str:
        paths, tokens = [example.image.path for example in self.unmoved[dataset].examples], self.tokens[dataset]
        size = self._chunk_size(dataset)
        step = partial(PrepareStep, dataset=dataset, cohort=self.cohort_keys[dataset], cache=self.cache_name, size=size)
        steps = [
            step(images=images, chunk=chunk, files=key_of(paths[start : start + size], tokens[start : start + size]))
            for chunk, start in enumerate(range(0, len(paths), size))
        ]
        return self._add(steps, lambda: space.prepared_bytes(self.cache, images, len(paths)))

    def _split(self, dataset: str) -> SplitStep:
        if dataset not in self.splits:
            cohort, images = self.unmoved[dataset], self.definition.images
            after = tuple(self._prepare(part, images) for part in self._parts(dataset))
            how = cohort.spec.model_dump(include={"folds", "validation", "split_seed", "group_repeats"})
            examples = [(s.image.path, s.order, s.label, s.patient, s.split) for s in cohort.examples]
            used = dict.fromkeys(arm.encoder for arm in self.definition.arms if arm.dataset == dataset)
            tokens = self.tokens[dataset]
            classes = cohort.several_targets or cohort.classes
            self.splits[dataset] = SplitStep(
                after=after,
                dataset=dataset,
                cohort=self.cohort_keys[dataset],
                unmoved=key_of(cohort.to_json()),
                identity=key_of(
                    REVISIONS["decode"], REVISIONS["split"], examples, tokens, classes, cohort.task, how, images
                ),
                manifests=[step.key() for group in after for step in self.groups[group]],
                shards={name: found for name in used if (found := shards_behind(self.pins[name].weights))},
                probes={name: seen for name in used if (seen := probe_of(self.pins[name].weights))},
            )
            self._add([self.splits[dataset]])
        return self.splits[dataset]

    def _weights(self, encoder: str) -> list[str]:
        weights, token, gate = self.pins[encoder]
        return [self._add([AwaitStep(weights=weights, token=token, state=gate)])] if gate else []

    def _encode_steps(self, part: str, arm: Arm, features: FeatureSet) -> list[EncodeStep]:
        prepared = self._prepare(part, arm.method.images)
        # After the pixel checks too, so that no GPU is spent on a data set that they refuse.
        after = (prepared, self._split(arm.dataset).group(), *self._weights(arm.encoder))
        keys, each = [step.key() for step in self.groups[prepared]], self._chunks_a_job(part, arm.method)
        step = partial(EncodeStep, after=after, dataset=part, features=features)
        steps: list[EncodeStep] = []
        for start in range(0, len(keys), each):
            pieces, manifests = self._pieces(part, arm.method, start), keys[start : start + each]
            for piece in range(pieces):
                steps.append(step(chunk=len(steps), manifests=manifests, piece=piece, pieces=pieces))
        return steps

    def _pieces(self, dataset: str, method: Method, chunk: int) -> int:
        """A small cohort's few chunks would leave cores idle while the last was encoded."""
        if self.device == "cuda" or self.definition.chunk:
            return 1
        images, size = len(self.tokens[dataset]), self._chunk_size(dataset)
        piece = max(math.ceil(images / CHUNKS), TILES_A_CPU_TASK // space.tiles_in_image(method))
        return math.ceil(min(size, images - chunk * size) / piece)

    def _chunks_a_job(self, dataset: str, method: Method) -> int:
        """A GPU gets through a chunk in less time than its job takes to start. Resuming is still by the image."""
        if self.device != "cuda" or self.definition.chunk:
            return 1
        return max(1, TILES_A_GPU_JOB // (space.tiles_in_image(method) * self._chunk_size(dataset)))

    def _chunk_size(self, dataset: str) -> int:
        usual = min(max(math.ceil(len(self.tokens[dataset]) / CHUNKS), SMALLEST_CHUNK), LARGEST_CHUNK)
        return self.definition.chunk or usual

    def _feature_bytes(self, step: EncodeStep) -> float:
        if step.group() in self.groups:
            return 0
        features, images = step.features, len(self.tokens[step.dataset])
        return space.feature_bytes(self.cache, features.method, features.weights, images)

    def _caches_features(self, arm: Arm, encoding: list[list[EncodeStep]]) -> bool:
        tuning = arm.method.finetune
        if not tuning.blocks or tuning.cache is False:
            return not tuning.blocks
        size = round(sum(self._feature_bytes(steps[0]) for steps in encoding))
        fits = not size or tuning.cache is True or size < 0.8 * (free_bytes(self.cache) - self.bytes.total())
        if size:
            choice = "it will be cached" if fits else "there is no room, so it will be recomputed each epoch"
            say(f"Fine-tuning {arm.encoder} on {arm.dataset}: the frozen blocks' output is {decimal(size)}; {choice}.")
        return fits

    def _heads(self, arm: Arm, place: int, folds: int) -> None:
        split, (weights, token, _) = self._split(arm.dataset), self.pins[arm.encoder]
        features = FeatureSet(
            weights=weights, token=token, method=arm.method, cache=self.cache_name, device=self.device
        )
        encoding = [self._encode_steps(part, arm, features) for part in self._parts(arm.dataset)]
        if cached := self._caches_features(arm, encoding):
            inputs = [self._add(steps, partial(self._feature_bytes, steps[0])) for steps in encoding]
        else:
            inputs = [group for steps in encoding for group in steps[0].after]
        study = self.definition
        first = HeadStep(
            after=tuple(dict.fromkeys([split.group(), *inputs])),
            dataset=arm.dataset,
            cohort=split.cohort,
            data=split.identity,
            split=split.key(),
            features=features,
            cached=cached,
            variant=arm.variant,
            place=place,
            seed=0,
            fold=0,
            checkpoint_seconds=study.checkpoint_seconds,
            needs_validation=bool(study.clinical.aim) or arm.variant in self.definition.candidates,
        )
        fractions = sorted(set(study.label_fractions), reverse=True)
        for target, fraction, seed, fold in itertools.product(
            self.cohorts[arm.dataset].by_target, fractions, arm.seeds, range(folds)
        ):
            run = first.model_copy(update={"target": target, "fraction": fraction, "seed": seed, "fold": fold})
            names = filter(None, (arm.dataset, target, arm.encoder, arm.variant))
            run = run.model_copy(update={"model_folder": "/".join(map(file_name, names))})
            self.groups.setdefault(first.group(), []).append(run)
