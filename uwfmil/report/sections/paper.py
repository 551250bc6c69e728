"""The figures that Gong et al. report, to show beside ours. They are the paper's, and were not measured here."""

from typing import Any

from uwfmil.cohort.presets import has_papers_labels
from uwfmil.encoders.sources.pretrained import is_mae_from_scratch
from uwfmil.method import departures
from uwfmil.report.results.collected import ArmResults, TargetResults

OWN_MAE = "mae"  # the paper's was pretrained on AlzEye

# By encoder: the mean and standard deviation of the data set's primary metric.
FROZEN = {
    "mmrdr": {
        "vit-b-mae": (0.5325, 0.0205),
        "vit-b-supervised": (0.8396, 0.0043),
        "vit-b-dino": (0.8602, 0.0034),
        "vit-b-dinov3": (0.8629, 0.0102),
        "resnet50": (0.6907, 0.0016),
        OWN_MAE: (0.3247, 0.0474),
    },
    "deepdrid": {
        "vit-b-mae": (0.8131, 0.0053),
        "vit-b-supervised": (0.8520, 0.0442),
        "vit-b-dino": (0.8136, 0.0616),
        "vit-b-dinov3": (0.9030, 0.0244),
        "resnet18": (0.6520, 0.1576),
        OWN_MAE: (0.5207, 0.0353),
    },
    "tumour": {
        "vit-b-mae": (0.8742, 0.0199),
        "vit-b-supervised": (0.9806, 0.0092),
        "vit-b-dino": (0.9963, 0.0011),
        "vit-b-dinov3": (0.9894, 0.0037),
        "resnet18": (0.8478, 0.1370),
        OWN_MAE: (0.8613, 0.0101),
    },
}
FINE_TUNED = {
    "vit-b-mae": (0.8200, 0.0144),
    "vit-b-supervised": (0.8691, 0.0078),
    "vit-b-dino": (0.8843, 0.0047),
    "vit-b-dinov3": (0.8947, 0.0025),
    OWN_MAE: (0.5439, 0.0199),
}
# On MMRDR, where the paper gives a mean alone.
BY_POOLING = {"global": 0.7999, "mean": 0.8358, "max": 0.7895, "attention": 0.8621}
BY_TOKEN = {"cls": {"vit-b-mae": 0.4258, "vit-b-dinov3": 0.8633}, "mean": {"vit-b-mae": 0.5233, "vit-b-dinov3": 0.8729}}

SPEED_SETTINGS = ("encode.precision", "images.fast_decode", "finetune.cache")


def reported(data: TargetResults, arm: ArmResults) -> str:
    """The paper's figure where it ran these very labels and settings, and otherwise nothing."""
    spec = data.cohort.spec
    if arm.fraction < 1 or arm.is_selected or arm.is_joint or not arm.uses_images or not has_papers_labels(spec):
        return ""
    encoder = OWN_MAE if is_mae_from_scratch(arm.weights) else arm.encoder
    changes = {name: value for name, value in departures(arm.method).items() if name not in SPEED_SETTINGS}

    figure: tuple[float, ...] | None = None
    if not changes:
        figure = FROZEN.get(spec.preset or "", {}).get(encoder)
    elif spec.preset == "mmrdr":  # the only data set on which the paper varies its settings
        figure = _variant_on_mmrdr(encoder, changes)
    if figure is None:
        return ""
    text = " ± ".join(f"{value:.4f}" for value in figure)
    if encoder == OWN_MAE:
        return f"{text} (its AlzEye MAE)"
    return text


def _variant_on_mmrdr(encoder: str, changes: dict[str, Any]) -> tuple[float, ...] | None:
    if changes == {"finetune.blocks": 1}:
        return FINE_TUNED.get(encoder)
    if list(changes) == ["encode.pooling"]:
        by_encoder = BY_TOKEN[changes["encode.pooling"]]
        return (by_encoder[encoder],) if encoder in by_encoder else None

    # The paper compares poolings on one encoder, with no dropout and less patience.
    pooling = changes.get("head.pooling", "attention")
    expected = {"head.pooling": pooling, "head.dropout": 0, "head.patience": 5}
    if pooling == "global":
        expected |= {"images.size": 224, "head.position": 0}
    if encoder == "vit-b-dinov3" and pooling in BY_POOLING and changes | {"head.pooling": pooling} == expected:
        return (BY_POOLING[pooling],)
    return None
