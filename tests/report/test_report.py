"""Every experiment of the paper at a small scale, and the report that it gives."""

import html
import re
import tomllib
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
import torch
from in_process import module_without_workers  # noqa: F401
from PIL import Image, ImageDraw
from safetensors.torch import save_file
from support import CLASSES, ROOT, SMALL, uwfmil
from timm.models.vision_transformer import VisionTransformer

from uwfmil import load_results
from uwfmil.cohort.settings import Dataset
from uwfmil.cohort.synthetic import draw_eye
from uwfmil.core.spreadsheet import read_csv, write_csv
from uwfmil.method import RECIPES, Method
from uwfmil.report.drawing import legends
from uwfmil.report.results.collected import ArmResults
from uwfmil.report.results.comparisons import compare
from uwfmil.report.sections import paper
from uwfmil.report.sections import scores as tables
from uwfmil.report.sections.participants import participant_tables
from uwfmil.report.tables.text_table import TextTable
from uwfmil.workflows.sweep.definition import resolve_study
from uwfmil.workflows.sweep.steps.merge import PlannedSweep

NASTY = ["=1+1", "<script>alert(1)</script>", "$\\frac$ 50%_", "a|b"]


def variants_of(name, **changes):
    """A shipped study's variants as --set flags, on whatever data and encoder the test has."""
    flags = []
    for variant, settings in tomllib.loads((ROOT / "launch" / name).read_text())["variants"].items():
        for section, values in settings.items():
            if isinstance(values, dict):
                flags += [f"variants.{variant}.{section}.{key}={str(value).lower()}" for key, value in values.items()]
    flags += [f"{key}={value}" for key, value in changes.items()]
    return [part for flag in flags for part in ("--set", flag)]


def test_the_papers_experiments_with_awkward_names(own_cohort, encoder):
    rows = [{**row, "label": NASTY[CLASSES[1].split(",").index(row["label"])]} for row in read_csv(own_cohort)]
    own_cohort.write_text("image,label,patient,eye\n" + "".join(",".join(row.values()) + "\n" for row in rows))
    data = ("--data", own_cohort, "--classes", ",".join(NASTY), "--encoder", encoder, "--seeds=2", "--folds=2")
    uwfmil("sweep", *data, *SMALL, *variants_of("paper.toml"), "--set=head.epochs=2", "--out", "out")

    results, page = load_results("out"), Path("out/report.html").read_text()
    by_variant = {name: rows[f"p_{NASTY[0]}"].tolist() for name, rows in results.predictions.groupby("variant")}
    assert by_variant["mean-token"] == by_variant["default"]  # an MAE's usual pooling
    assert len({tuple(values) for values in by_variant.values()}) == 7
    assert len(list(Path("out/cache/features").iterdir())) == 3  # tiles, whole images, and the last block's input
    assert len(results.comparisons) == 7
    ranked = results.comparisons.sort_values("p")
    assert ranked.p_holm.tolist() == pytest.approx((ranked.p * [7, 6, 5, 4, 3, 2, 1]).cummax().clip(upper=1).tolist())

    assert "Not drawn" not in page
    assert not re.search(r"<script|(src|href)=\"(?!data:|#)", page)
    assert all(html.escape(name) in page for name in NASTY)
    assert "synthetic-0" not in page
    assert "for at most 2 epochs" in page
    assert ",'=1+1," in Path("out/predictions.csv").read_text()
    figures = {
        "scores",
        "confusion",
        "curves",
        "roc",
        "umap",
        "learning",
        "attention-min-max",
        "attention-fixed",
        "attention-spread",
        "decision-curve",
        "evidence",
        "mistakes",
        "always-wrong",
    }
    assert {path.name for path in Path("out/figures").glob("labels-*")} == {
        f"labels-{n}.{k}" for n in figures for k in ("png", "pdf")
    }
    assert [row["Frozen"] for row in read_csv(Path("out/tables/labels-fine-tuning.csv"))] == [
        read_csv(Path("out/tables/labels-encoders.csv"))[0]["QWK"]
    ]
    default, *others = read_csv(Path("out/tables/labels-variants.csv"))
    assert ([default], len(others)) == (read_csv(Path("out/tables/labels-encoders.csv")), 7)
    assert {row["Value"] for row in read_csv(Path("out/tables/labels-subgroups.csv"))} == {"L", "R"}
    weights = [float(row["weight"]) for row in read_csv(next(Path("out/attention").glob("*default.csv")))]
    assert np.reshape(weights, (64, 4)).sum(axis=1) == pytest.approx(1, abs=1e-5)

    for image in own_cohort.parent.glob("images/*"):
        image.unlink()
    uwfmil("report", "out")
    page = Path("out/report.html").read_text()
    assert page.count("Not drawn. A file that it needs could not be read") == 5
    assert page.count("<img") == 8
    assert "synthetic-0" not in page


def test_the_settings_past_the_paper_all_run_and_change_the_result(cohort):
    """On bags of nine tiles whose corners are frame, so that each pooling and each choice of tiles can differ."""
    torch.manual_seed(0)
    in_colour = VisionTransformer(patch_size=56, embed_dim=64, depth=4, num_heads=1, num_classes=0)
    save_file(in_colour.state_dict(), "vit.safetensors")
    shipped = [flag for name in ("heads", "input", "resolution") for flag in variants_of(f"{name}.toml")]
    smaller = ("images.size=90", "tiles.size=32", "tiles.cover=false", "variants.size-2048.images.size=120")
    smaller += ("variants.tiles-448.tiles.size=64", "variants.native.tiles.size=150")
    smaller += ("variants.half-overlap.tiles.overlap=0.3", "variants.no-background.tiles.max_black=0.4")
    data = ("--data", cohort, *CLASSES, "--encoder=vit", "--seeds=1", "--folds=2")
    Path("s.toml").write_text(
        '[encoders.vit]\nweights = "vit.safetensors"\nheads = 1\nmean = [0.4, 0.4, 0.4]\nstd = [0.2, 0.2, 0.2]\n'
    )
    uwfmil("sweep", "s.toml", *data, *SMALL, *shipped, *(f"--set={change}" for change in smaller), "--no-report")
    found = {tuple(rows.p_none) for _, rows in load_results("runs/sweep").predictions.groupby("variant")}
    assert len(found) == 23


def test_comparisons_are_adjusted_together(monkeypatch):
    arms = [SimpleNamespace(encoder=name, variant="default") for name in "abc"]
    p_values = iter([0.02, 0.01, 0.2])
    monkeypatch.setattr("uwfmil.report.results.comparisons._difference", lambda *_: {"p": next(p_values)})
    rows = compare(SimpleNamespace(contenders=arms))
    assert [row["p_holm"] for row in rows] == pytest.approx([0.04, 0.03, 0.2])
    assert [row["distinguishable"] for row in rows] == ["yes", "yes", "no"]


def planted(folder, count, draw):
    Path(folder).mkdir()
    for number in range(count):
        draw(number, number % 2).save(f"{folder}/{number}.png", compress_level=1)
    rows = [{"image": f"{number}.png", "label": number % 2} for number in range(count)]
    write_csv(Path(folder, "labels.csv"), ["image", "label"], rows)
    return f"{folder}/labels.csv"


def audited(table, encoder, *more):
    """Nine tiles a bag, and enough validation images that the first epoch is not the best by luck."""
    changes = (
        "images.size=616",
        "head.epochs=60",
        "head.patience=60",
        "head.position=0",
        "datasets.labels.validation=0.4",
    )
    flags = [part for change in (*changes, *more) for part in ("--set", change)]
    uwfmil("sweep", "--data", table, "--encoder", encoder, *SMALL, *flags, "--seeds=1", "--folds=2", "--out", "out")
    return Path("out/report.html").read_text()


def test_attention_peaks_on_a_planted_lesion_of_a_wide_image_and_nothing_is_flagged(hub, without_rendering):
    rng = np.random.default_rng(0)
    places = rng.permutation(np.repeat([(0.2, 0.5), (0.8, 0.5), (0.5, 0.25), (0.5, 0.75)], 24, axis=0))

    def draw(number, ill):
        spots = places[number] + rng.uniform(-0.05, 0.05, (10 * ill, 2))
        return draw_eye(number, [(x, y, 0.008) for x, y in spots], (700, 420))

    table = planted("clean", len(places), draw)
    page = audited(table, hub("timm:resnet18.a1_in1k").name)
    assert "Possible shortcut" not in page
    assert "UMAP needs at least" in page
    ill = range(1, 41, 2)
    uwfmil("predict", "out", *(f"clean/{number}.png" for number in ill), "--out", "p.csv", "--heatmaps", "maps")
    hits = []
    for number in ill:
        picture = np.asarray(Image.open(next(Path("maps").glob(f"clean_{number}-*.png")))).astype(int)
        assert picture.shape == (461 + legends.LEGEND_HEIGHT, 2 * 768, 3)
        yellow = (picture[..., 0] - picture[..., 2])[:461, :768]  # of the min-max view; the grey image cancels
        y, x = np.argwhere(yellow >= yellow.max() - 1).mean(axis=0) / yellow.shape
        hits.append(np.abs(places[number] - (x, y)).max() < 0.12)
    assert np.mean(hits) >= 0.9


def test_planted_shortcuts_are_flagged(hub, without_rendering):
    def marked(number, ill):
        """The classes come from two devices, which differ in image size and in the stamp in one corner."""
        image = Image.new("RGB", (616, 616))
        image.paste(draw_eye(number, size=(340, 340)), (138, 138))
        ImageDraw.Draw(image).text((20 + number % 7, 540), "# # #" if ill else "o o o", "white", font_size=44)
        return image.resize((700 + 20 * ill, 700))

    # The task is solved in one epoch, and only on standardised features does attention move that fast.
    page = audited(planted("biased", 96, marked), hub("timm:resnet18.a1_in1k").name, "head.standardise=true")
    assert "Image size and black area alone predict the label (AUROC 1.00)" in page
    (row,) = read_csv(Path("out/tables/labels-shortcut-attention.csv"))
    tiles = pd.read_csv(next(Path("out/attention").glob("*.csv")))
    in_corners = tiles.query("x != 196 and y != 196").weight.sum() / 96
    assert in_corners <= float(row["Share of attention"]) + 1e-3 and in_corners > float(row["Share of the bag"]) + 0.1
    assert "of its attention to non-retinal tiles" in page


def test_text_stays_text_in_latex_and_markdown():
    grid = TextTable("g", "G", ["a", "b"], [["[x] 5%_\\input{y}", "1 ± 2"], ["<b>|*", "3"]], bold={(0, 1)})
    assert r"{[}x{]} 5\%\_\textbackslash{}input\{y\} & \textbf{1 $\pm$ 2} \\" in grid.latex()
    assert r"| \<b\>\|\* | 3 |" in grid.markdown()


def test_training_on_one_data_set_and_testing_on_another(cohort, encoder):
    other = planted("other", 6, lambda n, _: draw_eye(500 + n, size=(420, 336)))
    grades = 'map = { none = "0", mild = "0", moderate = "1", severe = "1" }'
    Path("s.toml").write_text(
        f'[datasets.here]\nsource = "{cohort}"\n{grades}\nencoders = []\n'
        f'[datasets.there]\nsource = "{other}"\nencoders = []\n'
        '[datasets.across]\ntrain_on = "here"\ntest_on = "there"'
    )
    uwfmil("sweep", "s.toml", "--encoder", encoder, *SMALL, "--seeds=1", "--no-report")
    splits = load_results("runs/sweep").splits
    assert sorted(splits.query("split == 'test'").image) == [f"{n}.png" for n in range(6)]
    assert splits.query("split != 'test'").image.str.startswith("images/").sum() == 32

    (data,) = PlannedSweep.open(Path("runs/sweep")).collect().datasets
    assert paper.reported(data, data.arms[0]) == ""  # not a preset, so the paper has no figure for it
    data.cohort.examples[:] = [s._replace(patient="") if s.split == "test" else s for s in data.cohort.examples]
    assert (data.unit, data.leaving_out) == ("images", "leaving out one patient at a time")
    flow, split, *_ = participant_tables(data)
    assert {row[2] for row in flow.rows} == {"not known"}
    assert [row[2] for row in split.rows][2] == "not known" and sum(int(row[2]) for row in split.rows[:2]) == 16


def test_the_papers_study_and_its_figures(encoder):
    Path("paper.toml").write_text(
        (ROOT / "launch" / "paper.toml").read_text().replace("../runs/pretrain", str(encoder))
    )
    definition = resolve_study(Path("paper.toml"), {}, {})
    runs = {name: sum(len(arm.seeds) for arm in definition.arms if arm.dataset == name) for name in definition.datasets}
    assert runs == {"mmrdr": 18 + 4 + 4 + 15, "deepdrid": 18, "tumour": 6}
    found = {}
    for arm in definition.arms:
        data = SimpleNamespace(cohort=SimpleNamespace(spec=Dataset(source="", preset=arm.dataset)))
        shown = ArmResults(arm.encoder, arm.variant, arm.method, definition.encoders[arm.encoder], False, 0, [])
        found[arm.dataset, arm.encoder, arm.variant] = paper.reported(data, shown)
    assert all(found.values())
    shown = ArmResults("vit-b-dinov3", "default", Method(), definition.encoders["vit-b-dinov3"], True, 0, [])
    for changes in ({"map": {"1": "0"}}, {"targets": ["age"]}, {"task": "multiclass"}, {"drop": ["4"]}):
        data = SimpleNamespace(cohort=SimpleNamespace(spec=Dataset(source="", preset="mmrdr", **changes)))
        assert paper.reported(data, shown) == ""
    dinov3 = {
        variant: text[:6]
        for (dataset, name, variant), text in found.items()
        if (dataset, name) == ("mmrdr", "vit-b-dinov3")
    }
    assert list(dinov3.values()) == ["0.8629", "0.7999", "0.8358", "0.7895", "0.8621", "0.8633", "0.8729", "0.8947"]


def test_fine_tuning_is_set_beside_the_same_head_frozen(monkeypatch):
    def arm(variant, score, **settings):
        kind = {"is_selected": False, "uses_images": True, "is_joint": False}
        return SimpleNamespace(encoder="e", label=variant, method=Method(**settings), score=score, **kind)

    monkeypatch.setattr(tables, "summarise", lambda _, arm, __: {"mean": arm.score})
    monkeypatch.setattr(tables, "_cell", lambda _, row: str(row["mean"]))
    arms = [arm("strong", 0.9, **RECIPES["strong"]), arm("tuned", 0.8, finetune={"blocks": 1})]
    data = SimpleNamespace(contenders=arms, primary="qwk", cohort=SimpleNamespace(unit="image"))
    assert not tables._tuning_table(data).rows
    data.contenders.append(arm("paper", 0.7))
    assert tables._tuning_table(data).rows == [["tuned", "0.7", "0.8", "+0.100"]]


def test_a_test_cohorts_patients_in_the_pretraining_shards_are_reported(cohort, shards):
    uwfmil("pretrain", "--shards", shards, "--model=tiny", "--epochs=1", "--set=crops=1", "--device=cpu", "--out=mae")
    here, there = (
        planted(name, 10, lambda n, _, s=seed: draw_eye(s + n, size=(420, 336)))
        for name, seed in (("a", 500), ("b", 600))
    )
    rows = [row | {"patient": f"synthetic-{5 * number:03}"} for number, row in enumerate(read_csv(Path(there)))]
    write_csv(Path(there), list(rows[0]), rows)
    Path("s.toml").write_text(
        f'[datasets.a]\nsource = "{here}"\nencoders = []\n[datasets.b]\nsource = "{there}"\nencoders = []\n'
        '[datasets.across]\ntrain_on = "a"\ntest_on = "b"'
    )
    said = uwfmil("sweep", "s.toml", "--encoder=mae", *SMALL, "--seeds=1", "--no-report").err
    assert "patient or eye of 4 of these images" in said and "Test images among them: 4." in said
