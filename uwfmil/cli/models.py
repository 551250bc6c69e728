"""The commands that make and use models, and take features out of a sweep."""

import shlex
from pathlib import Path
from typing import Annotated, Literal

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
    WeightsCopy,
    Workers,
    name_option,
    set_option,
)
from uwfmil.cli.printing import site_text
from uwfmil.core.errors import InputError
from uwfmil.core.messages import counted, say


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
    from uwfmil.workflows.train.plan import run_training, work_folder
    from uwfmil.workflows.train.recipe import resolve_training

    resolved = resolve_training(study, cohort_flags.settings(data), study_flags.overrides(), variant)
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
    model: Annotated[Path, Argument(metavar="MODEL", help="A model's file or, for ONNX, a sweep's folder too.")],
    out: Annotated[Path, Option(metavar="FILE", help="NAME.onnx, to run without uwfmil; or NAME.safetensors.")],
    choice: ChoiceFlags,
    weights: WeightsCopy = None,
) -> None:
    """Make one file of a model and its encoder, such as an ONNX file.

    uwfmil bundle model.safetensors --out model.onnx
    """
    from uwfmil.commands.bundle.write import is_onnx_name, write_onnx
    from uwfmil.mil.saved.model_file import bundle_model
    from uwfmil.workflows.predict.choose import choose_models

    if is_onnx_name(out):
        write_onnx(choose_models(model, vars(choice)).ensemble("cpu", weights), out)
        return
    if model.is_dir() or weights or any(vars(choice).values()):
        raise InputError(
            f"{out} would be a copy of one model's file, so give just that file, from results.csv's model column. "
            "A sweep's folder and the other options are for --out NAME.onnx."
        )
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
    launch_flags: LaunchFlags,
    report: Annotated[Path | None, Option(metavar="DIR", help="Also write the page of an external validation.")] = None,
    referable: Annotated[str | None, Option(metavar="GRADE", help="Score the screen for this grade or above.")] = None,
    heatmaps: Annotated[Path | None, Option(metavar="DIR", help="Also draw maps, and add their peaks.")] = None,
    cache: Annotated[Path | None, Option(metavar="DIR", help="Keep the work here, or use a sweep's cache.")] = None,
    weights: WeightsCopy = None,
    changes: Annotated[list[str] | None, set_option("images.bit_depth=12")] = None,
    device: Device = "auto",
) -> int:
    """Grade new images with a trained model.

    uwfmil predict runs/sweep new-images --out graded.csv
    """
    from uwfmil.features.cache import named_cache
    from uwfmil.workflows.predict.plan import run_prediction
    from uwfmil.workflows.predict.run import Request

    request = Request(
        model=model,
        images=images,
        out=out,
        choice=vars(choice),
        flags=flags.settings(""),
        changes=changes or [],
        referable=referable,
        weights=weights,
        report=report,
        heatmaps=heatmaps,
        cache=named_cache(cache),
    )
    summary = run_prediction(request, launch_flags.launch(device))
    if summary is None:
        return 0
    for note in summary.notes:
        say(note)
    print(site_text(summary), end="")
    for warning in summary.warnings:
        say(warning)
    return int(summary.has_faults)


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
