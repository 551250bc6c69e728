"""`uwfmil export`: tile features for other MIL tools, a file an image."""

from collections import Counter
from pathlib import Path

import numpy as np
import torch

from uwfmil.cluster.status import read_status
from uwfmil.core.arrays import Array
from uwfmil.core.choice import Choice, select_rows
from uwfmil.core.errors import InputError, WorkError, require_extra
from uwfmil.core.files import atomic_write, file_name
from uwfmil.core.keys import key_of
from uwfmil.core.messages import progress
from uwfmil.core.spreadsheet import write_csv
from uwfmil.core.stop import Stop
from uwfmil.features.encode import read_bag, read_layout, stored_kind
from uwfmil.workflows.sweep.feature_set import ResolvedFeatures, missing_from
from uwfmil.workflows.sweep.folder import SweepFolder
from uwfmil.workflows.sweep.steps.head import HeadStep
from uwfmil.workflows.sweep.steps.merge import PlannedSweep


def export_features(folder: Path, out: Path, kind: str, choice: Choice, device: str) -> int:
    """With one encoder the files go straight into `out`; with several, into a folder for each."""
    if kind == "h5":
        require_extra("h5py", "h5", "--format h5")
    sweep = PlannedSweep.open(folder)
    heads = [{**{name: getattr(head, name) for name in choice}, "head": head} for _, head in sweep.plan.steps(HeadStep)]
    asked = select_rows(heads, {column: name for column, name in choice.items() if name or column == "variant"})
    arms = {(row["dataset"], row["encoder"]): row["head"] for row in asked}
    return sum(
        _export_arm(sweep.folder, head, out if len(arms) == 1 else out.joinpath(*map(file_name, names)), kind, device)
        for names, head in arms.items()
    )


def _export_arm(folder: SweepFolder, head: HeadStep, out: Path, kind: str, device: str) -> int:
    waited_for = (each for each in read_status(folder.ledger).tasks if each.task.group in head.after)
    if any(each.state in ("running", "pending", "unknown") for each in waited_for):
        # Encoding them here would settle the sweep's precision, and put this device's features among its own.
        raise WorkError(f"The features of {head.encoder} are still being made; see `uwfmil status`.")
    here = head.features.resolve(folder, device)
    if here.method.finetune.blocks:
        raise InputError("A fine-tuned variant has different features in every run; export a frozen one.")
    if not folder.path("splits", head.split, "json").exists():
        raise WorkError(f"The images of {head.dataset} are not prepared yet; see `uwfmil status`.")
    cohort, (audit, facts) = folder.cohort(head.cohort), folder.split(head.split)
    examples, hashes = [cohort.examples[row] for row in audit.usable], [facts[row]["sha256"] for row in audit.usable]
    sources = {sha256: example.image.path for sha256, example in zip(hashes, examples, strict=True)}
    here.encode(missing_from(here.features, sources), Stop())
    rows, targets = [], {name or "label": each for name, each in cohort.by_target.items()}
    with progress("Exporting", len(examples)) as show:
        for row, sha256, name in zip(audit.usable, hashes, _file_names([s.order for s in examples]), strict=True):
            _write(out / f"{name}.{kind}", *_bag(here, sha256))
            labels = {key: each.target.cell(label) for key, each in targets.items() for label in each.labels([row])}
            rows.append({**labels, "file": f"{name}.{kind}", "image": cohort.examples[row].name})
            show(len(rows), "")
    write_csv(out / "bags.csv", ("file", "image", *targets), rows)
    return len(rows)


def _file_names(paths: list[str]) -> list[str]:
    """The image's own name where that is enough. Other tools take the first dot for the extension."""
    plain = [file_name(path.rpartition("/")[2]).replace(".", "_") for path in paths]
    counts = Counter(name.casefold() for name in plain)
    return [
        name if counts[name.casefold()] == 1 else f"{name}-{key_of(index, paths[index])[:8]}"
        for index, name in enumerate(plain)
    ]


def _bag(here: ResolvedFeatures, sha256: str) -> tuple[Array, Array]:
    kind = stored_kind(here.features, sha256, here.method.encode, here.weights)
    return read_bag(here.features, sha256, kind)[0].numpy(), read_layout(here.features, sha256).coords.astype(np.int64)


def _write(path: Path, features: Array, coords: Array) -> None:
    with atomic_write(path) as draft, draft.open("w+b") as file:
        if path.suffix == ".pt":
            torch.save({"features": torch.from_numpy(features), "coords": torch.from_numpy(coords)}, file)
            return
        import h5py

        with h5py.File(file, "w") as store:
            store["features"], store["coords"] = features, coords
