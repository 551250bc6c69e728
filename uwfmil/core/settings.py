"""The settings of a study. Every default is the paper's; docs/settings.md describes each one."""

from typing import Annotated, Any, Literal, Self

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt, model_validator

from uwfmil.core.config import Settings

Share = Annotated[float, Field(ge=0, le=1)]
ProperShare = Annotated[float, Field(ge=0, lt=1)]
Task = Literal["binary", "graded", "multiclass"]


class Decoding(Settings):
    fast_decode: bool = True
    bit_depth: Annotated[int, Field(ge=8, le=16)] | None = None
    all_modalities: bool = False


class Images(Decoding):
    size: Annotated[int, Field(ge=32, le=8192)] | Literal["native"] = 1024
    keep_aspect: bool = False
    crop_to_retina: bool = False
    colour: Literal["grey", "rgb", "red-green", "green"] = "grey"


class Tiles(Settings):
    size: Annotated[int, Field(ge=32)] = 224
    overlap: Annotated[float, Field(ge=0, le=0.75)] = 0.125
    cover: bool = False
    max_black: Share = 1.0


class Encoding(Settings):
    precision: Literal["auto", "fp32", "bf16", "fp16"] = "auto"
    normalise: Literal["paper", "encoder"] = "paper"
    pooling: Literal["auto", "cls", "mean"] = "auto"


class Head(Settings):
    pooling: Literal["attention", "gated", "transformer", "mean", "max", "mean-max", "global"] = "attention"
    objective: Literal["classes", "ordinal", "ridge"] = "classes"
    width: PositiveInt = 128
    position: NonNegativeFloat = 1.0
    standardise: bool = False
    dropout: ProperShare = 0.3
    learning_rate: PositiveFloat = 1e-3
    class_weights: bool = True
    epochs: PositiveInt = 100
    patience: PositiveInt = 15
    calibrate: bool = False

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if self.objective == "ridge" and self.pooling in ("attention", "gated", "transformer"):
            raise ValueError('ridge regression cannot learn a pooling; set head.pooling = "mean-max"')
        if self.pooling == "transformer" and self.width % 4:
            raise ValueError("the transformer has four heads; make head.width a multiple of 4")
        return self


class Finetune(Settings):
    blocks: NonNegativeInt = 0
    learning_rate: PositiveFloat = 5e-5
    cache: bool | Literal["auto"] = "auto"


class Method(Settings):
    """All that turns an image into a prediction, but for the encoder."""

    images: Images = Images()
    tiles: Tiles = Tiles()
    encode: Encoding = Encoding()
    head: Head = Head()
    finetune: Finetune = Finetune()

    @model_validator(mode="after")
    def _feasible(self) -> Self:
        if self.images.size != "native" and self.tiles.size > self.images.size:
            raise ValueError("tiles.size is larger than images.size; make the tiles smaller")
        if self.finetune.blocks and (self.head.objective == "ridge" or self.head.standardise):
            raise ValueError(
                "ridge regression and head.standardise need fixed features; use the paper's recipe to fine-tune"
            )
        return self


Recipe = Literal["paper", "strong"]
RECIPES: dict[str, dict[str, Any]] = {
    "paper": {},
    "strong": {"head": {"pooling": "mean-max", "objective": "ridge", "position": 0}},
}


class Dataset(Settings):
    source: str | None = None
    preset: Literal["mmrdr", "deepdrid", "tumour"] | None = None
    image_root: str | None = None
    sheet: str | None = None
    image_column: str | None = None
    label_column: str | None = None
    patient_column: str | None = None
    split_column: str | None = None
    eye_column: str | None = None
    patient_pattern: str | None = None
    classes: list[str] | None = None
    task: Task | None = None
    map: dict[str, str] = {}
    drop: list[str] = []
    folds: Annotated[int, Field(ge=2)] = 5
    validation: Annotated[float, Field(gt=0, lt=1)] = 0.2
    split_seed: int = 0
    group_repeats: bool = False
    allow: list[Literal["missing", "overlap", "conflicts"]] = []
    max_rejected: Share = 0.1
    by: list[str] = []
    train_on: str | None = None
    test_on: str | None = None
    encoders: list[str] | None = None
    seeds: list[NonNegativeInt] | None = None

    @model_validator(mode="after")
    def _has_images(self) -> Self:
        crossed = [name is not None for name in (self.train_on, self.test_on)]
        if not (all(crossed) if self.source is None else not any(crossed)):
            raise ValueError("give either source, or both train_on and test_on")
        if self.source is None and (own := [name for name in ("by", "map", "drop", "classes") if getattr(self, name)]):
            raise ValueError(f"{own[0]} describes a source; move it to the data set that has one")
        return self


class Variant(Settings):
    recipe: Recipe | None = None
    datasets: list[str] | None = None
    encoders: list[str] | None = None
    seeds: list[NonNegativeInt] | None = None
    images: dict[str, Any] = {}
    tiles: dict[str, Any] = {}
    encode: dict[str, Any] = {}
    head: dict[str, Any] = {}
    finetune: dict[str, Any] = {}


class Sweep(Settings):
    encoders: Annotated[list[str], Field(min_length=1)] = ["vit-b-dinov3"]
    seeds: Annotated[list[NonNegativeInt], Field(min_length=1)] = [0, 1, 2]
    recipe: Recipe = "paper"
    weights: dict[str, str] = {}
    chunk: PositiveInt | None = None
    checkpoint_seconds: NonNegativeFloat = 300


class Report(Settings):
    title: str = "uwfmil report"
    images: bool = True
    resamples: Annotated[int, Field(ge=100)] = 1000


class Study(Method):
    datasets: dict[str, Dataset] = {}
    sweep: Sweep = Sweep()
    variants: dict[str, Variant] = {}
    report: Report = Report()


class Sharding(Decoding):
    size: Annotated[int, Field(ge=224, le=8192)] = 1024
    format: Literal["png", "jpeg"] = "png"
    quality: Annotated[int, Field(ge=1, le=100)] = 95
    shard_size: PositiveInt = 500
    seed: int = 0
    max_rejected: Share = 0.1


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
