"""Evidence maps of planted lesions: `predict`'s peaks, the gallery, the rings, and maps that cannot be made."""

import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from in_process import module_without_workers  # noqa: F401
from matplotlib.figure import Figure
from PIL import ExifTags, Image
from pixel_files import CNN, generated
from support import uwfmil

from uwfmil.cohort.synthetic import draw_eye
from uwfmil.core.spreadsheet import read_csv, write_csv
from uwfmil.imaging.evidence import EvidenceMap
from uwfmil.imaging.settings import Images
from uwfmil.mil.maps.example import Mapper
from uwfmil.mil.saved.model_file import read_card
from uwfmil.report.drawing import evidence as drawing
from uwfmil.report.results.maps import maps_of
from uwfmil.report.sections.maps import evidence_section, gallery_section
from uwfmil.report.settings import Report
from uwfmil.workflows.sweep import report_maps
from uwfmil.workflows.sweep.steps.merge import PlannedSweep

SIZE = (300, 240)
MISSED = 1  # an ill eye that is labelled healthy


def place_of_lesions(number):
    """In the periphery, to the left or the right."""
    return (0.15, 0.5) if number % 4 == 1 else (0.85, 0.5)


@pytest.fixture(scope="module")
def planted(tmp_path_factory):
    """A folder with a sweep of two variants, on eyes of which every other has a cluster of lesions."""
    folder = tmp_path_factory.mktemp("planted")
    rows = []
    for number in range(48):
        x, y = place_of_lesions(number)
        spots = [(x + across, y + down, 0.012) for across in (-0.02, 0.02) for down in (-0.03, 0.03)]
        draw_eye(number, spots * (number % 2), SIZE).save(folder / f"patient-{number}.png")
        rows.append({"image": f"patient-{number}.png", "label": 0 if number == MISSED else number % 2})
    write_csv(folder / "labels.csv", ["image", "label"], rows)
    (folder / "study.toml").write_text(f"""
        datasets.eyes = {{ source = "labels.csv", folds = 2, group_repeats = false }}
        encoders.tiny = {{ architecture = "{CNN}", weights = "{generated(CNN, folder)[0].path}" }}
        sweep = {{ encoders = ["tiny"], seeds = [0], recipe = "strong" }}
        images.size = 224
        variants.outer.images = {{ crop_to_retina = true, keep_beyond = 0.4 }}
        report.resamples = 100
    """)
    uwfmil("sweep", folder / "study.toml", "--out", folder / "out", "--device=cpu", "--no-report")
    return folder


@pytest.fixture
def out(planted):
    return shutil.copytree(planted / "out", Path("out")).absolute()


def results(out):
    (data,) = PlannedSweep.open(out).collect().datasets
    return data


def texts(figure: Figure):
    return [text.get_text() for text in figure.findobj(lambda artist: hasattr(artist, "get_text"))]


@pytest.mark.parametrize("variant", ["strong", "outer"])
def test_a_peak_is_in_the_pixels_of_the_upright_original(planted, variant):
    """Each file is twice the size of those that were trained on, and is stored on its side."""
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    for number in (5, 7):
        with Image.open(planted / f"patient-{number}.png") as image:
            image.resize((600, 480)).rotate(90, expand=True).save(f"{number}.jpg", quality=98, exif=exif)
    Path("broken.jpg").write_text("no image")
    weights = generated(CNN, planted)[0].path
    flags = (f"--variant={variant}", f"--weights={weights}", "--out=p.csv", "--heatmaps=maps")
    uwfmil("predict", planted / "out", "5.jpg", "7.jpg", "broken.jpg", *flags, expect=1)

    rows = {row["image"]: row for row in read_csv(Path("p.csv"))}
    assert list(rows["5.jpg"])[-2:] == ["peak_x", "peak_y"] and rows["broken.jpg"]["peak_x"] == ""
    for number in (5, 7):
        peak = [int(rows[f"{number}.jpg"][column]) for column in ("peak_x", "peak_y")]
        assert peak == pytest.approx(np.multiply(place_of_lesions(number), (600, 480)), abs=28)
    assert [Image.open(path).size for path in Path("maps").rglob("*.png")] == [(768, 614 + 64)] * 2


def test_what_the_model_was_not_shown_is_no_evidence(out):
    data = results(out)
    (whole,), (outer,) = (maps_of(data, arm, 0) for arm in data.arms)
    assert np.nanmin(whole.distances) < 0.05
    assert 0.4 < np.nanmin(outer.distances) < 0.5 and not outer.values[~outer.retina].any()


def test_the_gallery_shows_the_wrong_label_with_a_map_that_points_at_its_lesions(out):
    data = results(out)
    by_kind, always_wrong = gallery_section(data, Report())
    for illustration in (by_kind, always_wrong):
        shown = texts(illustration.draw())
        assert "label 0\npredicted 1" in shown
        assert not any("patient-" in text or "no map" in text for text in [*shown, illustration.caption])

    (row,) = (row for row, images in enumerate(data.images) if images[0].file.name == f"patient-{MISSED}.png")
    (evidence,) = maps_of(data, data.arms[0], row)
    assert evidence.peak() == pytest.approx(np.multiply(place_of_lesions(MISSED), SIZE), abs=14)


def test_peripheral_lesions_give_the_outer_rings_more_evidence_than_area(out):
    _, rings = evidence_section(results(out), Report())
    area, evidence = (np.array([float(row[column]) for row in rings.rows]) for column in (1, 2))
    assert area.sum() == pytest.approx(1, abs=0.003) and evidence.sum() == pytest.approx(1, abs=0.003)
    assert evidence[-1] > area[-1] + 0.1 and evidence[0] < area[0]


def test_no_image_is_shown_without_leave_or_with_text_burned_in(out):
    data = results(out)
    assert not list(gallery_section(data, Report(images=False)))
    assert [item.name for item in evidence_section(data, Report(images=False))] == ["rings"]
    for (image,) in data.images:
        image.facts["burned_in"] = True
    assert not list(gallery_section(data, Report()))
    assert [item.name for item in evidence_section(data, Report())] == ["rings"]


def test_a_map_that_fails_costs_only_itself_and_one_that_was_made_is_kept(out, monkeypatch, without_rendering):
    def fail(*_):
        raise RuntimeError("patient-7.png")

    monkeypatch.setattr("uwfmil.workflows.sweep.report_maps.MAX_MINUTES", 5)
    _, before = evidence_section(results(out), Report(maps=2))
    monkeypatch.setattr("uwfmil.mil.maps.example.Mapper.maps", fail)
    uwfmil("report", out)
    page = (out / "report.html").read_text()
    assert "A map raised RuntimeError" in page and "patient-" not in page
    assert "summed over 2 tested images" in page
    kept = read_csv(out / "tables/eyes-rings.csv")
    assert [row["Share of the evidence"] for row in kept] == [row[2] for row in before.rows]


def test_a_map_takes_its_features_from_the_cache_and_is_the_same_without_one(out, monkeypatch):
    passes = []
    encode = Mapper._features
    monkeypatch.setattr(Mapper, "_features", lambda *arguments: passes.append(True) or encode(*arguments))

    def fresh_map():
        shutil.rmtree(out / "state/maps", ignore_errors=True)
        data = results(out)
        data.map_source.seconds_left = 300
        return maps_of(data, data.arms[0], 3)[0].values

    cached = fresh_map()
    assert not passes
    shutil.rmtree(out / "cache")
    computed = fresh_map()
    assert passes
    assert np.abs(cached - computed).max() < 0.02 * np.abs(computed).max()


def test_a_map_is_given_up_when_its_time_is_spent(out):
    data = results(out)
    data.map_source.seconds_left = 0
    illustration, rings = evidence_section(data, Report())
    assert "at most 5 minutes" in rings.caption and rings.rows[0][2] == ""
    assert any("(no map)" in text for text in texts(illustration.draw()))


def test_one_scale_tints_strong_evidence_alone_and_never_the_frame():
    y, x = np.mgrid[:200, :300]
    disc = np.hypot(x - 149.5, y - 99.5) < 90
    Image.fromarray(np.where(disc, 120, 3).astype(np.uint8)).save("eye.png")
    under = drawing.photograph("eye.png", Images(), 300)

    def is_tinted(level, box=(0, 0, 300, 200)):
        values = np.full((20, 30), level, np.float32)
        picture = drawing.tinted(under, EvidenceMap(values, values, np.zeros((20, 30)), box))
        return np.ptp(picture, axis=2) > 0

    assert not is_tinted(drawing.QUIET).any()
    assert not is_tinted(drawing.STRONG)[~disc].any() and is_tinted(drawing.STRONG)[disc].mean() > 0.99
    assert not is_tinted(-drawing.QUIET).any() and is_tinted(-drawing.STRONG)[disc].mean() > 0.99
    cropped = is_tinted(drawing.STRONG, (150, 50, 200, 100))
    assert cropped[50:100, 150:200].all() and cropped.sum() == 50 * 50


def test_every_kind_of_target_and_unit_is_mapped(planted):
    rows = []
    for number in range(48):
        patient = number // 4 * 2 + number % 2  # both of a patient's eyes are ill, or neither is
        ill = number % 2
        labels = {"kind": "abc"[patient % 3], "findings": ("a", "a;b")[ill], "depth": 10 * ill + patient / 7}
        labels |= {"event": int(patient % 3 > 0), "years": 9 - 5 * ill + patient / 10, "age": 40 + patient}
        rows.append({"image": planted / f"patient-{number}.png", "patient": patient, **labels})
    write_csv(Path("t.csv"), list(rows[0]), rows)
    table = 'source = "t.csv", folds = 2, group_repeats = false'
    Path("study.toml").write_text(f"""
        datasets.kinds = {{ {table}, label_column = "kind", task = "multiclass", unit = "patient" }}
        datasets.findings = {{ {table}, label_column = "findings", task = "multilabel" }}
        datasets.depth = {{ {table}, label_column = "depth", task = "regression", covariates = ["age"] }}
        datasets.event = {{ {table}, label_column = "event", task = "survival", time_column = "years" }}
        encoders.tiny = {{ architecture = "{CNN}", weights = "{generated(CNN, planted)[0].path}" }}
        sweep = {{ encoders = ["tiny"], seeds = [0], recipe = "strong" }}
        images.size = 224
        report.resamples = 100
    """)
    uwfmil("sweep", "study.toml", "--out=out", "--cache", planted / "out/cache", "--device=cpu", "--no-report")

    for data in PlannedSweep.open(Path("out").absolute()).collect().datasets:
        examples, rings = evidence_section(data, Report(maps=2))
        assert "summed over 2 tested" in rings.caption
        for illustration in (examples, *gallery_section(data, Report())):
            assert not any("no map" in text for text in texts(illustration.draw()))


@pytest.mark.parametrize(
    ("swept_in", "is_fast", "dtype"),
    [("bf16", True, torch.bfloat16), ("bf16", False, torch.float32), ("fp32", True, torch.float32)],
)
def test_maps_keep_the_sweeps_bf16_only_on_a_cpu_that_is_fast_at_it(out, swept_in, is_fast, dtype, monkeypatch):
    monkeypatch.setattr(report_maps, "has_fast_bf16", lambda _: is_fast)
    arm = results(out).arms[0]
    card = read_card(out / arm.runs[0].model)
    assert report_maps._load_encoder(arm.weights, card.encoder.sha256, swept_in, card.method.encoder_use).dtype == dtype
