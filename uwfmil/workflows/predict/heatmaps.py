"""The pictures of `predict --heatmaps`, and the columns that say where each map peaks."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
from PIL import Image

from uwfmil.cohort.entries import Listing
from uwfmil.cohort.folders import make_picture_folder, without_suffix
from uwfmil.core.arrays import Array
from uwfmil.core.files import Json, file_name
from uwfmil.core.keys import key_of
from uwfmil.core.ownership import OwnFiles
from uwfmil.imaging.canvas import load_canvas
from uwfmil.imaging.evidence import strongest
from uwfmil.imaging.settings import Images
from uwfmil.migrations.predictions import is_heatmap
from uwfmil.mil.saved.ensemble import Ensemble
from uwfmil.mil.saved.model_file import ModelCard
from uwfmil.workflows.predict.reading import ReadExample
from uwfmil.workflows.predict.table import Draw, PredictionTable

if TYPE_CHECKING:
    from uwfmil.mil.maps.example import Mapper

HEATMAP_SIZE = 768
BESIDE_ATTENTION = "evidence"  # the subfolder for the evidence maps of a model whose attention fills the folder


class HeatmapFiles:
    """A folder with the pictures of each image. Making one checks that they may all be written."""

    def __init__(self, folder: Path, listing: Listing, card: ModelCard, images: Images) -> None:
        self.folder = folder
        self.card = card
        self.images = images
        self.has_attention = card.method.head.pool.has_attention
        self.has_one_image_each = listing.spec.unit == "image"
        self.peaks: dict[int, Json] = {}  # by row

        names = [_picture_name(entry.name) for entry in listing.entries]
        self.own = OwnFiles(folder, is_heatmap, "--heatmaps")
        self.own.require_replaceable({*names, *map(self._evidence_name, names)})

    def _evidence_name(self, picture_name: str) -> str:
        if self.has_attention:
            return f"{BESIDE_ATTENTION}/{picture_name}"
        return picture_name

    @contextmanager
    def drawing(self, ensemble: Ensemble) -> Iterator[Draw]:
        """Yields a function that draws an example's pictures. They all reach the folder when the block ends."""
        from uwfmil.mil.maps.example import Mapper

        networks = ensemble.networks
        mapper = Mapper(networks.encoder, self.card.method, self.card.target, [head.model for head in networks.heads])
        make_picture_folder(self.folder)
        with self.own.writing() as drafts:
            yield partial(self._draw, drafts, ensemble, mapper)
            drawn = [path.name for path in drafts.glob("*.png")]
        if not self.has_attention:
            # An earlier model's evidence must not be taken for this one's.
            for name in filter(self.own.owns, (f"{BESIDE_ATTENTION}/{name}" for name in drawn)):
                (self.folder / name).unlink()

    def _draw(self, drafts: Path, ensemble: Ensemble, mapper: "Mapper", read: ReadExample) -> None:
        self._draw_evidence(drafts, ensemble, mapper, read)
        if self.has_attention:
            self._draw_attention(drafts, read)

    def _draw_evidence(self, drafts: Path, ensemble: Ensemble, mapper: "Mapper", read: ReadExample) -> None:
        from uwfmil.report.drawing.evidence import evidence_picture

        assert read.reading.results
        (prediction,) = ensemble.predict([read.example], read.reading.results.outputs[None])
        canvases = read.canvases
        if self.images.keeps_a_part:  # a canvas from the cache does not know the field that it was cut from
            canvases = [load_canvas(Path(image.path), self.images) for image in read.images]
        maps = mapper.maps(canvases, prediction.probabilities, read.encoded)

        subject = self.card.target.evidence_subject(prediction.probabilities)
        for image, evidence in zip(read.images, maps, strict=True):
            picture = evidence_picture(image.path, self.images, evidence, subject, HEATMAP_SIZE)
            _save(picture, drafts / self._evidence_name(_picture_name(image.name)))

        leading = strongest(maps)
        x, y = maps[leading].peak()
        self.peaks[read.row] = {"peak_x": x, "peak_y": y}
        if not self.has_one_image_each:
            self.peaks[read.row]["peak_image"] = read.images[leading].name

    def _draw_attention(self, drafts: Path, read: ReadExample) -> None:
        from uwfmil.report.drawing.heatmaps import TileValues, heatmap_picture

        results = read.reading.results
        assert results and results.attention is not None
        layouts = [layout for _, layout in read.encoded]
        *by_image, _ = np.split(results.attention, np.cumsum([len(layout.coords) for layout in layouts]))
        for image, layout, values in zip(read.images, layouts, by_image, strict=True):
            tiles = TileValues(values, layout.coords, self.card.method.tiles.size, layout.canvas)
            _save(heatmap_picture(image.path, self.images, tiles, HEATMAP_SIZE), drafts / _picture_name(image.name))

    def add_peaks(self, table: PredictionTable) -> None:
        table.columns += ["peak_x", "peak_y"]
        if not self.has_one_image_each:
            table.columns.append("peak_image")
        for row, cells in self.peaks.items():
            table.rows[row] |= cells

    def note(self) -> str:
        if self.has_attention:
            return f"The attention maps are in {self.folder}, and the evidence maps in its folder {BESIDE_ATTENTION}/."
        return f"The evidence maps are in {self.folder}."


def _picture_name(image: str) -> str:
    """The hash keeps apart images whose names differ only in what a file's name cannot hold."""
    return f"{file_name(without_suffix(image))}-{key_of(image)[:6]}.png"


def _save(picture: Array, path: Path) -> None:
    path.parent.mkdir(exist_ok=True)
    Image.fromarray(picture).save(path, "PNG")
