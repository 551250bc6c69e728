"""The commands that make and use models, and take features out of a sweep."""

import shlex
from contextlib import nullcontext
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

from typer import Argument, Option

from uwfmil.cli.options import (
    ChoiceFlags,
    CohortFlags,
    DataFlag,
    Device,
    LaunchFlags,
    Out,
    SiteFlags,
    StudyFile,
    StudyFlags,
    Workers,
    name_option,
    set_option,
)
from uwfmil.cli.printing import site_text
from uwfmil.core.errors import InputError
from uwfmil.core.messages import counted, say

if TYPE_CHECKING:
    from uwfmil.commands.predict.table import PredictionTable
    from uwfmil.report.results.site import Site


def train(
    out: Annotated[Path, Option(metavar="MODEL.safetensors", help="The file to write.")],
    cohort_flags: CohortFlags,
    study_flags: StudyFlags,
    launch_flags: LaunchFlags,
    study: StudyFile = None,
    data: DataFlag = None,
    dataset: Annotated[str | None, name_option("Which data set of the study.")] = None,
    variant: Annotated[str | None, name_option("Which variant of the study.")] = None,
    cache: Annotated[Path | None, Option(metavar="DIR", help="A sweep's cache (default: runs/sweep/cache).")] = None,
    device: Device = "auto",
    workers: Workers = None,
) -> None:
    """Make one model from all the data, to hand over.

    uwfmil train --data labels.csv --encoder vit-b-dinov3 --sensitivity 0.9 --out model.safetensors
    """
    from uwfmil.mil.saved.model_file import read_card
    from uwfmil.report.card import expected_scores_in
    from uwfmil.workflows.launch import raise_if_failed
    from uwfmil.workflows.sweep.definition import resolve_study
    from uwfmil.workflows.train.plan import run_training, work_folder

    resolved = resolve_study(study, cohort_flags.settings(data), study_flags.overrides())
    has_ended = run_training(resolved, dataset, variant, out, cache, launch_flags.launch(device, workers))
    if has_ended:
        raise_if_failed(work_folder(out))
        print(expected_scores_in(read_card(out).description))
        say(f"Wrote {out}; see `uwfmil card {shlex.quote(str(out))}`.")


def card(model: Annotated[Path, Argument(metavar="MODEL", help="A file from `uwfmil train`.")]) -> None:
    """Print a model's card, in Markdown.

    uwfmil card model.safetensors
    """
    from uwfmil.mil.saved.model_file import read_card

    if not model.is_file():
        raise InputError(f"There is no file {model}; give one that `uwfmil train` wrote.")
    description = read_card(model).description
    if not description:
        raise InputError(f"{model} is one run of a sweep, whose report describes it; `uwfmil train` writes a card.")
    print(description, end="")


def bundle(
    model: Annotated[Path, Argument(metavar="MODEL", help="A run's model, from results.csv.")],
    out: Annotated[Path, Option(metavar="MODEL.safetensors", help="The file to write.")],
) -> None:
    """Copy a sweep's model, with its encoder, into one file.

    uwfmil bundle runs/sweep/models/labels/mae/default/seed0-fold0-1a2b.safetensors --out model.safetensors
    """
    from uwfmil.mil.saved.model_file import bundle_model

    if not model.is_file():
        raise InputError(f"There is no file {model}; give a path from results.csv's model column.")
    if bundle_model(model, out):
        say(f"Wrote {out}, with its encoder.")
    else:
        say(f"Wrote {out}, without its encoder: predict fetches that, or takes --weights.")


def predict(
    model: Annotated[Path, Argument(metavar="MODEL", help="A model's file, or a sweep's folder for an ensemble.")],
    images: Annotated[list[Path], Argument(metavar="IMAGES...", help="A folder, a table, or image files.")],
    out: Annotated[Path, Option(metavar="FILE.csv", help="The table to write.")],
    choice: ChoiceFlags,
    flags: SiteFlags,
    report: Annotated[Path | None, Option(metavar="DIR", help="Also write the page of an external validation.")] = None,
    referable: Annotated[str | None, Option(metavar="GRADE", help="Score the screen for this grade or above.")] = None,
    heatmaps: Annotated[Path | None, Option(metavar="DIR", help="Also draw each image's heatmap.")] = None,
    weights: Annotated[str | None, Option(metavar="PATH", help="A copy on disk of the encoder's weights.")] = None,
    changes: Annotated[list[str] | None, set_option("images.bit_depth=12")] = None,
    device: Device = "auto",
) -> int:
    """Grade new images with a trained model.

    uwfmil predict runs/sweep new-images --out graded.csv
    """
    from uwfmil.cohort.settings import Dataset
    from uwfmil.commands.predict.choose import choose_models
    from uwfmil.commands.predict.examples import list_examples
    from uwfmil.commands.predict.inputs import find_truth, list_inputs
    from uwfmil.commands.predict.outputs import HeatmapFiles, TableFiles
    from uwfmil.commands.predict.report import ReportFiles
    from uwfmil.commands.predict.settings import site_settings
    from uwfmil.commands.predict.table import predict_table
    from uwfmil.core.config import parse_assignments, validated

    # All that can be refused is checked before the encoder is loaded.
    spec = validated(Dataset, flags.settings(""), "Settings")
    chosen = choose_models(model, vars(choice))
    if spec.horizon and chosen.card.target.needs_time:
        chosen = chosen.at_horizon(spec.horizon)
    target = chosen.card.target
    settings = site_settings(chosen.card, referable or chosen.sweeps_referable, parse_assignments(changes or ()))
    listing = list_inputs(images, spec, chosen.labels, chosen.codings)
    truth = find_truth(listing, spec, target, chosen.labels)
    examples = list_examples(listing, truth, chosen.card)
    table_files = TableFiles(out, listing, spec, truth, target)
    heatmap_files = HeatmapFiles(heatmaps, listing) if heatmaps else None
    report_files = ReportFiles(report) if report else None

    ensemble = chosen.load(device, weights)
    drawing = heatmap_files.drawing(ensemble, settings.images) if heatmap_files else nullcontext()
    with drawing as draw:
        table = predict_table(ensemble, examples, listing.spec, settings.images, draw)
        site = table.site(chosen.card, listing.spec, settings)
        table_files.write(table, site)

    graded = counted(table.count("predicted"), chosen.card.unit)
    say(f"Wrote {out}: {graded} graded by {counted(len(chosen.files), 'model')} on {chosen.card.encoder.name}.")
    for note in filter(None, [*listing.notes, truth.note]):
        say(note)
    print(site_text(site), end="")
    _warn_of_images(table, site)
    if report_files:
        say(f"Wrote {report_files.write(site, chosen.files)}.")
    has_faults = any(reason.is_fault for reason in table.rejected)
    return int(has_faults or not table.count("predicted"))


def _warn_of_images(table: "PredictionTable", site: "Site") -> None:
    from uwfmil.imaging.reasons import by_reason

    seen = table.count("seen_in_training")
    if seen:
        consequence = "no fair test of it"
        if site.figures and not site.is_scored_on_seen:
            consequence = "the scores leave them out"
        say(f"Warning: the model was trained on {seen:,} of these {site.noun}s (see seen_in_training): {consequence}.")
    unlike = table.count("unfamiliar", "yes")
    if unlike:
        say(
            f"Warning: {unlike:,} of these {site.noun}s are unlike those it trained on (see unfamiliar). That shows "
            "another camera or kind of picture. It does not show which answers are wrong, nor that the others are "
            "right."
        )
    if table.rejected:
        failed = counted(len(table.rejected), "image")
        say(f"uwfmil: {failed} could not be graded ({by_reason(map(str, table.rejected))}); see the rejected column.")


def export(
    folder: Annotated[Path, Argument(metavar="DIR", help="A sweep's folder.")],
    out: Out,
    choice: ChoiceFlags,
    format: Annotated[Literal["h5", "pt"], Option(help="h5 is what torchmil reads.")] = "h5",
    device: Device = "auto",
) -> None:
    """Write tile features for other MIL tools.

    uwfmil export runs/sweep --format h5 --out features
    """
    from uwfmil.commands.export import export_features

    count = export_features(folder, out, format, vars(choice), device)
    say(f"Wrote {counted(count, 'file')} under {out}; bags.csv gives each one's image and label.")
