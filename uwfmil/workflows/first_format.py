"""Steps from the untyped inputs of a first-format plan: those that are read once it has run."""

from typing import Any

from uwfmil.core.files import Json
from uwfmil.pretrain.settings import with_first_defaults
from uwfmil.workflows.pretrain.step import PretrainStep
from uwfmil.workflows.sweep.feature_set import FeatureSet
from uwfmil.workflows.sweep.steps.head import HeadStep
from uwfmil.workflows.sweep.steps.merge import MergeStep
from uwfmil.workflows.sweep.steps.split import SplitStep


def _features(inputs: Json) -> FeatureSet:
    encoder, method = inputs["encoders"][inputs["encoder"]], inputs["methods"][inputs["method"]]
    return FeatureSet(**encoder, method=method, cache=inputs["cache"], device=inputs["device"])


def split(**inputs: Any) -> SplitStep:
    kept = {name: inputs[name] for name in ("dataset", "manifests", "shards")}
    return SplitStep(**kept, cohort=inputs["cohorts"][inputs["dataset"]], identity="")


def head(**inputs: Any) -> HeadStep:
    kept = {name: inputs[name] for name in ("dataset", "variant", "seed", "fold", "split", "cached")}
    kept |= {"cohort": inputs["cohorts"][inputs["dataset"]], "checkpoint_seconds": inputs["checkpoint_seconds"]}
    return HeadStep(**kept, features=_features(inputs), data="")


def merge(**inputs: Any) -> MergeStep:
    return MergeStep(runs="", report=inputs["report"], base_variant=inputs["base_variant"], draw=inputs["draw"])


def pretrain(**inputs: Any) -> PretrainStep:
    kept = {name: inputs[name] for name in ("shards", "index", "device", "init")}
    return PretrainStep(**kept, settings=with_first_defaults(inputs["settings"]), id="")
