"""The settings of a pretrain run. Every default is the paper's."""

from typing import Annotated, Any, Literal

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt

from uwfmil.core.config import Settings, Share


class Pretraining(Settings):
    model: Literal["tiny", "small", "base", "large"] = "small"
    init: str | None = None
    epochs: PositiveInt = 50
    patience: PositiveInt = 5
    warmup_epochs: NonNegativeFloat = 5
    batch_size: PositiveInt = 128
    learning_rate: PositiveFloat = 1e-5
    scale_learning_rate: bool = False
    weight_decay: NonNegativeFloat = 0.05
    crops: PositiveInt = 8
    max_black: Share = 0.3
    mask_ratio: Annotated[float, Field(ge=0.05, le=0.95)] = 0.75
    normalise_targets: bool = False
    seed: NonNegativeInt = 0
    precision: Literal["auto", "fp32", "bf16", "fp16"] = "auto"
    micro_batch: PositiveInt = 256
    workers: NonNegativeInt = 8
    compile: bool = False
    checkpoint_seconds: NonNegativeFloat = 600
    tracker: Literal["tensorboard", "wandb"] | None = None

    def science(self) -> dict[str, Any]:
        """What must not change when a run resumes. The rest only says how it is computed or shown."""
        return self.model_dump(
            exclude={"precision", "micro_batch", "workers", "compile", "checkpoint_seconds", "tracker"}
        )
