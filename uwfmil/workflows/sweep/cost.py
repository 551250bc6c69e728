"""The GPU time that each of a sweep's steps may take."""

from collections.abc import Mapping
from functools import cache

from uwfmil.cluster.graph import Plan, Task
from uwfmil.cohort.cohort import Cohort
from uwfmil.workflows.estimate import HEAD_STEPS_A_SECOND, TUNING_STEPS_A_SECOND, GpuSeconds, tile_seconds
from uwfmil.workflows.sweep.feature_set import FeatureSet
from uwfmil.workflows.sweep.space import tiles_in_image
from uwfmil.workflows.sweep.steps.encode import EncodeStep
from uwfmil.workflows.sweep.steps.head import HeadStep

TRAINING_SHARE = 0.8  # of a data set's images, with the validation ones
USUAL_DEPTH = 12


class SweepCost:
    def __init__(self, plan: Plan, cohorts: Mapping[str, Cohort]) -> None:
        self.plan, self.cohorts, self.tile_seconds = plan, cohorts, cache(tile_seconds)

    def __call__(self, task: Task) -> GpuSeconds:
        step = task.step
        if isinstance(step, EncodeStep):
            images = len(self.cohorts[step.dataset].examples) / len(self.plan.groups[task.group])
            return GpuSeconds(seconds := images * self._bag_seconds(step.features), seconds)
        return self._head(step if isinstance(step, HeadStep) else self.plan.steps(HeadStep)[0][1])  # or a final fit

    def _bag_seconds(self, features: FeatureSet) -> float:
        return tiles_in_image(features.method) * self.tile_seconds(features.weights)

    def _head(self, head: HeadStep) -> GpuSeconds:
        method, step = head.features.method, 1 / HEAD_STEPS_A_SECOND
        if method.finetune.blocks:
            passes = 3 * method.finetune.blocks / USUAL_DEPTH + (0 if head.cached else 1)
            step = 1 / TUNING_STEPS_A_SECOND + passes * self._bag_seconds(head.features)
        bags = TRAINING_SHARE * head.fraction * len(self.cohorts[head.dataset].examples)
        return GpuSeconds.of_epochs(bags * step, method.head.epochs, method.head.patience)
