"""The Methods paragraphs, written from the settings that were run."""

from collections import Counter
from collections.abc import Iterator

from uwfmil.cohort.cohort import Cohort
from uwfmil.cohort.joining import is_patients_own
from uwfmil.cohort.splits import describe_split
from uwfmil.core.errors import listed
from uwfmil.core.iterables import grouped
from uwfmil.core.messages import counted, metric_title, share_text
from uwfmil.encoders.sources.registry import describe
from uwfmil.heads.settings import HeadSettings
from uwfmil.imaging.settings import Images
from uwfmil.method import Method
from uwfmil.report.results.clinical import clinical_rows
from uwfmil.report.results.collected import ArmResults, TargetResults
from uwfmil.report.results.graders import graders
from uwfmil.report.results.operating import aim_of, levels
from uwfmil.report.results.subgroups import tested_subgroups
from uwfmil.report.sections.covariates import alone_method_text, joint_method_text
from uwfmil.report.sections.survival import survival_sentences
from uwfmil.report.sections.tuning import training_text

COLOURS = {
    "grey": "converted to grey",
    "rgb": "kept in colour",
    "red-green": "reduced to red and green",
    "green": "reduced to the green channel",
}
PRECISIONS = {
    "fp32": "32-bit floating point (fp32)",
    "bf16": "mixed precision with bfloat16 (bf16)",
    "fp16": "mixed precision with 16-bit floating point (fp16)",
}
TOKENS = {"cls": "The class token was used.", "mean": "The mean of the patch tokens was used."}


def methods_paragraphs(data: TargetResults, code: str) -> list[str]:
    """One on the cohort, one for each variant, and one on the analysis."""
    return [_cohort_paragraph(data), *_variant_paragraphs(data), " ".join(_analysis_sentences(data, code))]


def _cohort_paragraph(data: TargetResults) -> str:
    cohort = data.cohort
    used = counted(sum(len(data.images[row]) for row in data.audit.usable), "image")
    if cohort.unit != "image":
        used += f" of {counted(len(data.audit.usable), _example_noun(cohort))}"
    if cohort.target.has_classes:
        used += f" in {len(cohort.classes)} classes"
    if cohort.target.needs_time:
        used += f" with {counted(cohort.target.tally(cohort.labels(data.audit.usable))['event'], 'event')}"
    text = f"We used {used} ({cohort.task}), divided by {describe_split(cohort)}."
    if cohort.unit == "image":
        return text
    text += f" All the images of one {_example_noun(cohort)} made one bag, with one label and one prediction."
    has_worse = cohort.target.worst(cohort.labels(data.audit.usable)) is not None
    if cohort.unit == "patient" and has_worse and not is_patients_own(cohort.spec.label_column or data.target_name):
        text += " Where the eyes' labels differed, the patient had the worse."
    return text


def _example_noun(cohort: Cohort) -> str:
    return f"{cohort.unit} visit" if cohort.spec.visit_column else cohort.unit


def _variant_paragraphs(data: TargetResults) -> Iterator[str]:
    """Each in full, so that any one can be quoted alone."""
    variants = grouped((arm.variant, arm) for arm in data.contenders)
    for name, arms in variants.items():
        sentences = []
        if len(variants) > 1:
            sentences.append(f"Variant {name}.")
        if not arms[0].uses_images:
            sentences.append(alone_method_text(data))
        elif arms[0].is_selected:
            sentences.append(_selection_text(data, arms))
        else:
            sentences.append(method_text(data, arms))
        if arms[0].is_joint:
            sentences.append(joint_method_text(data))
        sentences.append(_repetition_sentence(data, arms))
        yield " ".join(sentences)


def method_text(data: TargetResults, arms: list[ArmResults]) -> str:
    """Of arms that differ in their encoders alone."""
    method = arms[0].method
    encoders = listed(dict.fromkeys(map(_weights_phrase, arms)), 50)
    solver = method.head.solver
    target = data.cohort.target
    if method.tunes_whole_encoder:
        fitting = f"{training_text(arms, target)} {solver.decision_sentences(method.head, target)}".strip()
    else:
        fitting = solver.methods_sentences(method.head, target, data.leaving_out)
    encoding = f"{_encoding_text(method, encoders)} {_precision_sentence(arms)}".strip()
    return " ".join([_images_sentence(method), encoding, _pooling_sentence(method.head), fitting])


def _selection_text(data: TargetResults, selected: list[ArmResults]) -> str:
    alike = [arm for arm in data.arms if arm.is_joint == selected[0].is_joint]
    candidates = grouped((arm.variant, arm) for arm in alike if arm.is_candidate)
    chosen = Counter(run.chosen for arm in selected for run in arm.runs)
    commonest, times = chosen.most_common(1)[0]
    return (
        f"For each encoder, seed and fold, the settings with the best validation {metric_title(data.primary)} were "
        f"chosen from {len(candidates)} ({'; '.join(candidates)}); test images had no part in the choice. "
        f"The commonest choice, in {times} of {chosen.total()} runs, was {commonest}, as follows. "
        f"{method_text(data, candidates[commonest])}"
    )


def _repetition_sentence(data: TargetResults, arms: list[ArmResults]) -> str:
    counts = sorted({len(arm.by_seed) for arm in arms})
    seeds = " or ".join([*map(str, counts[:-1]), counted(counts[-1], "seed")])
    splits = counted(len(data.audit.folds), "split")
    text = f"Results are means over {seeds} and {splits}" if arms[0].uses_images else f"Results are means over {splits}"
    if any(arm.repeats for arm in arms):
        text += ", as seeds that gave identical runs count once"
    return f"{text}."


def _images_sentence(method: Method) -> str:
    images = method.images
    steps = []
    if images.crop_to_retina:
        steps.append("cropped to the retina")
    if images.size == "native":
        steps.append("kept at their native size")
    elif images.keep_aspect:
        steps.append(f"resized to {images.size} px on the long side")
    else:
        steps.append(f"resized to {images.size} × {images.size} px")
    steps.append(COLOURS[images.colour])
    if images.keeps_a_part:
        steps.append(_kept_part_phrase(images))
    if method.encode.normalise == "paper":
        steps.append("normalised with mean 0.5 and standard deviation 0.5")
    elif method.encode.normalise == "auto":
        steps.append("normalised with each encoder's own statistics (0.5 and 0.5 if it gives none)")
    else:
        steps.append("normalised with each encoder's own statistics")
    return f"Images were {', '.join(steps)}, and {_tiling_phrase(method)}."


def _kept_part_phrase(images: Images) -> str:
    removed = []
    if images.keep_beyond:
        removed.append(f"within {images.keep_beyond:g}")
    if images.keep_within is not None:
        removed.append(f"beyond {images.keep_within:g}")
    return (
        f"set to black {' and '.join(removed)} of the field's radius from its centroid "
        "(the radius is that of a disc with the imaged retina's area)"
    )


def _tiling_phrase(method: Method) -> str:
    if method.uses_whole_images:
        return "each used whole"
    tiles = method.tiles
    phrase = f"cut into {tiles.size} px tiles"
    if tiles.cover:
        phrase += f" that reach from edge to edge, with at least {tiles.overlap:.1%} overlap"
    else:
        phrase += f" with {tiles.overlap:.1%} overlap{_margin_phrase(method)}"
    if tiles.max_black < 1:
        phrase += f", leaving out tiles over {tiles.max_black:.0%} black"
    return phrase


def _margin_phrase(method: Method) -> str:
    """What tiles that lie a fixed stride apart do not reach."""
    size = method.images.size
    if size == "native" or method.images.keep_aspect:
        return f" (up to {method.tiles.stride - 1} px at the right and bottom edges were in no tile)"
    margin = (size - method.tiles.size) % method.tiles.stride
    if not margin:
        return ""
    return f" (the last {margin} px at the right and bottom edges were in no tile)"


def checksum_of(arm: ArmResults) -> str:
    """The SHA-256 of its encoder's weights. If those were still training when it was planned, only its runs know."""
    if arm.weights.checksum:
        return arm.weights.checksum
    if arm.runs:
        return str(arm.runs[0].about["weights"])
    return arm.weights.sha256


def _weights_phrase(arm: ArmResults) -> str:
    return f"{arm.encoder} ({describe(arm.weights)}, SHA-256 {checksum_of(arm)[:16] or 'not yet known'})"


def _encoding_text(method: Method, encoders: str) -> str:
    piece = "image" if method.uses_whole_images else "tile"
    text = f"Each {piece} was encoded alone by {encoders}"
    if not method.tunes_whole_encoder:
        text += ", with the encoder frozen"
    if method.tunes_last_blocks:
        finetune = method.finetune
        blocks = "block" if finetune.blocks == 1 else f"{finetune.blocks} blocks"
        text += f" but for the last {blocks} (learning rate {finetune.learning_rate:g})"
    text += "."
    if method.encode.multiscale:
        text += (
            " It was read as it was and, if the encoder could, in grey at half the resolution. Each feature's mean and "
            "maximum over the feature map were kept at up to four depths."
        )
    elif method.encode.depths > 1:
        text += f" The token means of {method.encode.depths} depths were joined."
    elif method.encode.pooling in TOKENS:
        text += f" {TOKENS[method.encode.pooling]}"
    return text


def _precision_sentence(arms: list[ArmResults]) -> str:
    """From what the runs used, since the setting may say `auto`. Empty if none has finished."""
    used = dict.fromkeys((run.about["precision"], arm.encoder) for arm in arms for run in arm.runs)
    encoders_by_precision = grouped(used)
    if len(encoders_by_precision) == 1:
        (precision,) = encoders_by_precision
        return f"The encoder computed in {PRECISIONS[precision]}."
    sentences = []
    for precision, encoders in encoders_by_precision.items():
        sentences.append(f"{listed(encoders, 50)} computed in {PRECISIONS[precision]}.")
    return " ".join(sentences)


def _pooling_sentence(head: HeadSettings) -> str:
    steps = []
    if head.standardise:
        steps.append("standardised on the training tiles")
    if head.position == 1:
        steps.append("given a sine-cosine position embedding")
    elif head.position:
        steps.append(f"given a sine-cosine position embedding scaled by {head.position:g}")
    steps.append(head.pool.phrase)
    return f"The features were {', then '.join(steps)}."


def _analysis_sentences(data: TargetResults, code: str) -> Iterator[str]:
    drawn = data.unit
    if not data.has_patients:
        drawn += ", as there were no patient ids; images that the splits kept together were drawn together"
    yield f"The 95% intervals are from {data.resamples:,} bootstrap resamples of the test {drawn}."

    if data.fractions != [1]:
        shares = listed([share_text(fraction) for fraction in data.fractions], 20)
        yield (
            f"Heads were fitted to nested, stratified subsets of {shares} of the training and validation {data.unit}, "
            "drawn anew for each seed, and were tested on the same images."
        )
    yield from survival_sentences(data)
    if clinical_rows(data):
        yield from _clinical_sentences(data)
    if graders(data):
        yield (
            "Each grader was scored against the same reference, and compared with a model on the test examples that "
            f"both read, by a paired bootstrap over {data.unit}."
        )
    if tested_subgroups(data):
        yield "Scores by subgroup pool each seed's test folds, and are averaged over seeds."
    yield f"The analysis used uwfmil {code}."


def _clinical_sentences(data: TargetResults) -> Iterator[str]:
    aim = aim_of(data)
    if aim:
        kind, share = aim
        yield (
            "For sensitivity, specificity and predictive values, each run's threshold was set at each level on its "
            f"held-out (validation or left-out) predictions, at the order statistic whose expected {kind} on new "
            f"patients is at least {share:g}, counting a patient's images as fully correlated."
        )
        if any(row["note"] for row in clinical_rows(data)):
            yield (
                "Where the held-out patients were too few for that, the threshold was extrapolated beyond their "
                "scores on the logit scale, as in Hanson and Koopmans' tolerance limits, or, with under two, "
                "gave every case the same answer."
            )
    larger_units = [level for level in levels(data) if level != data.cohort.unit]
    if larger_units:
        yield f"Each {' and each '.join(larger_units)} took its worst label and its highest probability."
    yield "Clinical and calibration figures pool each seed's test folds, and are averaged over seeds."
