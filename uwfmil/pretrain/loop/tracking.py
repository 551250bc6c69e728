"""Starts a run's tracker, or goes on with it."""

from pathlib import Path

from accelerate import Accelerator

from uwfmil.core.files import read_json_if_there
from uwfmil.encoders.sources.pretrained import RUN_FILE
from uwfmil.pretrain.settings import Pretraining

PROJECT = "uwfmil"


def start_tracker(accelerator: Accelerator, settings: Pretraining, folder: Path) -> None:
    logged = {name: value for name, value in settings.science().items() if value is not None}
    # TensorBoard takes a folder for a run, and makes a new one inside it each time that it is given settings.
    is_known = settings.tracker == "tensorboard" and (folder / PROJECT).exists()
    wandb = {"id": read_json_if_there(folder / RUN_FILE).get("id"), "resume": "allow"}
    accelerator.init_trackers(PROJECT, None if is_known else logged, {"wandb": wandb})
