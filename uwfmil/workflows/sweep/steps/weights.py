"""Waits, without a GPU, for an encoder that is still pretraining."""

import time
from pathlib import Path

from uwfmil.cluster.status import is_active
from uwfmil.cluster.step import Needs, Outcome
from uwfmil.core.errors import WorkError
from uwfmil.core.keys import key_of
from uwfmil.core.stop import Stop
from uwfmil.encoders.weights import Weights
from uwfmil.workflows.sweep.folder import SweepFolder, SweepStep

POLL_SECONDS = 30


class AwaitStep(SweepStep):
    """Ends when a pretrain run has written its encoder, so that the steps which need it can wait for this one."""

    stage = "weights"
    default_needs = Needs(cpus=1, memory_gb=1)

    weights: Weights
    weights_id: str
    state: str  # the pretrain run's state folder

    def group(self) -> str:
        return f"weights/{self.weights.name}"

    def awaited_folder(self) -> str:
        return self.state

    def key(self) -> str:
        return key_of(self.group(), self.weights_id)

    def work(self, folder: SweepFolder, stop: Stop) -> Outcome:
        # Slurm holds this task back for a run that is one of its jobs. Any other run has to be polled.
        path = Path(self.weights.path)
        while not path.exists() and is_active(Path(self.state)):
            for _ in range(POLL_SECONDS):
                stop.check()
                time.sleep(1)
        if not path.exists():
            name = self.weights.name
            raise WorkError(f"The pretrain run {name} ended without an encoder; resume it, then run this again.")
        return Outcome(cached=[path])
