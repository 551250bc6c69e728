"""Text that an export burns into the frame is in no picture that may be shared."""

from pathlib import Path

import numpy as np
import pytest
from PIL import Image, ImageDraw
from support import uwfmil

from uwfmil.imaging.field import without_lettering
from uwfmil.imaging.settings import Images
from uwfmil.report.drawing.evidence import photograph
from uwfmil.report.drawing.heatmaps import backdrop
from uwfmil.report.drawing.site import Mistake, mistakes_figure

SIDE = 1600


def write_export(path, font_size=50, stroke_width=0, radius=0.35):
    image = Image.new("RGB", (SIDE, SIDE))
    draw = ImageDraw.Draw(image)
    draw.circle((SIDE / 2, SIDE / 2), radius * SIDE, (120, 90, 10))
    draw.circle((SIDE / 2, SIDE / 2), 40, "black")  # as dark as a haemorrhage
    draw.text((10, 10), "NAME 0017\n1960-01-31", "white", font_size=font_size, stroke_width=stroke_width)
    image.save(path, quality=85)
    return str(path)


PICTURES = {
    "evidence": lambda path: photograph(path, Images(), 512).colours,
    "attention": lambda path: backdrop(path, Images()).grey,
    "mistakes": lambda path: mistakes_figure({"kind": [Mistake(path, "")]}, Images()).axes[0].images[0].get_array(),
}


@pytest.mark.parametrize("font", [(20, 0), (50, 0), (80, 4)])
@pytest.mark.parametrize("kind", PICTURES)
def test_text_on_the_frame_is_not_drawn(kind, font):
    picture = PICTURES[kind](write_export("eye.jpg", *font))
    side = len(picture)
    assert not picture[: side // 8].any()
    assert picture[side // 5 : side * 2 // 5, side // 2].all()


def test_nor_is_it_on_the_contact_sheet():
    for number in range(20):
        folder = Path("images", str(number % 2))
        folder.mkdir(parents=True, exist_ok=True)
        write_export(folder / f"{number}.jpg", radius=0.25 + number / 200)
    uwfmil("check", "images", "--no-group-repeats")
    first_picture = np.asarray(Image.open("runs/check/contact-sheet.png"))[24:196, 2:174]
    assert not first_picture[:21].any()
    assert first_picture[55:70, 86].all()


def test_a_retina_is_left_whole_in_two_parts_and_when_it_is_too_dark_to_find():
    parted = np.full((1, 200, 200), 90, np.uint8)
    parted[:, :, 60:70] = 0  # by a lash's shadow
    dark = np.full((1, 200, 200), 6, np.uint8)
    for pixels in (parted, dark):
        assert np.array_equal(without_lettering(pixels), pixels)
