"""`uwfmil predict`, from what was asked to the files that are written."""

from contextlib import nullcontext
from pathlib import Path

from uwfmil.cohort.settings import Dataset
from uwfmil.core.config import Settings, parse_assignments, validated
from uwfmil.core.files import Json
from uwfmil.core.messages import counted
from uwfmil.workflows.predict.choose import choose_models
from uwfmil.workflows.predict.examples import list_examples
from uwfmil.workflows.predict.heatmaps import HeatmapFiles
from uwfmil.workflows.predict.inputs import find_truth, list_inputs
from uwfmil.workflows.predict.outputs import TableFiles
from uwfmil.workflows.predict.reading import ExampleReader
from uwfmil.workflows.predict.report import ReportFiles
from uwfmil.workflows.predict.settings import site_settings
from uwfmil.workflows.predict.summary import Summary, summary_of
from uwfmil.workflows.predict.table import predict_table


class Request(Settings):
    """The command's arguments, as they were typed."""

    model: Path
    images: list[Path]
    out: Path
    choice: dict[str, str | None]  # which of a sweep's models
    flags: Json  # how the table is read, as a study's [datasets.NAME] would have it
    changes: list[str]  # of --set
    referable: str | None
    weights: str | None
    report: Path | None
    heatmaps: Path | None
    cache: Path | None


class PredictRun:
    """Making one checks all that can be refused, and loads no network."""

    def __init__(self, request: Request) -> None:
        self.request = request
        spec = validated(Dataset, request.flags, "Settings")
        chosen = choose_models(request.model, request.choice)
        if spec.horizon and chosen.card.target.needs_time:
            chosen = chosen.at_horizon(spec.horizon)
        self.chosen = chosen
        target = chosen.card.target
        referable = request.referable or chosen.sweeps_referable
        self.settings = site_settings(chosen.card, referable, parse_assignments(request.changes))

        self.listing = list_inputs(request.images, spec, chosen.labels, chosen.codings)
        self.truth = find_truth(self.listing, spec, target, chosen.labels)
        self.examples = list_examples(self.listing, self.truth, chosen.card)

        self.table_files = TableFiles(request.out, self.listing, spec, self.truth, target)
        self.heatmap_files = None
        if request.heatmaps:
            self.heatmap_files = HeatmapFiles(request.heatmaps, self.listing, chosen.card, self.settings.images)
        self.report_files = ReportFiles(request.report) if request.report else None

    def run(self, device: str) -> Summary:
        request = self.request
        card = self.chosen.card
        ensemble = self.chosen.ensemble(device, request.weights)
        reader = ExampleReader(ensemble, self.settings.images, request.cache)
        drawing = self.heatmap_files.drawing(ensemble) if self.heatmap_files else nullcontext()
        with drawing as draw:
            table = predict_table(reader, self.examples, self.listing.spec, draw)
            if self.heatmap_files:
                self.heatmap_files.add_peaks(table)
            site = table.site(card, self.listing.spec, self.settings)
            written = self.table_files.write(table, site)

        graded = counted(len(table.graded), card.unit)
        models = counted(len(self.chosen.files), "model")
        notes = [f"Wrote {request.out}: {graded} graded by {models} on {card.encoder.name}."]
        if self.heatmap_files:
            notes.append(self.heatmap_files.note())
        if self.report_files:
            written.append(self.report_files.write(site, self.chosen.files))
            notes.append(f"Wrote {written[-1]}.")
        if reader.spared:
            notes.append(f"The cache held {reader.spared:,} of {counted(len(self.examples), card.unit)}.")
        notes += filter(None, [*self.listing.notes, self.truth.note])
        return summary_of(table, site, written, notes)
