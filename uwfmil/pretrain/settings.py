"""The settings of a pretrain run. With no method or start named, every default is the paper's."""

import math
from typing import Annotated, Any, Literal

from pydantic import Field

from uwfmil.cohort.settings import Dataset
from uwfmil.core.config import Count, Rate, Seconds, Seed, Settings, Share, SmallCount, one_of
from uwfmil.imaging.settings import Images
from uwfmil.pretrain.methods.registry import PRETEXTS, MethodDefaults
from uwfmil.shards.settings import Colour, Side

WARMUP_SHARE = 0.1
DEFAULT_TEACHER = "hf:facebook/dinov2-base"
ADAPTING_SETTINGS = ("adapt", "tuned_blocks", "lora_rank", "normalise")
FREE_ON_RESUME = {"precision", "micro_batch", "workers", "compile", "cuda_graph", "checkpoint_seconds", "tracker"}


def _defaults(earlier: dict[str, Any]) -> MethodDefaults:
    """pydantic gives a default's factory the settings that are declared before it."""
    method = PRETEXTS[earlier["method"]]
    if earlier["init"] or method.from_scratch is None:
        return method.from_a_start
    return method.from_scratch


def _default_learning_rate(earlier: dict[str, Any]) -> float:
    """It follows the square root of the batch, which is the rule for Adam."""
    defaults = _defaults(earlier)
    if earlier["scale_learning_rate"]:
        return defaults.learning_rate
    return defaults.learning_rate * math.sqrt(earlier["batch_size"] / defaults.batch_size)


class Pretraining(Settings):
    """The settings of `uwfmil pretrain`. docs/pretraining.md describes each."""

    method: Annotated[str, one_of(PRETEXTS)] = "mae"
    model: Literal["tiny", "small", "base", "large"] = "small"
    init: str | None = None
    epochs: Count = Field(default_factory=lambda earlier: _defaults(earlier).epochs)
    patience: Count = 5
    warmup_epochs: Annotated[float, Field(ge=0, le=1_000_000)] = Field(
        default_factory=lambda earlier: WARMUP_SHARE * earlier["epochs"]
    )
    batch_size: Count = Field(default_factory=lambda earlier: _defaults(earlier).batch_size)
    scale_learning_rate: bool = False
    learning_rate: Rate = Field(default_factory=_default_learning_rate)
    weight_decay: Annotated[float, Field(ge=0, le=100)] = 0.05
    crops: SmallCount = Field(default_factory=lambda earlier: _defaults(earlier).crops)
    max_black: Share = Field(default_factory=lambda earlier: _defaults(earlier).max_black)
    seed: Seed = 0

    # MAE
    mask_ratio: Annotated[float, Field(ge=0.05, le=0.95)] = 0.75
    normalise_targets: bool = False

    # DINO
    local_views: SmallCount = 8
    prototypes: Annotated[int, Field(ge=2, le=1_000_000)] = 8192
    teacher_momentum: Annotated[float, Field(ge=0, lt=1)] = 0.994  # the planner suits this default to the run

    # Distillation
    teacher: str | None = Field(
        default_factory=lambda earlier: DEFAULT_TEACHER if earlier["method"] == "distil" else None
    )
    keep_teacher: bool = False  # the planner suits this default to the run
    zoom: Annotated[float, Field(ge=1, le=32)] = 1.0

    # Starting from an encoder
    adapt: Literal["lora", "full"] = Field(default_factory=lambda earlier: _defaults(earlier).adapt)
    tuned_blocks: Annotated[int, Field(ge=0, le=100)] = 1
    lora_rank: SmallCount = 64
    normalise: Literal["paper", "encoder"] = "paper"
    encoder_rate: Rate = Field(default_factory=lambda earlier: _defaults(earlier).encoder_rate)
    frozen_share: Annotated[float, Field(ge=0, lt=1)] = Field(
        default_factory=lambda earlier: _defaults(earlier).frozen_share
    )

    probe: Dataset | None = None
    probe_images: Annotated[int, Field(ge=8, le=1_000_000)] = 1000

    # The canvas that crops are cut from, if not that of the shards
    size: Side | None = None
    colour: Colour | None = None

    # These can change when a run resumes
    precision: Literal["auto", "fp32", "bf16", "fp16"] = "auto"
    micro_batch: Count = Field(default_factory=lambda earlier: _defaults(earlier).micro_batch)
    workers: Annotated[int, Field(ge=0, le=1024)] = 8
    compile: bool = False
    cuda_graph: bool = True
    checkpoint_seconds: Seconds = 600
    tracker: Literal["tensorboard", "wandb"] | None = None

    def canvas(self, stored: Images) -> Images:
        """The canvas that the run trains and probes on, given that of its shards."""
        return stored.model_copy(update=self.model_dump(include={"size", "colour"}, exclude_none=True))

    def identity(self) -> dict[str, Any]:
        """The settings that must not change when a run resumes. The probe's are left out, as its paths are private."""
        return self.model_dump(exclude={*FREE_ON_RESUME, "probe", "probe_images"})

    def unused(self) -> list[str]:
        """The settings that were changed from their defaults, and that this run does not read."""
        names: list[str] = []
        for method, entry in PRETEXTS.items():
            if method != self.method:
                names += entry.own_settings
        if not self.init:
            names += ADAPTING_SETTINGS
        if not self.probe:
            names.append("probe_images")
        defaults = Pretraining(method=self.method, init=self.init)
        return [name for name in names if getattr(self, name) != getattr(defaults, name)]
