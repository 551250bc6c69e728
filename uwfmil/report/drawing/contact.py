"""A contact sheet: a row of example images for each class."""

from collections.abc import Mapping
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw

from uwfmil.cohort.cohort import Cohort
from uwfmil.cohort.example import ImageFile
from uwfmil.core.files import atomic_write
from uwfmil.imaging.canvas import load_canvas
from uwfmil.imaging.field import without_lettering
from uwfmil.imaging.settings import Images

COLUMNS = 8
CELL = 176  # pixels, as are the next two
CAPTION = 24
MARGIN = 2


def draw_contact_sheet(cohort: Cohort, shareable: Mapping[int, list[ImageFile]], images: Images, path: Path) -> None:
    """`shareable` has the images that may be shown, by their example's row."""
    thumbnail = images.model_copy(update={"size": CELL - 2 * MARGIN, "keep_aspect": True, "colour": "rgb"})
    classes = _images_by_class(cohort, shareable)
    sheet = Image.new("RGB", (CELL * COLUMNS, (CELL + CAPTION) * len(classes)), "white")
    for number, (name, files) in enumerate(classes):
        top = number * (CELL + CAPTION)
        ImageDraw.Draw(sheet).text((MARGIN, top + 4), f"{name} ({len(files):,})", "black", font_size=15)
        evenly_spaced = np.linspace(0, len(files) - 1, min(COLUMNS, len(files))).astype(int)
        for column, index in enumerate(evenly_spaced):
            canvas = load_canvas(Path(files[index].path), thumbnail)
            pixels = without_lettering(canvas.pixels)  # [3, height, width]
            sheet.paste(Image.fromarray(pixels.transpose(1, 2, 0)), (column * CELL + MARGIN, top + CAPTION))
    with atomic_write(path) as draft:
        sheet.save(draft, "PNG")


def _images_by_class(cohort: Cohort, shareable: Mapping[int, list[ImageFile]]) -> list[tuple[str, list[ImageFile]]]:
    rows = cohort.labelled(row for row, files in shareable.items() if files)
    if not rows:
        return [("no image can be shown", [])]
    names, numbers = cohort.target.groups(cohort.labels(rows))
    classes: list[tuple[str, list[ImageFile]]] = [(name, []) for name in names]
    for row, number in zip(rows, numbers, strict=True):
        classes[number][1].extend(shareable[row])
    return classes
