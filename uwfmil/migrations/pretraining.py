"""Pretrain runs of release 8465f5d, whose checkpoints are of format 1.

It had only the MAE. A run that it began resumes with the settings, the start and the order of images that it had.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np

from uwfmil.core.arrays import Array
from uwfmil.core.files import Json

# The settings that have been added since, as such a run had them.
ADDED_SETTINGS = {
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
SHARDS_MIXED_AT_ONCE = 8


def upgrade_run(run: Json) -> Json:
    """run.json. It gains `kept_settings`: those that a command which does not name them takes from the run."""
    if not run or "method" in run["identity"]:
        return run
    identity = ADDED_SETTINGS | run["identity"]
    # Their defaults have changed, so the command that began the run would no longer describe it.
    kept = ["warmup_epochs", "learning_rate"]
    if identity["init"]:
        identity["adapt"] = "full"
        kept += ["epochs", "adapt", "encoder_rate", "frozen_share"]
    return run | {"identity": identity, "kept_settings": kept}


def upgrade_checkpoint(about: Json) -> Json:
    """A checkpoint's description. The mark is saved again with every later checkpoint of the run."""
    if about["version"] >= 2:
        return about
    return about | {"progress": about["progress"] | {"first_format": True}}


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
