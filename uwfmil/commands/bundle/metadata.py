"""What the file says of itself. It has no file name, path or patient id, and no hash of an image."""

import json
from collections.abc import Sequence

from uwfmil.commands.bundle.answers import class_limits
from uwfmil.commands.bundle.graph import IMAGE, MORE_IMAGES, covariates_of
from uwfmil.core.files import Json
from uwfmil.core.version import __version__
from uwfmil.imaging.canvas import draft_for
from uwfmil.mil.saved.ensemble import Ensemble
from uwfmil.mil.saved.model_file import ModelCard
from uwfmil.stats.decision import ClassRule
from uwfmil.targets.multilabel import RuleForEachFinding

MADE_FROM = "made_from"  # a hash of the models' files
NO_CARD = "This model is from a sweep, whose report describes it. `uwfmil train` writes a model with a card."


def metadata_of(ensemble: Ensemble, made_from: str) -> dict[str, str]:
    card = ensemble.card
    cards = ensemble.cards
    covariates = {}
    for covariate in covariates_of(cards):
        about = {"categories": covariate.categories} if covariate.categories else {"unit": covariate.unit}
        covariates[covariate.input_name] = about
    metadata = {
        "classes": json.dumps(card.classes),
        "thresholds": json.dumps(_thresholds(cards)),
        "covariates": json.dumps(covariates),
        "task": card.task,
        "unit": card.unit,
        "card": card.description or NO_CARD,
        "notes": " ".join(usage_notes(ensemble)),
        "uwfmil": __version__,
        MADE_FROM: made_from,
    }
    draft = draft_for(card.method.images)
    if draft:
        metadata |= {"jpeg_mode": draft.mode, "jpeg_side": str(draft.min_side)}
    return metadata


def usage_notes(ensemble: Ensemble) -> list[str]:
    """What a caller must know, beyond that it takes an image and gives probabilities."""
    card = ensemble.card
    notes = []
    if card.unit != "image":
        notes.append(
            f"It answers for a whole {card.unit}: give one of its images as `{IMAGE}`, "
            f"and a list of the others as `{MORE_IMAGES}`."
        )
    covariates = covariates_of(ensemble.cards)
    if covariates:
        notes.append(f"It also takes {', '.join(f'`{covariate.input_name}`' for covariate in covariates)}.")
    if draft_for(card.method.images):
        notes.append(
            "Decode JPEGs as the lines in docs/onnx.md do, by `jpeg_mode` and `jpeg_side`. That is how it was "
            "trained, and a full decode can change some answers."
        )
    if ensemble.uses_fellow_eye:
        notes.append(
            "It reads one eye alone, and gives what `predict` gives for an eye that has no fellow in the table. "
            "The card's scores had the fellow eye's help, so expect lower ones."
        )
    if card.target.needs_time:
        notes.append("`predicted` is the risk, and `probabilities` that of the event by the horizon, if there is one.")
    elif not card.target.has_classes:
        notes.append("`predicted` is the number, and `probabilities` is empty.")
    if card.precision != "fp32":
        notes.append(f"It computes in fp32 where `predict` uses {card.precision}, so the two differ by that rounding.")
    return notes


def _thresholds(cards: Sequence[ModelCard]) -> Json:
    """Those that the graph applies, and what else places an output on its scale."""
    card = cards[0]
    target = card.target
    rules: list = [target.stored_rule(own.decision) for own in cards]
    thresholds: Json = {}
    if isinstance(rules[0], ClassRule):
        cuts, threshold = class_limits(rules)
        if cuts:
            thresholds["cuts"] = cuts
        if threshold is not None:
            thresholds["threshold"] = threshold
    elif isinstance(rules[0], RuleForEachFinding):
        for number, name in enumerate(card.classes):
            _, thresholds[f"threshold_{name}"] = class_limits([rule.each[number] for rule in rules])
    elif len(cards) == 1:
        thresholds |= target.thresholds(card.decision)
    if card.labels and card.labels.horizon:
        thresholds["horizon"] = card.labels.horizon
    if card.referable:
        thresholds |= {"referable": card.referable, "referral_threshold": card.referral_threshold}
    return thresholds
