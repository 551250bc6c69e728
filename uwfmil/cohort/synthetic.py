"""Generated wide-field images, for the demo and the tests. They are drawings, and say so on their face."""

import math
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from PIL import Image, ImageChops, ImageDraw, ImageFilter

from uwfmil.core.files import atomic_write
from uwfmil.core.iterables import map_ahead
from uwfmil.core.machine import cores
from uwfmil.core.spreadsheet import write_csv

GRADES = ("none", "mild", "moderate", "severe")
Spot = tuple[float, float, float]  # x, y and radius, as shares of the width, the height and the width


def draw_eye(seed: int, lesions: Sequence[Spot] = (), size: tuple[int, int] = (1024, 1024)) -> Image.Image:
    """A fundus with a disc and vessels, in an oval field. The seed decides all but the lesions."""
    rng = np.random.default_rng(seed)
    image = _background(rng, size)
    draw = ImageDraw.Draw(image)
    disc = (0.5 + rng.choice([-0.09, 0.09]), rng.uniform(0.46, 0.52))
    for angle in rng.uniform(0, 0.7, 8) + np.arange(8) * math.pi / 4:
        _draw_vessel(draw, rng, size, disc, angle, 0.005)
    _draw_spot(draw, size, (*disc, 0.02), (205, 180, 70))
    for lesion in lesions:
        _draw_spot(draw, size, lesion, (255, 250, 190))
    image = ImageChops.multiply(image.filter(ImageFilter.BoxBlur(1)), _field_of_view(rng, size))
    ImageDraw.Draw(image).text((8, 6), "SYNTHETIC", fill=(150, 150, 150), font_size=max(10, size[0] // 50))
    return image


def _background(rng: np.random.Generator, size: tuple[int, int]) -> Image.Image:
    """Mottled orange, darker at the macula and towards the edge."""
    y, x = np.mgrid[-1:1:48j, -1:1:48j]
    light = 1 - 0.35 * (x**2 + y**2) - 0.25 * np.exp(-(x**2 + y**2) / 0.01) + rng.normal(0, 0.025, x.shape)
    colour = np.array([rng.uniform(120, 150), rng.uniform(85, 105), 8])
    small = Image.fromarray(np.clip(light[..., None] * colour, 0, 255).astype(np.uint8))
    return small.resize(size, Image.Resampling.BICUBIC)


def _field_of_view(rng: np.random.Generator, size: tuple[int, int]) -> Image.Image:
    """A white oval on black, to multiply the picture by."""
    margin_x = rng.uniform(0.01, 0.04)
    margin_y = rng.uniform(0.08, 0.13)
    field = Image.new("RGB", size)
    box = (margin_x * size[0], margin_y * size[1], (1 - margin_x) * size[0], (1 - margin_y) * size[1])
    ImageDraw.Draw(field).ellipse(box, fill="white")
    return field


def _draw_vessel(
    draw: ImageDraw.ImageDraw,
    rng: np.random.Generator,
    size: tuple[int, int],
    start: tuple[float, float],
    angle: float,
    width: float,
) -> None:
    """A random walk that narrows as it goes, and now and then branches."""
    x, y = start
    while width > 0.0012:
        angle += rng.normal(0, 0.16)
        end = (x + 0.016 * math.cos(angle), y + 0.016 * math.sin(angle))
        line = (x * size[0], y * size[1], end[0] * size[0], end[1] * size[1])
        draw.line(line, fill=(85, 38, 4), width=max(1, round(width * size[0])))
        x, y = end
        width *= 0.955
        if rng.random() < 0.09:
            _draw_vessel(draw, rng, size, end, angle + rng.choice([-0.7, 0.7]), width * 0.7)


def _draw_spot(draw: ImageDraw.ImageDraw, size: tuple[int, int], spot: Spot, colour: tuple[int, int, int]) -> None:
    x, y, radius = spot
    draw.circle((x * size[0], y * size[1]), radius * size[0], fill=colour)


def _lesions(rng: np.random.Generator, grade: int) -> list[Spot]:
    """As many clusters of 12 exudates as the grade's number."""
    clusters = rng.uniform(0.27, 0.73, (grade, 2))
    centres = clusters.repeat(12, axis=0) + rng.normal(0, 0.03, (12 * grade, 2))
    return [(x, y, rng.uniform(0.004, 0.011)) for x, y in centres]


def write_cohort(folder: Path, patients: int, seed: int = 0, size: tuple[int, int] = (1024, 1024)) -> Path:
    """Draws two eyes for each patient, mostly of one grade. Returns the path of the label table."""

    def write(number: int) -> dict[str, object]:
        patient, eye = divmod(number, 2)
        rng = np.random.default_rng([seed, number])
        difference = eye * rng.choice([-1, 0, 1], p=[0.1, 0.8, 0.1])  # of the left eye from the right
        grade = int(np.clip(patient % len(GRADES) + difference, 0, len(GRADES) - 1))
        person = f"synthetic-{1000 * seed + patient:03}"  # another seed's patients are other people
        name = f"images/{person}-{'RL'[eye]}.jpg"
        if not (folder / name).exists():
            with atomic_write(folder / name) as draft:
                draw_eye(seed * 1_000_000 + number, _lesions(rng, grade), size).save(draft, "JPEG", quality=92)
        return {"image": name, "label": GRADES[grade], "patient": person, "eye": "RL"[eye]}

    rows = list(map_ahead(write, range(2 * patients), cores()))
    write_csv(folder / "labels.csv", list(rows[0]), rows)
    return folder / "labels.csv"
