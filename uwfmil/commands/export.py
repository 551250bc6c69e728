"""`uwfmil export`: tile features for other MIL tools, a file an example."""

import unicodedata
from collections import Counter
from functools import cache
from pathlib import Path

import numpy as np
import torch

from uwfmil.cluster.status import read_status
from uwfmil.cohort.units import identifying_cells, identifying_columns
from uwfmil.core.arrays import Array
from uwfmil.core.choice import Choice, select_rows
from uwfmil.core.errors import InputError, WorkError, require_extra
from uwfmil.core.files import Json, file_name
from uwfmil.core.keys import distinct_file_names, key_of
from uwfmil.core.messages import progress
from uwfmil.core.ownership import OwnFiles
from uwfmil.core.spreadsheet import write_csv
from uwfmil.core.stop import Stop
from uwfmil.features.encode import read_bag, read_layout, stored_kind
from uwfmil.migrations.sweep_folder import released_export_files
from uwfmil.workflows.sweep.feature_set import ResolvedFeatures, missing_from
from uwfmil.workflows.sweep.folder import SweepFolder
from uwfmil.workflows.sweep.steps.head import HeadStep
from uwfmil.workflows.sweep.steps.merge import PlannedSweep

BAG_TABLE = "bags.csv"


def export_features(folder: Path, out: Path, kind: str, choice: Choice, device: str) -> int:
    """Returns the number of bags. One encoder's files go straight into `out`; several encoders get a folder each."""
    if kind == "h5":
        require_extra("h5py", "h5", "--format h5")
    sweep = PlannedSweep.open(folder)
    every_head = [head for _, head in sweep.plan.steps(HeadStep)]
    # Named among all of the sweep's, so that a folder's name does not depend on what else is exported.
    dataset_names = distinct_file_names(head.dataset for head in every_head)
    encoder_names = distinct_file_names(head.encoder for head in every_head)

    chosen = _one_head_for_each_feature_set(every_head, choice)
    exports = []
    for head in chosen:
        destination = out
        if len(chosen) > 1:
            destination = out / dataset_names[head.dataset] / encoder_names[head.encoder]
        exports.append(_Export(sweep.folder, head, destination, kind))
    # Only now does any work start: each has checked its inputs, and that it would replace nobody's files.
    return sum(export.write(device) for export in exports)


def _one_head_for_each_feature_set(heads: list[HeadStep], choice: Choice) -> list[HeadStep]:
    """Every data set and encoder unless the choice names one, under the study's own settings or a named variant."""
    given = {column: name for column, name in choice.items() if name or column == "variant"}
    rows = []
    for head in heads:
        row = {column: getattr(head, column) for column in given}
        rows.append({**row, "head": head})
    chosen = [row["head"] for row in select_rows(rows, given)]
    return list({(head.dataset, head.encoder): head for head in chosen}.values())


class _Export:
    """The bags of one data set under one encoder, and the folder that they go to."""

    def __init__(self, folder: SweepFolder, head: HeadStep, out: Path, kind: str) -> None:
        _require_exportable(folder, head)
        self.folder = folder
        self.features = head.features
        self.cohort = folder.cohort(head.cohort)
        audit, facts = folder.split(head.split)
        self.rows = audit.usable
        usable = self.cohort.usable_images(facts)
        self.images = [usable[row] for row in self.rows]
        stems = _file_stems([self.cohort.examples[row].order for row in self.rows])
        self.file_names = [f"{stem}.{kind}" for stem in stems]

        released = cache(released_export_files)
        self.own_files = OwnFiles(out, recognise=lambda path: path.name in released(out))
        self.own_files.require_replaceable([BAG_TABLE, *self.file_names])

    def write(self, device: str) -> int:
        resolved = self.features.resolve(self.folder, device)
        store = resolved.features
        sources = {facts["sha256"]: file.path for images in self.images for file, facts in images}
        resolved.encode(missing_from(store, sources), Stop())

        with self.own_files.writing() as drafts, progress("Exporting", len(self.rows)) as show:
            for number, (images, name) in enumerate(zip(self.images, self.file_names, strict=True), 1):
                _write_bag(drafts / name, self._read_bag(resolved, [image.facts["sha256"] for image in images]))
                show(number, "")
            self._write_table(drafts / BAG_TABLE)
        return len(self.rows)

    def _read_bag(self, resolved: ResolvedFeatures, hashes: list[str]) -> dict[str, Array]:
        """`features` is (tiles, width), and `coords` is (tiles, 2). `images` is the number of each tile's image."""
        store = resolved.features
        kind = stored_kind(store, hashes[0], resolved.method.encode, resolved.weights)
        features = [read_bag(store, sha256, kind)[0].numpy() for sha256 in hashes]
        coords = [read_layout(store, sha256).coords.astype(np.int64) for sha256 in hashes]
        bag = {"features": np.concatenate(features), "coords": np.concatenate(coords)}
        if self.cohort.unit != "image":
            bag["images"] = np.repeat(np.arange(len(hashes)), [len(each) for each in coords])
        return bag

    def _write_table(self, path: Path) -> None:
        label_columns = {name or "label": cohort for name, cohort in self.cohort.by_target.items()}
        more_columns: dict[str, None] = {}  # of labels that take more than one cell
        table = []
        for row, images, name in zip(self.rows, self.images, self.file_names, strict=True):
            cells: Json = identifying_cells(self.cohort.examples[row], self.cohort.spec)
            for column, cohort in label_columns.items():
                label = cohort.examples[row].label
                if label is not None:
                    cells[column] = cohort.target.cell(label)
                    prefix = f"{column}_" if self.cohort.several_targets else ""
                    more = {prefix + key: cell for key, cell in cohort.target.label_cells(label).items()}
                    cells |= more
                    more_columns |= dict.fromkeys(more)
            table.append({**cells, "file": name, "image": " + ".join(image.file.name for image in images)})
        write_csv(path, ("file", "image", *label_columns, *more_columns, *identifying_columns(self.cohort.spec)), table)


def _require_exportable(folder: SweepFolder, head: HeadStep) -> None:
    for status in read_status(folder.ledger).tasks:
        if status.task.group in head.after and status.state in ("running", "pending", "unknown"):
            # Encoding them here would settle the sweep's precision, and put this device's features among its own.
            raise WorkError(f"The features of {head.encoder} are still being made; see `uwfmil status`.")
    if head.features.method.tunes_encoder:
        raise InputError("A fine-tuned variant has different features in every run; export a frozen one.")
    if not folder.path("splits", head.split, "json").exists():
        raise WorkError(f"The images of {head.dataset} are not prepared yet; see `uwfmil status`.")


def _file_stems(paths: list[str]) -> list[str]:
    """Each image's own name, with a hash after it where a disk could take it for another's. Paths can repeat."""
    stems = []
    for path in paths:
        name = path.rpartition("/")[2]
        stems.append(file_name(name).replace(".", "_"))  # other tools take the first dot for the extension
    folded = [unicodedata.normalize("NFC", stem.casefold()) for stem in stems]
    counts = Counter(folded)
    for index, path in enumerate(paths):
        if counts[folded[index]] > 1:
            stems[index] += f"-{key_of(index, path)[:8]}"
    return stems


def _write_bag(path: Path, arrays: dict[str, Array]) -> None:
    with path.open("w+b") as file:
        if path.suffix == ".pt":
            torch.save({name: torch.from_numpy(array) for name, array in arrays.items()}, file)
            return
        import h5py

        with h5py.File(file, "w") as bag:
            bag.update(arrays)
