"""What a reviewer will ask, written from the settings that were run."""

from importlib.metadata import version

from uwfmil.cohort.splits import describe_split
from uwfmil.core.errors import listed
from uwfmil.core.messages import counted, metric_title
from uwfmil.encoders.sources.registry import describe
from uwfmil.heads.settings import HeadSettings
from uwfmil.method import Method
from uwfmil.report.collected import ArmResults, Collected, Data
from uwfmil.report.grid import Grid
from uwfmil.report.paper import departures, dotted
from uwfmil.targets.base import Target

COLOURS = {
    "grey": "converted to grey",
    "rgb": "kept in colour",
    "red-green": "reduced to red and green",
    "green": "reduced to the green channel",
}


def methods_paragraph(data: Data, code: str) -> str:
    base = next((arm for arm in data.arms if arm.is_base), data.arms[0])
    encoders = listed(dict.fromkeys(_weights(arm) for arm in data.arms if arm.variant == base.variant), 50)
    unit = data.unit if data.has_patients else f"{data.unit}, as there were no patient ids"
    classes = f" in {len(data.cohort.classes)} classes" if data.cohort.classes else ""
    sentences = [
        f"We used {len(data.audit.usable):,} images{classes} ({data.cohort.task}), "
        f"divided by {describe_split(data.cohort)}.",
        _bags(base.method),
        _encoding(base, encoders),
        _head(base.method.head, data.cohort.target),
        f"Results are means over {counted(base.planned // len(data.audit.folds), 'seed')} and "
        f"{counted(len(data.audit.folds), 'split')}, "
        f"with 95% intervals from {data.resamples:,} bootstrap resamples of the test {unit}.",
        *_variants(data, base),
        f"The analysis used uwfmil {code}.",
    ]
    return " ".join(sentences)


def _bags(method: Method) -> str:
    images, tiles = method.images, method.tiles
    side = f"{images.size} px on the long side" if images.keep_aspect else f"{images.size} × {images.size} px"
    size = "kept at their native size" if images.size == "native" else f"resized to {side}"
    if images.crop_to_retina:
        size = f"cropped to the retina, {size}"
    is_papers = method.encode.normalise == "paper"
    scaling = "mean 0.5 and standard deviation 0.5" if is_papers else "each encoder's own statistics"
    overlap = f"{'at least ' if tiles.cover else ''}{tiles.overlap:.1%} overlap"
    dropped = f", leaving out tiles over {tiles.max_black:.0%} black" if tiles.max_black < 1 else ""
    cut = (
        "each used whole" if method.head.pool.whole_image else f"cut into {tiles.size} px tiles with {overlap}{dropped}"
    )
    return f"Images were {size}, {COLOURS[images.colour]}, normalised with {scaling}, and {cut}."


def _checksum(arm: ArmResults) -> str:
    return arm.weights.checksum or next((run.about["weights"] for run in arm.runs), arm.weights.sha256)


def _weights(arm: ArmResults) -> str:
    return f"{arm.encoder} ({describe(arm.weights)}, SHA-256 {_checksum(arm)[:16] or 'not yet known'})"


def _encoding(arm: ArmResults, encoders: str) -> str:
    blocks, rate = arm.method.finetune.blocks, arm.method.finetune.learning_rate
    tuned = f" but for the last {counted(blocks, 'block')} (learning rate {rate:g})" if blocks else ""
    depths = arm.method.encode.depths
    joined = f" The token means of {depths} depths were joined." if depths > 1 else ""
    return f"Each tile was encoded alone by {encoders}, with the encoder frozen{tuned}.{joined}"


def _head(head: HeadSettings, target: Target) -> str:
    steps = ["standardised on the training tiles"] if head.standardise else []
    if head.position:
        scale = "" if head.position == 1 else f" scaled by {head.position:g}"
        steps.append(f"given a sine-cosine position embedding{scale}")
    text = f"The features were {', then '.join([*steps, head.pool.phrase])}. "
    held_out = "those left-out predictions" if head.objective == "ridge" else "the validation set"
    if head.objective == "ridge":
        text += (
            "Ridge regression on the standardised result was fitted to the training and validation images, "
            "with its penalty chosen by leaving out one patient at a time."
        )
    else:
        loss = (
            f"{'class-weighted ' if head.class_weights and target.classes else ''}{target.goal(head.objective).phrase}"
        )
        text += (
            "The head, ending in layer normalisation and a linear layer, was trained with Adam (learning rate "
            f"{head.learning_rate:g}, one bag a step, instance dropout {head.dropout:g}) on {loss} for at most "
            f"{head.epochs} epochs, stopping after {head.patience} without a better validation "
            f"{metric_title(target.primary)}; only the best epoch was tested."
        )
    if head.calibrate and target.classes:
        text += f" Probabilities were temperature-scaled on {held_out}."
    return f"{text} {target.decision_sentence(head.objective, held_out)}".strip()


def _settings_text(settings: dict[str, object]) -> str:
    return ", ".join(f"{name} = {str(value).lower()}" for name, value in settings.items())


def _variants(data: Data, base: ArmResults) -> list[str]:
    methods = {arm.variant: arm.method for arm in data.arms if arm.variant != base.variant}
    return [
        f"The variant {name} had {_settings_text(departures(method, base.method)) or 'the same settings'}."
        for name, method in methods.items()
    ]


def provenance(collected: Collected) -> list[Grid]:
    arms = [arm for data in collected.datasets for arm in data.arms]
    named = [((arm.encoder, _checksum(arm)), describe(arm.weights), run.about) for arm in arms for run in arm.runs]
    weights = sorted({(*names, about["precision"], about["device"], origin) for names, origin, about in named})
    variants = {arm.variant: _settings_text(departures(arm.method)) or "none" for arm in arms}
    libraries = [["uwfmil", collected.code], *([name, version(name)] for name in ("torch", "timm", "pillow", "numpy"))]
    every = [[name, str(value).lower()] for name, value in dotted(Method()).items()]
    drawn_with = "The libraries are those installed where this report was drawn."
    return [
        Grid("weights", "Weights", ["Encoder", "Hash", "Precision", "Heads trained on", "Source"], weights, labels=5),
        Grid("settings", "Settings", ["Variant", "Departures from the defaults"], [*variants.items()], labels=2),
        Grid("versions", "Versions", ["Package", "Version"], libraries, drawn_with, labels=2),
        Grid("defaults", "The defaults, which are the paper's protocol", ["Setting", "Value"], every, labels=2),
    ]
