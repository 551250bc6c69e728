"""Encoders that older releases of `uwfmil pretrain` wrote."""

from typing import Literal

from uwfmil.core.files import Json

FIRST_FORMAT_POOLING: Literal["mean"] = "mean"


def upgrade_description(description: Json) -> Json:
    """The first format's encoders all took one channel, and gave their mean and std as bare numbers."""
    model_input = {"channels": 1, **description["input"]}
    for name in ("mean", "std"):
        if isinstance(model_input[name], int | float):
            model_input[name] = [model_input[name]]
    return {**description, "input": model_input}


def implied_pooling(description: Json) -> Literal["mean"] | None:
    """The pooling of an encoder whose file does not name one; None where it does."""
    if "pooling" in description:
        return None
    return FIRST_FORMAT_POOLING


def implied_pooling_of_run(run_record: Json) -> Literal["mean"] | None:
    """The same, from the run.json of a run that has yet to write its encoder."""
    if "method" in run_record.get("identity", {}):
        return None
    return FIRST_FORMAT_POOLING


def training_start(description: Json) -> tuple[str, str | None]:
    """The method that trained it, and the encoder that it started from. The first format had only MAE."""
    settings = description.get("settings", {})
    return settings.get("method", "mae"), settings.get("init")
