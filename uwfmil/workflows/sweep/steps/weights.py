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


class AwaitStep(SweepStep):
    stage = "weights"
    default_needs = Needs(cpus=1, memory_gb=1)

    weights: Weights
    token: str
    state: str  # the pretrain run's

    def group(self) -> str:
        return f"weights/{self.weights.name}"

    def awaited_folder(self) -> str:
        return self.state

    def key(self) -> str:
        return key_of(self.group(), self.token)

    def work(self, folder: SweepFolder, stop: Stop) -> Outcome:
        """It has to poll only where the pretrain run is not a Slurm job."""
        path, name = Path(self.weights.path), self.weights.name
        while not path.exists() and is_active(Path(self.state)):
            for _ in range(30):
                stop.check()
                time.sleep(1)
        if not path.exists():
            raise WorkError(f"The pretrain run {name} ended without an encoder; resume it, then run this again.")
        return Outcome([path])
