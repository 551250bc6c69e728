"""Turns a resolved study into a graph of steps.

A data set's images are prepared in chunks, and then checked and split into folds. They are encoded once for each
feature set. Each run trains one head. Covariates add runs of their own, and a last step merges all into the tables.
"""

import itertools
import math
from collections import Counter
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path

from rich.filesize import decimal

from uwfmil.cluster.graph import Plan, Task
from uwfmil.cluster.step import Step
from uwfmil.cohort.cohort import Cohort
from uwfmil.cohort.fellows import fellow_rows
from uwfmil.core.files import free_bytes
from uwfmil.core.iterables import chunks, grouped
from uwfmil.core.keys import distinct_file_names, key_of
from uwfmil.core.messages import say
from uwfmil.core.version import REVISIONS
from uwfmil.imaging.settings import Images
from uwfmil.method import Method
from uwfmil.mil.saved.label_source import label_source_of
from uwfmil.workflows.sweep import space
from uwfmil.workflows.sweep.covariate_runs import covariate_steps
from uwfmil.workflows.sweep.definition import Arm, ResolvedStudy
from uwfmil.workflows.sweep.feature_set import FeatureSet
from uwfmil.workflows.sweep.planned_encoder import plan_encoder
from uwfmil.workflows.sweep.preflight import count_folds
from uwfmil.workflows.sweep.stamps import ImageStamps
from uwfmil.workflows.sweep.steps.covariates import CovariateStep
from uwfmil.workflows.sweep.steps.encode import EncodeStep
from uwfmil.workflows.sweep.steps.head import HeadStep
from uwfmil.workflows.sweep.steps.merge import MERGED_STAGES, MergeStep
from uwfmil.workflows.sweep.steps.prepare import PrepareStep
from uwfmil.workflows.sweep.steps.split import SplitStep
from uwfmil.workflows.sweep.steps.weights import AwaitStep

STAGE_ORDER: list[type[Step]] = [PrepareStep, SplitStep, AwaitStep, EncodeStep, HeadStep, CovariateStep]

CHUNKS = 16  # enough to share out, and few enough that starting a job is not most of its time
MIN_CHUNK = 48  # images
MAX_CHUNK = 2048
TILES_A_GPU_JOB = 800_000  # two minutes at 7,000 tiles a second, and within the hour on a card twenty times slower
MIN_TILES_A_CPU_TASK = 200  # ten seconds of a core with ResNet-18
MAX_SHARE_OF_FREE_DISK = 0.8  # for the cached output of a fine-tuned encoder's frozen blocks

# The only settings of a data set that no head depends on. Its paths are in the key by way of its images.
_UNUSED_BY_HEADS = {"source", "image_root", "by", "graders", "covariates", "categories", "encoders", "seeds"}


class PlannedDataset:
    """A data set's cohort, in the forms that keys are made from."""

    def __init__(self, name: str, cohort: Cohort, stamps: ImageStamps, chunk: int | None) -> None:
        self.name = name
        self.cohort = cohort
        self.cohort_key = key_of(cohort.to_json())
        self.at_first_paths = stamps.at_first_paths(name, cohort)
        self.folds = count_folds(cohort)
        # Each image's first path and content id: the same after a move, and different after an edit.
        self.files = [(image.first_path or image.path, stamps.content_id(image.path)) for image in cohort.images]
        even_share = math.ceil(len(self.files) / CHUNKS)
        self.chunk_size = chunk or min(max(even_share, MIN_CHUNK), MAX_CHUNK)

    @property
    def sources(self) -> list[str]:
        """The data sets whose images it uses: itself, or the two that it pairs."""
        spec = self.cohort.spec
        return list(dict.fromkeys([spec.train_on or self.name, spec.test_on or self.name]))

    @cached_property
    def fellows_key(self) -> str:
        return key_of(fellow_rows(self.cohort.examples))

    def data_key(self, images: Images) -> str:
        """All that a head's training, validation and test examples depend on."""
        cohort = self.cohort
        revisions = [REVISIONS[stage] for stage in ("decode", "prepare", "split")]
        examples = [(example.order, example.label, example.patient, example.split) for example in cohort.examples]
        targets = (cohort.several_targets, cohort.task, cohort.classes, cohort.columns)
        settings = cohort.spec.model_dump(mode="json", exclude=_UNUSED_BY_HEADS)
        for of_target in settings.get("targets", {}).values():
            of_target.pop("graders", None)
        return key_of(revisions, self.files, examples, targets, settings, images)


class SweepPlanner:
    """Builds a study's steps. Arms that need the same images, folds or features share the steps that make them."""

    def __init__(
        self, study: ResolvedStudy, cohorts: dict[str, Cohort], stamps: ImageStamps, out: Path, cache: Path, device: str
    ) -> None:
        self.study = study
        self.cache = cache
        self.stored_cache = str(cache.relative_to(out) if cache.is_relative_to(out) else cache)
        self.device = device
        self.datasets = {name: PlannedDataset(name, cohort, stamps, study.chunk) for name, cohort in cohorts.items()}
        # An encoder that is joined to another is planned, and encoded, as it would be alone.
        wanted = {member.name: member for weights in study.encoders.values() for member in weights.members}
        methods = grouped((name, arm.method) for arm in study.arms for name in self._member_names(arm))
        self.encoders = {name: plan_encoder(weights, methods[name], cache) for name, weights in wanted.items()}

        self.dataset_folders = distinct_file_names(cohorts)
        self.encoder_folders = distinct_file_names(study.encoders)
        self.variant_folders = distinct_file_names(arm.variant for arm in study.arms)

        self.groups: dict[str, list[Step]] = {}
        self.splits: dict[str, SplitStep] = {}
        self.cache_bytes: Counter[str] = Counter()  # that each group will add

    def plan(self, *, with_report: bool) -> Plan:
        # Fine-tuning comes last: whether its tokens are cached depends on the room that the rest leaves.
        arms = sorted(self.study.arms, key=lambda arm: arm.method.tunes_encoder)
        for position, arm in enumerate(arms):
            self._add_heads(arm, position)
        self._add_covariate_runs()

        steps = list(itertools.chain.from_iterable(self.groups.values()))
        steps.sort(key=lambda step: STAGE_ORDER.index(type(step)))
        tasks = [Task.of(step) for step in steps]
        merged = [task for task in tasks if task.stage in MERGED_STAGES]
        merge = MergeStep(
            after=tuple(dict.fromkeys(task.group for task in merged)),
            runs=key_of([task.key for task in merged]),
            report=self.study.report,
            base_variant=self.study.base_variant,
            clinical=self.study.clinical,
            candidates=self.study.candidates,
            draw=with_report,
        )
        return Plan([*tasks, Task.of(merge)])

    def _member_names(self, arm: Arm) -> list[str]:
        return [member.name for member in self.study.encoders[arm.encoder].members]

    def _add_group(self, steps: Sequence[Step], cache_bytes: float = 0) -> str:
        """Returns the group's name. The first arm to ask for a group makes it."""
        group = steps[0].group()
        if group not in self.groups:
            self.groups[group] = list(steps)
            self.cache_bytes[group] = round(cache_bytes)
        return group

    def _add_prepare(self, dataset: PlannedDataset, images: Images) -> str:
        group = PrepareStep.group_for(dataset.name, images)
        if group in self.groups:
            return group
        steps = [
            PrepareStep(
                dataset=dataset.name,
                cohort=dataset.cohort_key,
                images=images,
                cache=self.stored_cache,
                chunk=number,
                size=dataset.chunk_size,
                files=key_of(files),
            )
            for number, files in enumerate(chunks(dataset.files, dataset.chunk_size))
        ]
        return self._add_group(steps, space.prepared_bytes(self.cache, images, len(dataset.files)))

    def _add_split(self, dataset: PlannedDataset) -> SplitStep:
        if dataset.name in self.splits:
            return self.splits[dataset.name]
        prepared = [self._add_prepare(self.datasets[source], self.study.images) for source in dataset.sources]
        manifests = []
        for group in prepared:
            manifests += [step.key() for step in self.groups[group]]
        arms = [arm for arm in self.study.arms if arm.dataset == dataset.name]
        encoders = {name: self.encoders[name] for arm in arms for name in self._member_names(arm)}
        split = SplitStep(
            after=tuple(prepared),
            dataset=dataset.name,
            cohort=dataset.cohort_key,
            first_cohort=key_of(dataset.at_first_paths.to_json()),
            data_key=dataset.data_key(self.study.images),
            manifests=manifests,
            shards={name: encoder.shards for name, encoder in encoders.items() if encoder.shards},
            probes={name: encoder.probe for name, encoder in encoders.items() if encoder.probe},
        )
        self.splits[dataset.name] = split
        self._add_group([split])
        return split

    def _add_wait_for_weights(self, name: str) -> list[str]:
        """The group that waits for an encoder, if it is still pretraining."""
        encoder = self.encoders[name]
        if not encoder.awaited_folder:
            return []
        wait = AwaitStep(weights=encoder.weights, weights_id=encoder.weights_id, state=encoder.awaited_folder)
        return [self._add_group([wait])]

    def _encode_steps(self, source: PlannedDataset, features: FeatureSet, after: list[str]) -> list[EncodeStep]:
        """They are not added to the plan here, since a fine-tuned arm may do without them."""
        prepared = self._add_prepare(source, features.method.images)
        manifests = [step.key() for step in self.groups[prepared]]
        steps: list[EncodeStep] = []
        for number, job_manifests in enumerate(chunks(manifests, self._chunks_a_job(source, features.method))):
            pieces = self._pieces_of_chunk(source, features.method, number)
            for piece in range(pieces):
                step = EncodeStep(
                    after=(prepared, *after),
                    dataset=source.name,
                    features=features,
                    chunk=len(steps),
                    manifests=job_manifests,
                    piece=piece,
                    pieces=pieces,
                )
                steps.append(step)
        return steps

    def _chunks_a_job(self, dataset: PlannedDataset, method: Method) -> int:
        """A GPU gets through a chunk in less time than its job takes to start. Resuming is still by the image."""
        if self.device != "cuda" or self.study.chunk:
            return 1
        tiles_in_chunk = space.tiles_in_image(method) * dataset.chunk_size
        return max(1, TILES_A_GPU_JOB // tiles_in_chunk)

    def _pieces_of_chunk(self, dataset: PlannedDataset, method: Method, chunk: int) -> int:
        """On CPUs, a small cohort's few chunks would leave cores idle while the last was encoded."""
        if self.device == "cuda" or self.study.chunk:
            return 1
        images = len(dataset.files)
        images_in_chunk = min(dataset.chunk_size, images - chunk * dataset.chunk_size)
        images_in_piece = max(math.ceil(images / CHUNKS), MIN_TILES_A_CPU_TASK // space.tiles_in_image(method))
        return math.ceil(images_in_chunk / images_in_piece)

    def _new_feature_bytes(self, step: EncodeStep) -> float:
        """What this step's whole group would add to the cache, unless it is in the plan already."""
        if step.group() in self.groups:
            return 0
        images = len(self.datasets[step.dataset].files)
        return space.feature_bytes(self.cache, step.features.method, step.features.weights, images)

    def _caches_features(self, arm: Arm, size: int) -> bool:
        """A frozen encoder's are always cached. Fine-tuning can run its frozen blocks again each epoch instead."""
        if not arm.method.tunes_encoder:
            return True
        setting = arm.method.finetune.cache
        if setting is False or arm.method.tunes_whole_encoder:  # which has no frozen blocks
            return False
        if size == 0:
            return True
        room = MAX_SHARE_OF_FREE_DISK * (free_bytes(self.cache) - self.cache_bytes.total())
        is_cached = setting is True or size < room
        choice = "it will be cached" if is_cached else "there is no room, so it will be recomputed each epoch"
        say(f"Fine-tuning {arm.encoder} on {arm.dataset}: the frozen blocks' output is {decimal(size)}; {choice}.")
        return is_cached

    def _add_features(self, arm: Arm, features: FeatureSet, split: SplitStep) -> tuple[list[str], bool]:
        """Returns the groups that an arm's heads must wait for, and whether they read features from the cache."""
        # Encoding waits for the pixel checks too, so that no GPU is spent on a data set that they refuse.
        after = [split.group(), *self._add_wait_for_weights(features.weights.name)]
        sources = [self.datasets[name] for name in self.datasets[arm.dataset].sources]
        encodings = [self._encode_steps(source, features, after) for source in sources]
        sizes = [self._new_feature_bytes(steps[0]) for steps in encodings]

        is_cached = self._caches_features(arm, round(sum(sizes)))
        inputs = [split.group()]
        for steps, size in zip(encodings, sizes, strict=True):
            if is_cached:
                inputs.append(self._add_group(steps, size))
            else:
                inputs.extend(steps[0].after)
        return inputs, is_cached

    def _feature_set(self, name: str, method: Method) -> FeatureSet:
        encoder = self.encoders[name]
        return FeatureSet(
            weights=encoder.weights,
            weights_id=encoder.weights_id,
            method=method,
            cache=self.stored_cache,
            device=self.device,
        )

    def _add_heads(self, arm: Arm, position: int) -> None:
        dataset = self.datasets[arm.dataset]
        split = self._add_split(dataset)
        members = [self._feature_set(name, arm.method) for name in self._member_names(arm)]
        features = FeatureSet.of_members(self.study.encoders[arm.encoder], members)
        inputs = []
        for member in members:
            groups, is_cached = self._add_features(arm, member, split)  # only frozen encoders are joined
            inputs += groups
        required_outputs = self.study.required_outputs
        if self.study.clinical.aim or arm.variant in self.study.candidates:
            required_outputs += ("held_probabilities",)  # thresholds and a grid's choice come from validation
        if dataset.cohort.covariates:
            required_outputs += ("held_outputs",)  # the images' weight beside the covariates is fitted to these
        template = HeadStep(
            after=tuple(dict.fromkeys(inputs)),
            dataset=arm.dataset,
            cohort=split.cohort,
            data=split.data_key,
            split=split.key(),
            features=features,
            cached=is_cached,
            fellows_key=dataset.fellows_key if arm.method.head.fellow_eye else "",
            variant=arm.variant,
            arm_number=position,
            seed=0,
            fold=0,
            checkpoint_seconds=self.study.checkpoint_seconds,
            required_outputs=required_outputs,
        )

        heads = self.groups.setdefault(template.group(), [])
        for target, cohort in dataset.cohort.by_target.items():
            of_target = {
                "target": target,
                "model_folder": self._model_folder(arm, target),
                "labels_key": key_of(label_source_of(cohort, target)),
            }
            for fraction, seed, fold in itertools.product(self.study.label_fractions, arm.seeds, range(dataset.folds)):
                run = {**of_target, "fraction": fraction, "seed": seed, "fold": fold}
                heads.append(template.model_copy(update=run))

    def _add_covariate_runs(self) -> None:
        heads = [step for steps in self.groups.values() for step in steps if isinstance(step, HeadStep)]
        cohorts = {name: dataset.cohort for name, dataset in self.datasets.items()}
        splits = {name: split.group() for name, split in self.splits.items()}
        for step in covariate_steps(heads, cohorts, splits):
            self.groups.setdefault(step.group(), []).append(step)

    def _model_folder(self, arm: Arm, target: str) -> str:
        parts = [self.dataset_folders[arm.dataset]]
        if target:
            target_folders = distinct_file_names(self.datasets[arm.dataset].cohort.by_target)
            parts.append(target_folders[target])
        parts += [self.encoder_folders[arm.encoder], self.variant_folders[arm.variant]]
        return "/".join(parts)
