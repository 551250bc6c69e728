"""What a reviewer will ask, written from the settings that were run."""

from importlib.metadata import version

from uwfmil.cohort.splits import describe_split
from uwfmil.core.errors import listed
from uwfmil.core.messages import counted, metric_title
from uwfmil.core.settings import Head, Method
from uwfmil.report.collected import Arm, Collected, Data
from uwfmil.report.grid import Grid
from uwfmil.report.paper import departures

POOLINGS = {
    "attention": "pooled by attention",
    "gated": "pooled by gated attention",
    "transformer": "mixed by one transformer block and pooled by attention",
    "mean": "averaged",
    "max": "pooled by their maximum",
    "mean-max": "pooled by their mean and maximum",
    "global": "used as they were",
}
COLOURS = {
    "grey": "converted to grey",
    "rgb": "kept in colour",
    "red-green": "reduced to red and green",
    "green": "reduced to the green channel",
}


def methods_paragraph(data: Data, code: str) -> str:
    base = next((arm for arm in data.arms if arm.is_base), data.arms[0])
    encoders = listed(dict.fromkeys(arm.encoder for arm in data.arms if arm.variant == base.variant), 50)
    unit = data.unit + ", as there were no patient ids" * (data.unit == "images")
    sentences = [
        f"We used {len(data.audit.usable):,} images in {len(data.cohort.classes)} classes ({data.cohort.task}), "
        f"divided by {describe_split(data.cohort)}.",
        _bags(base.method),
        _encoding(base, encoders),
        _head(base.method.head, data),
        f"Results are means over {counted(base.planned // len(data.audit.folds), 'seed')} and "
        f"{counted(len(data.audit.folds), 'split')}, "
        f"with 95% intervals from {data.resamples:,} bootstrap resamples of the test {unit}.",
        *_variants(data, base),
        f"The analysis used uwfmil {code}.",
    ]
    return " ".join(sentences)


def _bags(method: Method) -> str:
    images, tiles = method.images, method.tiles
    size = (
        f"resized to {images.size} px on the long side"
        if images.keep_aspect
        else f"resized to {images.size} × {images.size} px"
    )
    steps = ["cropped to the retina"] * images.crop_to_retina + [
        "kept at their native size" if images.size == "native" else size
    ]
    scaling = (
        "mean 0.5 and standard deviation 0.5" if method.encode.normalise == "paper" else "each encoder's own statistics"
    )
    overlap = f"{'at least ' * tiles.cover}{tiles.overlap:.1%} overlap"
    dropped = f", leaving out tiles over {tiles.max_black:.0%} black" if tiles.max_black < 1 else ""
    cutting = (
        "each used whole"
        if method.head.pooling == "global"
        else f"cut into {tiles.size} px tiles with {overlap}{dropped}"
    )
    return f"Images were {', '.join(steps)}, {COLOURS[images.colour]}, normalised with {scaling}, and {cutting}."


def _encoding(arm: Arm, encoders: str) -> str:
    tuning = arm.method.finetune
    state = (
        f"frozen but for the last {counted(tuning.blocks, 'block')} (learning rate {tuning.learning_rate:g})"
        if tuning.blocks
        else "frozen"
    )
    return f"Each tile was encoded alone by {encoders}, with the encoder {state}."


def _head(head: Head, data: Data) -> str:
    steps = ["standardised on the training tiles"] * head.standardise
    steps += [
        f"given a sine-cosine position embedding{'' if head.position == 1 else f' scaled by {head.position:g}'}"
    ] * (head.position > 0)
    text = f"The features were {', then '.join([*steps, POOLINGS[head.pooling]])}. "
    graded, held_out = data.cohort.task == "graded", "the validation set"
    if head.objective == "ridge":
        held_out = "those left-out predictions"
        text += (
            "Ridge regression on the standardised result was fitted to the training and validation images, "
            "with its penalty chosen by leaving out one patient at a time."
        )
    else:
        loss = "squared error on the grade" if graded and head.objective == "ordinal" else "cross-entropy"
        text += (
            "The head, ending in layer normalisation and a linear layer, was trained with Adam (learning rate "
            f"{head.learning_rate:g}, "
            f"one bag a step, instance dropout {head.dropout:g}) on "
            f"{'class-weighted ' * head.class_weights}{loss} for at most "
            f"{head.epochs} epochs, stopping after {head.patience} without a better validation "
            f"{metric_title(data.primary)}; "
            "only the best epoch was tested."
        )
    text += f" Probabilities were temperature-scaled on {held_out}." * head.calibrate
    text += f" The threshold maximised accuracy on {held_out}." * (data.cohort.task == "binary")
    return text + f" Cut points gave each grade its share of {held_out}." * (graded and head.objective != "classes")


def _settings_text(settings: dict[str, object]) -> str:
    return ", ".join(f"{name} = {str(value).lower()}" for name, value in settings.items())


def _variants(data: Data, base: Arm) -> list[str]:
    methods = {arm.variant: arm.method for arm in data.arms if arm.variant != base.variant}
    return [
        f"The variant {name} had {_settings_text(departures(method, base.method)) or 'the same settings'}."
        for name, method in methods.items()
    ]


def provenance(collected: Collected) -> list[Grid]:
    arms = [arm for data in collected.datasets for arm in data.arms]
    weights = {
        (arm.encoder, run.about["weights"], run.about["precision"], run.about["device"])
        for arm in arms
        for run in arm.runs
    }
    variants = {arm.variant: _settings_text(departures(arm.method)) or "none" for arm in arms}
    libraries = [["uwfmil", collected.code], *([name, version(name)] for name in ("torch", "timm", "pillow", "numpy"))]
    every = [
        [f"{section}.{name}", str(value).lower()]
        for section, values in Method().model_dump().items()
        for name, value in values.items()
    ]
    return [
        Grid(
            "weights",
            "Weights",
            ["Encoder", "Hash", "Precision", "Heads trained on"],
            [list(row) for row in sorted(weights)],
            labels=4,
        ),
        Grid(
            "settings",
            "Settings",
            ["Variant", "Departures from the defaults"],
            [list(row) for row in variants.items()],
            labels=2,
        ),
        Grid(
            "versions",
            "Versions",
            ["Package", "Version"],
            libraries,
            "The libraries are those installed where this report was drawn.",
            2,
        ),
        Grid("defaults", "The defaults, which are the paper's protocol", ["Setting", "Value"], every, labels=2),
    ]
