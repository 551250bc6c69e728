"""The command that fits a model's calibration and thresholds to another site."""

import shlex
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from uwfmil.cli.options import Device, SiteFlags, WeightsCopy, set_option
from uwfmil.core.messages import counted, say


def recalibrate(
    model: Annotated[Path, Argument(metavar="MODEL", help="A model's file. It is not changed.")],
    table: Annotated[Path, Argument(metavar="TABLE", help="About 50 labelled images from the site, or class folders.")],
    out: Annotated[Path, Option(metavar="NEW.safetensors", help="The file to write.")],
    flags: SiteFlags,
    referable: Annotated[str | None, Option(metavar="GRADE", help="Screen for this, not the card's grade.")] = None,
    sensitivity: Annotated[float | None, Option(metavar="SHARE", help="Aim for this, not the card's target.")] = None,
    specificity: Annotated[float | None, Option(metavar="SHARE", help="Or for this.")] = None,
    cache: Annotated[Path | None, Option(metavar="DIR", help="The cache of predict, or of a sweep.")] = None,
    weights: WeightsCopy = None,
    changes: Annotated[list[str] | None, set_option("images.bit_depth=12")] = None,
    device: Device = "auto",
) -> None:
    """Fit a model's calibration and thresholds to another site.

    uwfmil recalibrate model.safetensors local.csv --out local.safetensors
    """
    from uwfmil.cohort.settings import Dataset
    from uwfmil.commands import recalibrate as steps
    from uwfmil.core.config import parse_assignments, validated
    from uwfmil.features.cache import named_cache
    from uwfmil.mil.saved.local_rule import needs_sentences
    from uwfmil.report.card import expected_scores_in
    from uwfmil.report.local_card import sample_warnings
    from uwfmil.report.settings import Clinical
    from uwfmil.workflows.predict.choose import choose_models
    from uwfmil.workflows.predict.examples import list_examples
    from uwfmil.workflows.predict.inputs import find_truth, list_inputs
    from uwfmil.workflows.predict.reading import ExampleReader
    from uwfmil.workflows.predict.settings import site_settings
    from uwfmil.workflows.predict.table import predict_table

    # All that can be refused is checked before the encoder is loaded.
    spec = validated(Dataset, flags.settings(""), "Settings")
    new_file = steps.RecalibratedFile(model, out)
    chosen = choose_models(model, {})
    card = chosen.card.model_copy(update={"labels": chosen.labels})
    settings = site_settings(card, referable, parse_assignments(changes or ()))
    wanted = {"referable": settings.clinical.referable, "sensitivity": sensitivity, "specificity": specificity}
    rule_settings = steps.rule_settings(card, validated(Clinical, wanted, "Settings"))
    listing = list_inputs([table], spec, chosen.labels, chosen.codings)
    truth = find_truth(listing, spec, card.target, chosen.labels)
    examples = steps.examples_to_predict(listing, truth, list_examples(listing, truth, card), rule_settings)
    for note in filter(None, [*listing.notes, truth.note]):
        say(note)

    reader = ExampleReader(chosen.ensemble(device, weights), settings.images, named_cache(cache))
    site = predict_table(reader, examples, listing.spec).site(card, listing.spec, settings)
    sample = steps.local_sample(site)
    left_out = steps.left_out_text(site, sample)
    if left_out:
        say(left_out)
    new_card = steps.recalibrated_card(sample, rule_settings, new_file.source_hash)
    new_file.write(new_card, sample)

    print(expected_scores_in(new_card.description))
    for sentence in needs_sentences(rule_settings, sample.scored.truth, sample.patients(sample.scored_rows)):
        say(sentence)
    assert new_card.promise
    for sentence in sample_warnings(sample, rule_settings, new_card.promise):
        say(f"Warning: {sentence}")
    fitted_to = counted(len(sample.scored_rows), sample.noun)
    say(f"Wrote {out}, recalibrated on {fitted_to}; see `uwfmil card {shlex.quote(str(out))}`.")
