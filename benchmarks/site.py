"""python -m benchmarks.site MODEL TABLE --cache DIR: a model at a labelled site that did not train it.

It prints whether `unfamiliar` marks its mistakes there, and how recalibrations on 50 images do on the other patients.
"""

import argparse
from pathlib import Path

import numpy as np
from scipy.stats import spearmanr

from uwfmil.cohort.settings import Dataset
from uwfmil.commands.recalibrate import rule_settings
from uwfmil.core.arrays import Array
from uwfmil.core.errors import InputError
from uwfmil.mil.saved.fold_ensemble import apply_rule
from uwfmil.mil.saved.local_rule import refit_rule, require_enough
from uwfmil.report.results.site import Site
from uwfmil.workflows.predict.choose import choose_models
from uwfmil.workflows.predict.examples import list_examples
from uwfmil.workflows.predict.inputs import find_truth, list_inputs
from uwfmil.workflows.predict.reading import ExampleReader
from uwfmil.workflows.predict.settings import site_settings
from uwfmil.workflows.predict.table import predict_table

SAMPLE = 50  # images
FLOOR = 0.78  # of the sensitivity on the others, for a target of 0.9
RESAMPLES = 500


def read_site(model: Path, table: Path, label_column: str | None, cache: Path) -> tuple[Site, Array]:
    """The site, and each scored example's distance from the training images. Over 1 is unfamiliar."""
    chosen = choose_models(model, {})
    card = chosen.card
    spec = Dataset(source="", label_column=label_column)
    listing = list_inputs([table], spec, chosen.labels, chosen.codings)
    examples = list_examples(listing, find_truth(listing, spec, card.target, chosen.labels), card)
    reader = ExampleReader(chosen.ensemble("auto", None), card.method.images, cache)
    site = predict_table(reader, examples, listing.spec).site(card, listing.spec, site_settings(card, None, {}))
    results = {read.row: read.reading.results for read in reader.read(examples)}
    return site, np.array([own.ood_distance for own in map(results.get, site.scored_rows) if own])


def print_unfamiliar(site: Site, distances: Array) -> None:
    errors = np.abs(site.scored.predicted - site.scored.truth)
    is_marked = distances > 1
    print(f"Distance as a whole: {site.distance:.2f}. Unfamiliar: {is_marked.sum()} of {len(errors)}.")
    for name, members in {"unfamiliar": is_marked, "familiar": ~is_marked}.items():
        if members.any():
            print(f"Mean absolute error of the {name}: {errors[members].mean():.2f}")

    patients = site.patients(site.scored_rows)
    by_patient = [np.flatnonzero(patients == patient) for patient in np.unique(patients)]
    rng = np.random.default_rng(0)
    correlations = []
    for _ in range(RESAMPLES):
        rows = np.concatenate([by_patient[index] for index in rng.integers(len(by_patient), size=len(by_patient))])
        correlations.append(spearmanr(distances[rows], errors[rows]).statistic)
    low, high = np.nanquantile(correlations, [0.025, 0.975])
    correlation = spearmanr(distances, errors).statistic
    print(f"Rank correlation of distance and error: {correlation:.2f} ({low:.2f} to {high:.2f})")


def draw_sample(rng: np.random.Generator, patients: Array, each: int) -> Array:
    """The indices of `SAMPLE` images, with up to `each` of a patient's."""
    sample: list[int] = []
    for patient in rng.permutation(np.unique(patients)):
        sample += rng.permutation(np.flatnonzero(patients == patient))[:each].tolist()
    return np.array(sample[:SAMPLE])


def print_draws(site: Site, each: int, draws: int) -> None:
    settings = rule_settings(site.card, site.clinical)
    present = site.card.target.stored_rule(site.card.decision)
    outputs = np.array([site.graded[row].outputs for row in site.scored_rows])
    labels = site.scored.truth
    patients = site.patients(site.scored_rows)
    rng = np.random.default_rng(0)
    reached = []
    for _ in range(draws):
        sample = draw_sample(rng, patients, each)
        try:
            require_enough(settings, labels[sample], patients[sample])
        except InputError:
            continue
        rule = refit_rule(present, settings, outputs[sample], labels[sample], patients[sample])
        others = ~np.isin(patients, patients[sample])
        (answers,) = apply_rule(settings, rule, outputs[others], labels[others])[1].values()
        reached.append((answers.predicted[answers.positive].mean(), 1 - answers.predicted[~answers.positive].mean()))
    sensitivity, specificity = np.transpose(reached)
    print(
        f"{each} a patient: {len(reached)} of {draws} accepted. Sensitivity {sensitivity.mean():.3f}, "
        f"at least {FLOOR} in {np.mean(sensitivity >= FLOOR):.1%}. Specificity {specificity.mean():.3f}."
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path)
    parser.add_argument("table", type=Path)
    parser.add_argument("--cache", type=Path, required=True)
    parser.add_argument("--label-column")
    parser.add_argument("--each", type=int, nargs="*", default=[], help="images of a patient in a sample, like 1 2 4")
    parser.add_argument("--draws", type=int, default=200)
    options = parser.parse_args()
    site, distances = read_site(options.model, options.table, options.label_column, options.cache)
    print_unfamiliar(site, distances)
    for each in options.each:
        print_draws(site, each, options.draws)


if __name__ == "__main__":
    main()
