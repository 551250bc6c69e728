"""Pretrain runs of earlier releases, which resume as they began.

8465f5d wrote checkpoints of format 1. It had only the MAE, and its own kind of start and order of images.
c35ff6e wrote format 2. Its encoder waited for few steps, `patience` counted from the first epoch, the probe tried one
pooling, and RETFound's MAE kept its final norm. All of that holds for format 1 too.
"""

from collections.abc import Sequence
from typing import Any, TypeVar

import numpy as np
from pydantic import BaseModel

from uwfmil.core.arrays import Array
from uwfmil.core.files import Json

Start = TypeVar("Start", bound=BaseModel)

# The settings that have been added since each format, as its runs had them.
ADDED_SINCE_FIRST = {
    "method": "mae",
    "local_views": 8,
    "prototypes": 8192,
    "teacher_momentum": 0.994,
    "adapt": "lora",
    "tuned_blocks": 1,
    "lora_rank": 64,
    "normalise": "paper",
    "encoder_rate": 1.0,
    "frozen_share": 0.0,
    "size": None,
    "colour": None,
    "the probe's images": None,
}
ADDED_SINCE_SECOND = {"teacher": None, "keep_teacher": False, "zoom": 1.0, "teacher weights": None}
SHARDS_MIXED_AT_ONCE = 8
SECOND_FORMAT_FROZEN_STEPS = 200  # at most


def upgrade_run(run: Json) -> Json:
    """run.json. It gains `kept_settings`: those that a command which does not name them takes from the run."""
    if not run or "teacher" in run["identity"]:
        return run
    identity = ADDED_SINCE_FIRST | ADDED_SINCE_SECOND | run["identity"]
    # Their defaults have changed, so the command that began the run would no longer describe it.
    kept = ["teacher_momentum"]
    if identity["init"] and identity["method"] == "mae":
        kept.append("method")
    if "method" not in run["identity"]:
        kept += ["warmup_epochs", "learning_rate"]
        if identity["init"]:
            identity["adapt"] = "full"
            kept += ["epochs", "adapt", "encoder_rate", "frozen_share"]
    return run | {"identity": identity, "kept_settings": kept}


def upgrade_checkpoint(about: Json) -> Json:
    """A checkpoint's description. The marks are saved again with every later checkpoint of the run."""
    marks = {}
    if about["version"] <= 1:
        marks["first_format"] = True
    if about["version"] <= 2:
        marks["second_format"] = True
    return about | {"progress": about["progress"] | marks}


def second_format_start(weights: Start) -> Start:
    return weights.model_copy(update={"norm_after_pooling": False})


def first_format_start(recipe: Json, stem_weight: Any) -> tuple[Json, Any]:
    """A start was folded to one channel, took the paper's input, and was pooled by its mean.

    `stem_weight` is [width, channels, patch, patch]. Its sum over the channels answers a grey image exactly as the
    original answers that image in every channel.
    """
    recipe = recipe | {
        "arguments": recipe["arguments"] | {"in_chans": 1},
        "pooling": "mean",
        "input": recipe["input"] | {"channels": 1, "mean": 0.5, "std": 0.5},
    }
    return recipe, stem_weight.sum(1)[:, None]


def first_format_order(counts: Sequence[int], seed: int, epoch: int) -> tuple[Array, Array]:
    """An epoch's images, and the lane of each. It mixed the images of a few shards at a time. Each shard is a lane."""
    rng = np.random.default_rng([seed, epoch])
    shard_of_image = np.repeat(np.arange(len(counts)), counts)
    group_of_image = rng.permutation(len(counts))[shard_of_image] // SHARDS_MIXED_AT_ONCE
    images = np.lexsort((rng.random(len(group_of_image)), group_of_image))
    return images, shard_of_image[images]
