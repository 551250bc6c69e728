"""Every stage, in the order in which its command runs it."""

from uwfmil.cluster.step import Step
from uwfmil.workflows.pretrain.step import PretrainStep
from uwfmil.workflows.shard.steps import IndexStep, PackStep, ScanStep, SelectStep
from uwfmil.workflows.sweep.steps.encode import EncodeStep
from uwfmil.workflows.sweep.steps.head import HeadStep
from uwfmil.workflows.sweep.steps.merge import MergeStep
from uwfmil.workflows.sweep.steps.prepare import PrepareStep
from uwfmil.workflows.sweep.steps.split import SplitStep
from uwfmil.workflows.sweep.steps.weights import AwaitStep
from uwfmil.workflows.train.step import TrainStep
from uwfmil.workflows.trial.step import TrialStep

STEPS: list[type[Step]] = [
    *(ScanStep, SelectStep, PackStep, IndexStep),
    PretrainStep,
    *(PrepareStep, SplitStep, AwaitStep, EncodeStep, HeadStep, MergeStep),
    TrainStep,
    TrialStep,
]
