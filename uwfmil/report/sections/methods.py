"""What a reviewer will ask, written from the settings that were run."""

import platform
from collections import Counter
from collections.abc import Iterator
from importlib.metadata import version

from uwfmil.cohort.splits import describe_split
from uwfmil.core.errors import listed
from uwfmil.core.iterables import grouped
from uwfmil.core.messages import counted, hours_text, metric_title, share_text
from uwfmil.encoders.sources.registry import describe
from uwfmil.heads.settings import HeadSettings
from uwfmil.method import Method, departures, dotted
from uwfmil.report.results.collected import ArmResults, SweepResults, TargetResults
from uwfmil.report.results.operating import aim_of, levels
from uwfmil.report.sections.tripod import checklist
from uwfmil.report.tables.text_table import TextTable

LIBRARIES = ("torch", "torchvision", "timm", "pillow", "numpy", "scipy", "scikit-learn", "umap-learn")
COLOURS = {
    "grey": "converted to grey",
    "rgb": "kept in colour",
    "red-green": "reduced to red and green",
    "green": "reduced to the green channel",
}


def methods_paragraphs(data: TargetResults, code: str) -> list[str]:
    unit = data.unit if data.has_patients else f"{data.unit}, as there were no patient ids"
    classes = f" in {len(data.cohort.classes)} classes" if data.cohort.classes else ""
    cohort = (
        f"We used {len(data.audit.usable):,} images{classes} ({data.cohort.task}), "
        f"divided by {describe_split(data.cohort)}."
    )
    analysis = [
        f"The 95% intervals are from {data.resamples:,} bootstrap resamples of the test {unit}.",
        *_fractions(data),
        *_clinical(data),
        f"The analysis used uwfmil {code}.",
    ]
    return [cohort, *_variants(data), " ".join(analysis)]


def _variants(data: TargetResults) -> Iterator[str]:
    """Each in full, so that any one can be quoted alone."""
    variants = grouped((arm.variant, arm) for arm in data.arms if arm.runs and not arm.is_candidate)
    for name, arms in variants.items():
        lead = f"Variant {name}. " if len(variants) > 1 else ""
        text = _selection(data) if arms[0].is_selected else method_text(data, arms)
        yield f"{lead}{text} {_repetition(data, arms)}"


def method_text(data: TargetResults, arms: list[ArmResults], fitting: str = "") -> str:
    """Of arms that differ in their encoders alone. `fitting` stands in for how a fold's head is fitted."""
    method, encoders = arms[0].method, listed(dict.fromkeys(map(_weights, arms)), 50)
    parts = _bags(method), _encoding(arms[0], encoders), _pooling(method.head), fitting or _fitting(data, method.head)
    return " ".join(parts)


def _selection(data: TargetResults) -> str:
    candidates = grouped((arm.variant, arm) for arm in data.arms if arm.is_candidate)
    chosen = Counter(run.chosen for arm in data.arms for run in arm.runs if run.chosen)
    commonest = chosen.most_common(1)[0][0]
    return (
        f"For each encoder, seed and fold, the settings with the best validation {metric_title(data.primary)} were "
        f"chosen from {len(candidates)} ({'; '.join(candidates)}); test images had no part in the choice. "
        f"The commonest choice, in {chosen[commonest]} of {chosen.total()} runs, was {commonest}, as follows. "
        + method_text(data, candidates[commonest])
    )


def _repetition(data: TargetResults, arms: list[ArmResults]) -> str:
    seeds = " or ".join(str(count) for count in sorted({len(arm.by_seed) for arm in arms}))
    text = f"Results are means over {seeds} {'seed' if seeds == '1' else 'seeds'} and "
    same = ", as seeds that gave identical runs count once" if any(arm.repeats for arm in arms) else ""
    return f"{text}{counted(len(data.audit.folds), 'split')}{same}."


def _fractions(data: TargetResults) -> Iterator[str]:
    if data.fractions != [1]:
        shares = listed([share_text(fraction) for fraction in data.fractions], 20)
        yield (
            f"Heads were fitted to nested, stratified subsets of {shares} of the training and validation {data.unit}, "
            "drawn anew for each seed, and were tested on the same images."
        )


def _clinical(data: TargetResults) -> Iterator[str]:
    if not data.cohort.classes:
        return
    if aim := aim_of(data):
        yield (
            f"For sensitivity, specificity and predictive values, each run's threshold was set for a {aim[0]} of "
            f"{aim[1]:g} on its validation images (left-out predictions, for ridge regression)."
        )
    if len(levels(data)) > 1:
        yield f"Each {' and each '.join(list(levels(data))[1:])} took its worst label and its highest probability."
    yield "Clinical and calibration figures pool each seed's test folds, and are averaged over seeds."


def provenance(collected: SweepResults) -> list[TextTable]:
    arms = [arm for data in collected.datasets for arm in data.every_arm if not arm.is_selected]
    named = [((arm.encoder, _checksum(arm)), describe(arm.weights), run.about) for arm in arms for run in arm.runs]
    weights = sorted({(*names, about["precision"], about["device"], origin) for names, origin, about in named})
    variants = {arm.variant: _settings_text(departures(arm.method)) or "none" for arm in arms}
    every = [[name, str(value).lower()] for name, value in dotted(Method()).items()]
    return [
        TextTable(
            "weights", "Weights", ["Encoder", "Hash", "Precision", "Heads trained on", "Source"], weights, labels=5
        ),
        TextTable("settings", "Settings", ["Variant", "Departures from the defaults"], [*variants.items()], labels=2),
        _versions(collected.code, [about.get("versions", {}) for *_, about in named]),
        *_compute(collected.gpu_hours),
        checklist(),
        TextTable("defaults", "The defaults, which are the paper's protocol", ["Setting", "Value"], every, labels=2),
    ]


def _compute(hours: dict[str, float]) -> Iterator[TextTable]:
    if hours:
        rows = [[stage, hours_text(spent)] for stage, spent in (*hours.items(), ("all", sum(hours.values())))]
        caption = "Of every attempt made in this folder, under earlier settings too. Pretraining is counted in its own."
        yield TextTable("compute", "Compute", ["Stage", "GPU hours"], rows, caption)


def _versions(code: str, runs: list[dict[str, str]]) -> TextTable:
    here = {"uwfmil": code, "Python": platform.python_version(), **{name: version(name) for name in LIBRARIES}}
    rows = [[name, own, ", ".join(sorted({run[name] for run in runs if name in run}))] for name, own in here.items()]
    caption = "The second column is what was installed where this report was drawn."
    return TextTable("versions", "Versions", ["Package", "Version", "Heads trained with"], rows, caption, labels=3)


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
    token = {"cls": " The class token was used.", "mean": " The mean of the patch tokens was used."}
    piece = "image" if arm.method.head.pool.whole_image else "tile"
    encoded = f"Each {piece} was encoded alone by {encoders}, with the encoder frozen{tuned}."
    return encoded + (joined or token.get(arm.method.encode.pooling, ""))


def _pooling(head: HeadSettings) -> str:
    steps = ["standardised on the training tiles"] if head.standardise else []
    if head.position:
        scale = "" if head.position == 1 else f" scaled by {head.position:g}"
        steps.append(f"given a sine-cosine position embedding{scale}")
    return f"The features were {', then '.join([*steps, head.pool.phrase])}."


def _fitting(data: TargetResults, head: HeadSettings) -> str:
    return head.solver.methods_sentences(head, data.cohort.target, data.leaving_out)


def _settings_text(settings: dict[str, object]) -> str:
    return ", ".join(f"{name} = {str(value).lower()}" for name, value in settings.items())
