"""The settings of a pretrain run. With no method or start named, every default is the paper's."""

import math
from typing import Annotated, Any, Literal

from pydantic import Field

from uwfmil.cohort.settings import Dataset
from uwfmil.core.config import Count, Rate, Seconds, Seed, Settings, Share, SmallCount, one_of
from uwfmil.pretrain.methods.registry import PRETEXTS, usual_for
from uwfmil.shards.settings import Colour, Side

WARMUP_SHARE = 0.1
ADAPTING = ("adapt", "tuned_blocks", "lora_rank", "normalise")  # read only where there is a start
FREE = {"precision", "micro_batch", "workers", "compile", "cuda_graph", "checkpoint_seconds", "tracker"}


def with_first_defaults(given: dict[str, Any]) -> dict[str, Any]:
    """A run that began in the first format had the paper's, whatever its start, length or batch."""
    adapting = {"adapt": "full", "encoder_rate": 1, "frozen_share": 0} if given.get("init") else {}
    return {**PRETEXTS["mae"].from_scratch._asdict(), "warmup_epochs": 5, **adapting, **given}


def _usual_rate(earlier: dict[str, Any]) -> float:
    """By the square root of the batch, which is the rule for Adam."""
    usual = usual_for(earlier)
    if earlier["scale_learning_rate"]:
        return usual.learning_rate
    return usual.learning_rate * math.sqrt(earlier["batch_size"] / usual.batch_size)


class Pretraining(Settings):
    method: Annotated[str, one_of(PRETEXTS)] = "mae"
    model: Literal["tiny", "small", "base", "large"] = "small"
    init: str | None = None
    epochs: Count = Field(default_factory=lambda earlier: usual_for(earlier).epochs)
    patience: Count = 5
    warmup_epochs: Annotated[float, Field(ge=0, le=1_000_000)] = Field(
        default_factory=lambda earlier: WARMUP_SHARE * earlier["epochs"]
    )
    batch_size: Count = Field(default_factory=lambda earlier: usual_for(earlier).batch_size)
    scale_learning_rate: bool = False
    learning_rate: Rate = Field(default_factory=_usual_rate)
    weight_decay: Annotated[float, Field(ge=0, le=100)] = 0.05
    crops: SmallCount = Field(default_factory=lambda earlier: usual_for(earlier).crops)
    max_black: Share = 0.3
    seed: Seed = 0

    mask_ratio: Annotated[float, Field(ge=0.05, le=0.95)] = 0.75
    normalise_targets: bool = False

    local_views: SmallCount = 8
    prototypes: Annotated[int, Field(ge=2, le=1_000_000)] = 8192
    teacher_momentum: Annotated[float, Field(ge=0, lt=1)] = 0.994

    adapt: Literal["lora", "full"] = "lora"
    tuned_blocks: Annotated[int, Field(ge=0, le=100)] = 1
    lora_rank: SmallCount = 64
    normalise: Literal["paper", "encoder"] = "paper"
    encoder_rate: Rate = Field(default_factory=lambda earlier: 0.1 if earlier["init"] else 1.0)
    frozen_share: Annotated[float, Field(ge=0, lt=1)] = Field(
        default_factory=lambda earlier: 0.1 if earlier["init"] else 0.0
    )

    probe: Dataset | None = None
    probe_images: Annotated[int, Field(ge=8, le=1_000_000)] = 1000

    size: Side | None = None  # this and colour are for shards that another tool wrote
    colour: Colour | None = None

    precision: Literal["auto", "fp32", "bf16", "fp16"] = "auto"
    micro_batch: Count = Field(default_factory=lambda earlier: usual_for(earlier).micro_batch)
    workers: Annotated[int, Field(ge=0, le=1024)] = 8
    compile: bool = False
    cuda_graph: bool = True
    checkpoint_seconds: Seconds = 600
    tracker: Literal["tensorboard", "wandb"] | None = None

    def science(self) -> dict[str, Any]:
        """What must not change when a run resumes. The probe is known by its images, and its paths are private."""
        return self.model_dump(exclude={*FREE, "probe", "probe_images"})

    def idle(self) -> list[str]:
        """The settings that were given, and that this run does not read."""
        others = [name for method, each in PRETEXTS.items() if method != self.method for name in each.own_settings]
        unread = [*others, *(() if self.init else ADAPTING), *(() if self.probe else ("probe_images",))]
        return [name for name in unread if getattr(self, name) != type(self).model_fields[name].default]
