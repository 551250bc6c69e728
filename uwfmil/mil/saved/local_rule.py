"""Fits a trained model's rule again to a small labelled sample from another site, or says why that cannot be done."""

import math

import numpy as np

from uwfmil.core.arrays import Array
from uwfmil.core.errors import InputError, listed
from uwfmil.core.messages import counted
from uwfmil.mil.saved.fold_ensemble import Rule, RuleSettings, aimed_rule
from uwfmil.stats.decision import DecisionRule
from uwfmil.stats.metrics import Scored
from uwfmil.stats.recalibration import counted_cases, local_threshold, patients_worth
from uwfmil.stats.screening import Answers, patients_needed

MIN_PATIENTS = 10
CASES = {"sensitivity": "positive", "specificity": "negative"}  # those that each kind of aim is a share of
FURTHER_IMAGES = "a patient's second, third and fourth image each count as half a patient"


def refit_rule(present: DecisionRule, settings: RuleSettings, outputs: Array, labels: Array, patients: Array) -> Rule:
    """As `fit_rule`, but starting from the model's `present` rule."""
    target = settings.target
    decision = present
    if not is_one_sided(settings, labels):
        decision = target.refitted(present, outputs, labels)
    return aimed_rule(decision, settings, outputs, labels, patients, local_threshold)


def is_one_sided(settings: RuleSettings, labels: Array) -> bool:
    """Whether the sample has only positives, or only negatives, of all that is screened for.

    It can still set a threshold. Probabilities or cut points that were fitted to it would put everyone on its side.
    """
    if not settings.target.screens(settings.referable):
        return False
    return all(len(set(answers.positive)) == 1 for answers in _truths(settings, labels).values())


def _truths(settings: RuleSettings, labels: Array) -> dict[str, Answers]:
    """By question, with who is positive and nothing of a model's."""
    no_probabilities = np.zeros((len(labels), len(settings.target.classes)))
    return settings.target.questions(Scored(labels, labels, no_probabilities), settings.referable)


def needs_sentences(settings: RuleSettings, labels: Array, patients: Array) -> list[str]:
    """How many patients the aim takes, and how many the sample has."""
    if settings.aim is None:
        return []
    kind, share = settings.aim
    counts = []
    for question, answers in _truths(settings, labels).items():
        own = patients[counted_cases(kind, answers)]
        count = f"{len(np.unique(own)):,} for {question}"
        if len(np.unique(own)) < min(patients_needed(share), len(own)):
            count += f", worth {math.floor(10 * patients_worth(own)) / 10:g} since {FURTHER_IMAGES}"
        counts.append(count)
    needed = counted(patients_needed(share), f"{CASES[kind]} patient")
    return [f"A {kind} of {share:g} needs at least {needed}, and this sample has {listed(counts, 20)}."]


def require_enough(settings: RuleSettings, labels: Array, patients: Array) -> None:
    """`patients` has a number for each example."""
    if settings.aim:
        kind, share = settings.aim
        for answers in _truths(settings, labels).values():
            if patients_worth(patients[counted_cases(kind, answers)]) < patients_needed(share):
                (needs,) = needs_sentences(settings, labels, patients)
                raise InputError(f"{needs} That is too few; label more, or ask for a lower --{kind}.")
    if patients_worth(patients) < MIN_PATIENTS:
        have = counted(len(np.unique(patients)), "labelled patient")
        raise InputError(f"This sample has {have}, which is too few to recalibrate on; label {MIN_PATIENTS} or more.")
    if not settings.aim and (len(np.unique(labels, axis=0)) == 1 or is_one_sided(settings, labels)):
        raise InputError("These labels are all on one side, so nothing can be fitted to them; add some of the other.")
