"""The registry of stages. A stored plan names each task's stage, and its class is looked up here."""

from uwfmil.cluster.step import Step
from uwfmil.workflows.predict.steps import PredictStep, ScoreStep
from uwfmil.workflows.pretrain.step import PretrainStep
from uwfmil.workflows.shard.steps.index import IndexStep
from uwfmil.workflows.shard.steps.pack import PackStep
from uwfmil.workflows.shard.steps.scan import ScanStep
from uwfmil.workflows.shard.steps.select import SelectStep
from uwfmil.workflows.sweep.steps.covariates import CovariateStep
from uwfmil.workflows.sweep.steps.encode import EncodeStep
from uwfmil.workflows.sweep.steps.head import HeadStep
from uwfmil.workflows.sweep.steps.merge import MergeStep
from uwfmil.workflows.sweep.steps.prepare import PrepareStep
from uwfmil.workflows.sweep.steps.split import SplitStep
from uwfmil.workflows.sweep.steps.weights import AwaitStep
from uwfmil.workflows.train.step import TrainStep
from uwfmil.workflows.trial.step import TrialStep

# In the order in which each command runs them. A sweep's planner sorts its tasks by it.
STEPS: list[type[Step]] = [
    # shard
    ScanStep,
    SelectStep,
    PackStep,
    IndexStep,
    # pretrain
    PretrainStep,
    # sweep, and train, which ends in TrainStep in place of the merge
    PrepareStep,
    SplitStep,
    AwaitStep,
    EncodeStep,
    HeadStep,
    CovariateStep,
    MergeStep,
    TrainStep,
    # predict
    PredictStep,
    ScoreStep,
    # doctor
    TrialStep,
]
