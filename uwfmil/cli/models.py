"""The commands that make and use models, and take features out of a sweep."""

import shlex
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

from typer import Argument, Option

from uwfmil.cli.options import (
    ChoiceFlags,
    CohortFlags,
    DataFlag,
    Device,
    LabelFlags,
    LaunchFlags,
    Out,
    StudyFile,
    StudyFlags,
    Workers,
    name_option,
    set_option,
)
from uwfmil.cli.printing import summary_tables, text_table
from uwfmil.core.errors import InputError
from uwfmil.core.messages import counted, interval_text, say, score_text
from uwfmil.core.spreadsheet import write_csv

if TYPE_CHECKING:
    from uwfmil.commands.predict import PredictionTable


def train(
    out: Annotated[Path, Option(metavar="MODEL.safetensors", help="The file to write.")],
    flags: CohortFlags,
    how: StudyFlags,
    where: LaunchFlags,
    study: StudyFile = None,
    data: DataFlag = None,
    dataset: Annotated[str | None, name_option("Which data set of the study.")] = None,
    variant: Annotated[str | None, name_option("Which variant of the study.")] = None,
    cache: Annotated[Path | None, Option(metavar="DIR", help="A sweep's cache (default: runs/sweep/cache).")] = None,
    device: Device = "auto",
    workers: Workers = None,
) -> None:
    """Fit one model to all the data, to hand over.

    uwfmil train --data labels.csv --encoder vit-b-dinov3 --sensitivity 0.9 --out model.safetensors
    """
    from uwfmil.workflows.launch import raise_if_failed
    from uwfmil.workflows.sweep.definition import resolve_study
    from uwfmil.workflows.train.plan import run_training, work_folder

    definition = resolve_study(study, flags.settings(data), how.overrides())
    if run_training(definition, dataset, variant, out, cache, where.launch(device, workers)):
        raise_if_failed(folder := work_folder(out))
        print(summary_tables(folder / "summary.csv"))
        say(f"Those scores are from cross-validation. Wrote {out}; see `uwfmil card {shlex.quote(str(out))}`.")


def card(model: Annotated[Path, Argument(metavar="MODEL", help="A file from `uwfmil train`.")]) -> None:
    """Print a model's card, in Markdown.

    uwfmil card model.safetensors
    """
    from uwfmil.mil.saved.model_file import read_card

    if not model.is_file():
        raise InputError(f"There is no file {model}; give one that `uwfmil train` wrote.")
    if not (description := read_card(model).description):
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
    if out.exists():
        raise InputError(f"{out} is there already; give --out another name.")
    has_encoder = bundle_model(model, out)
    say(
        f"Wrote {out}, "
        + ("with its encoder." if has_encoder else "without its encoder: predict fetches that, or takes --weights.")
    )


def predict(
    model: Annotated[Path, Argument(metavar="MODEL", help="A model's file, or a sweep's folder for an ensemble.")],
    images: Annotated[list[Path], Argument(metavar="IMAGES...", help="A folder, a table, or image files.")],
    out: Annotated[Path, Option(metavar="FILE.csv", help="The table to write.")],
    choice: ChoiceFlags,
    flags: LabelFlags,
    heatmaps: Annotated[Path | None, Option(metavar="DIR", help="Also draw each image's heatmap.")] = None,
    weights: Annotated[str | None, Option(metavar="PATH", help="A copy on disk of the encoder's weights.")] = None,
    changes: Annotated[list[str] | None, set_option("images.bit_depth=12")] = None,
    device: Device = "auto",
) -> int:
    """Grade new images with a trained model.

    uwfmil predict runs/sweep new-images --out graded.csv
    """
    from uwfmil.cohort.settings import Dataset
    from uwfmil.commands.choose import open_models
    from uwfmil.commands.predict import decoding_changed, list_inputs, predict_listed
    from uwfmil.core.config import parse_assignments, validated
    from uwfmil.imaging.reasons import by_reason

    spec = validated(Dataset, flags.settings(""), "Settings")
    if out.is_dir() or out.suffix.lower() != ".csv":
        raise InputError(f"{out} is not a CSV file's name; give --out one like predictions.csv.")
    if out.exists() and any(source.exists() and out.samefile(source) for source in images):
        raise InputError(f"{out} is the table of images itself; give --out another name.")
    ensemble = open_models(model, vars(choice), device, weights)
    decoding = decoding_changed(ensemble.card.method.images, parse_assignments(changes or ()))
    table = predict_listed(ensemble, list_inputs(images, spec, ensemble.card.columns), spec, decoding, heatmaps)
    write_csv(out, table.columns, table.rows)
    graded, models = counted(table.count("predicted"), "image"), counted(len(ensemble.members), "model")
    say(f"Wrote {out}: {graded} graded by {models} on {ensemble.card.encoder.name}.")
    if table.scores:
        _show_scores(table, ensemble.card.target.title, out.with_name(f"{out.stem}-scores.csv"))
    if seen := table.count("seen_in_training"):
        say(f"Warning: the model was trained on {seen:,} of these images (see seen_in_training): no fair test of it.")
    if strange := sum(row.get("unfamiliar") == "yes" for row in table.rows):
        say(f"Warning: {strange:,} of these images are unlike those it trained on (see unfamiliar); check them by eye.")
    if table.rejected:
        failed, reasons = counted(len(table.rejected), "image"), by_reason(map(str, table.rejected))
        say(f"uwfmil: {failed} could not be graded ({reasons}); see the rejected column.")
    return int(any(reason.is_fault for reason in table.rejected) or not table.count("predicted"))


def _show_scores(table: "PredictionTable", title: Callable[[str], str], path: Path) -> None:
    rows = [{"metric": name, **estimate._asdict(), "images": table.scored} for name, estimate in table.scores.items()]
    write_csv(path, ("metric", "value", "low", "high", "images"), rows)
    texts = [
        [title(name), score_text(value), interval_text(low, high)]
        for name, (value, low, high, _) in table.scores.items()
    ]
    print(text_table([f"On {counted(table.scored, 'labelled image')}", "Score", "95% interval"], texts))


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
