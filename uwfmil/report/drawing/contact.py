"""A contact sheet: a row of examples for each class."""

from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw

from uwfmil.cohort.cohort import Cohort
from uwfmil.core.files import atomic_write
from uwfmil.imaging.canvas import load_canvas
from uwfmil.imaging.settings import Images

CELL, COLUMNS, CAPTION = 176, 8, 24


def draw_contact_sheet(cohort: Cohort, usable: list[int], how: Images, path: Path) -> None:
    small, rows = (
        how.model_copy(update={"size": CELL - 4, "keep_aspect": True, "colour": "rgb"}),
        cohort.labelled(usable),
    )
    names, groups = cohort.target.groups(cohort.labels(rows)) if rows else (["no image can be shown"], np.zeros(0))
    sheet = Image.new("RGB", (CELL * COLUMNS, (CELL + CAPTION) * len(names)), "white")
    for number, name in enumerate(names):
        examples, top = [cohort.examples[rows[i]] for i in np.flatnonzero(groups == number)], number * (CELL + CAPTION)
        ImageDraw.Draw(sheet).text((2, top + 4), f"{name} ({len(examples):,})", "black", font_size=15)
        for column, index in enumerate(np.linspace(0, len(examples) - 1, min(COLUMNS, len(examples))).astype(int)):
            pixels = load_canvas(Path(examples[index].image.path), small).pixels
            sheet.paste(Image.fromarray(pixels.transpose(1, 2, 0)), (column * CELL + 2, top + CAPTION))
    with atomic_write(path) as draft:
        sheet.save(draft, "PNG")
