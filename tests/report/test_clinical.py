"""From a sweep to a paper's tables: clinical figures, a grid, learning curves, Methods."""

import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from in_process import module_without_workers  # noqa: F401
from PIL import Image
from sklearn import metrics as reference
from support import CLASSES, SMALL, stamps, uwfmil, write_cohort

from uwfmil import load_results
from uwfmil.cohort.synthetic import GRADES
from uwfmil.core.spreadsheet import read_csv, write_csv
from uwfmil.report.sections.shortcuts import colour_score
from uwfmil.workflows.sweep.steps.merge import PlannedSweep

pytestmark = [pytest.mark.xdist_group("clinical"), pytest.mark.slow]
STUDY = """
[datasets.d]
source = "t.csv"
classes = ["none", "mild", "moderate", "severe"]
by = ["age", "site"]
folds = 2
validation = 0.4
[sweep]
seeds = [0, 1]
recipe = "strong"
label_fractions = [0.5, 1]
[grid]
recipe = ["paper"]
head.learning_rate = [0.01, 1e-5]
[clinical]
referable = "moderate"
sensitivity = 0.9
"""
FAST, SLOW = "recipe=paper,learning_rate=0.01", "recipe=paper,learning_rate=1e-05"


@pytest.fixture(scope="module")
def study(tmp_path_factory, encoder):
    """48 patients, some with a wrong grade, so that no figure is perfect."""
    rows = read_csv(write_cohort(folder := tmp_path_factory.mktemp("clinical"), 48, size=(420, 336)))
    for n, row in enumerate(rows):
        row |= {
            "age": 30 + n // 2,
            "site": "A" if n % 3 else "a",
            "label": GRADES[n // 7 % 4] if n % 7 == 0 else row["label"],
        }
    rows[0]["age"] = ""
    rows += [
        {"image": f"gone{n}.jpg", "label": "mild", "patient": who} for n, who in enumerate(["new", rows[0]["patient"]])
    ]
    write_csv(folder / "t.csv", list(rows[0]), rows)
    (folder / "s.toml").write_text(STUDY)
    flags = folder / "s.toml", "--encoder", encoder, *SMALL, "--allow=missing", "--cache", folder / "cache"
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("uwfmil.report.drawing.plots.FEWEST_UMAP_POINTS", 10**6)
        ran = uwfmil("sweep", *flags, "--out", folder / "out")
    return folder, flags, ran


def table(folder, name, **wanted):
    frame = pd.read_csv(folder / "out" / f"{name}.csv")
    if "image" in frame:
        frame = frame.merge(pd.read_csv(folder / "t.csv").drop(columns="label"), on="image")
    if "p_severe" in frame:
        frame = frame.assign(positive=frame.label.isin(GRADES[2:]), score=frame.p_moderate + frame.p_severe)
    for column, value in {"label_fraction": 1, **wanted}.items():
        frame = frame[frame[column] == value]
    return frame


@pytest.mark.parametrize(
    ("level", "unit"), [("image", ["image"]), ("eye", ["patient", "eye"]), ("patient", ["patient"])]
)
@pytest.mark.parametrize("variant", ["strong", "selected"])
def test_each_figure_is_scikit_learns_at_the_thresholds_from_validation(study, level, unit, variant):
    folder, keys = study[0], ["seed", "fold"]
    cuts = table(folder, "thresholds", variant=variant, level=level)[[*keys, "threshold"]]

    def cases(name, query="score >= 0"):
        worst = table(folder, name, variant=variant).query(query).groupby(keys + unit)[["positive", "score"]].max()
        return worst.reset_index().merge(cuts).eval("said = score >= threshold")

    assert all(run.said[run.positive].mean() >= 0.9 for _, run in cases("validation").groupby(keys))
    for group, query in {"all": "score >= 0", "age: 62 and over": "age >= 62", "site: A": "score >= 0"}.items():
        expected = [
            {
                "sensitivity": reference.recall_score(own.positive, own.said),
                "specificity": reference.recall_score(own.positive, own.said, pos_label=False),
                "ppv": reference.precision_score(own.positive, own.said),
                "npv": reference.precision_score(own.positive, own.said, pos_label=False, zero_division=np.nan),
                "brier": reference.brier_score_loss(own.positive, own.score.clip(upper=1)),
                "auroc": reference.roc_auc_score(own.positive, own.score.clip(upper=1)),
                "tp": (own.positive & own.said).sum(),
                "fp": (~own.positive & own.said).sum(),
                "fn": (own.positive & ~own.said).sum(),
                "tn": (~own.positive & ~own.said).sum(),
            }
            for _, own in cases("predictions", query).groupby("seed")
        ]
        ours = table(folder, "clinical", variant=variant, level=level, group=group).set_index("metric")
        means = pd.DataFrame(expected).mean()
        assert ours.value[means.index].tolist() == pytest.approx(means.tolist(), nan_ok=True)
        assert (ours.low < ours.high)[["sensitivity", "specificity"]].all()


def test_selected_is_the_best_on_validation_and_predicts(study):
    folder, keys = study[0], ["seed", "fold"]
    results = table(folder, "results").set_index(keys)
    for run, rows in table(folder, "validation", variant=FAST).groupby(keys):
        score = reference.cohen_kappa_score(rows.label, rows.predicted, labels=list(GRADES), weights="quadratic")
        assert results[results.variant == FAST].val_score[run] == pytest.approx(score)
    best = results[results.variant.isin([FAST, SLOW])].reset_index()
    best = best.loc[best.groupby(keys).val_score.idxmax()]
    selected = results[results.variant == "selected"]
    assert (selected.chosen.tolist(), selected.model.tolist()) == (best.variant.tolist(), best.model.tolist())
    assert set(load_results(folder / "out").comparisons[["variant_a", "variant_b"]].iloc[0]) == {"strong", "selected"}
    for variant, count in {"selected": 4, "strong": 4}.items():
        image = next(folder.glob("images/*"))
        assert f"by {count} models" in uwfmil("predict", folder / "out", image, "--variant", variant, "--out=p.csv").err


def test_identical_seeds_count_once_and_fractions_share_their_test_sets(study):
    folder = study[0]
    summary, runs = table(folder, "summary", variant="strong", metric="qwk"), table(folder, "results", variant="strong")
    assert (len(runs), summary.n.item(), summary.planned.item()) == (4, 2, 2)
    assert summary["std"].item() == pytest.approx(runs.qwk[runs.seed == 0].std())
    assert table(folder, "summary", variant="strong", metric="qwk", label_fraction=0.5).n.item() == 4
    half, whole = (table(folder, "predictions", variant="strong", label_fraction=each) for each in (0.5, 1))
    assert half.image.tolist() == whole.image.tolist() and half.score.tolist() != whole.score.tolist()
    run = {"seed": 1, "fold": 0, "label_fraction": 0.5}
    assert set(table(folder, "subsets", **run).image) == set(table(folder, "validation", variant="strong", **run).image)


def test_the_report_is_one_to_submit_from(study):
    folder, _, ran = study
    page, tables = (folder / "out/report.html").read_text(), folder / "out/tables"
    strong, selected = (folder / "out/tables/d-methods.txt").read_text().split("\n\n")[1:3]
    assert "Ridge regression" in strong and "Adam" not in strong and "count once" in strong
    assert "Adam" in selected and "Ridge" not in selected and "best validation QWK" in selected
    assert [list(row.values())[1:] for row in read_csv(tables / "d-counts.csv")] == [
        ["98", "49"],
        ["2", "1"],
        ["96", "48"],
    ]
    assert read_csv(tables / "d-missing.csv")[1] == {"Column": "age", "Images with none": "1 (1%)"}
    (headline,) = read_csv(tables / "d-encoders.csv")
    assert "Recall" not in headline and "Class-weighted recall" in headline
    everyone = next(row for row in read_csv(tables / "d-subgroups.csv") if row["Column"] == "site")
    tested = table(folder, "predictions", variant="strong", seed=0)
    pooled = reference.cohen_kappa_score(tested.label, tested.predicted, labels=list(GRADES), weights="quadratic")
    assert (everyone["Images"], everyone["QWK"], everyone["All images"]) == ("96", f"{pooled:.3f}", f"{pooled:.3f}")
    assert all(
        (folder / f"out/figures/d-{name}.pdf").exists() for name in ("evidence", "decision-curve", "label-fractions")
    )
    assert "too small to hold a sensitivity of 0.9" in page and "too small to hold" in ran.err
    assert "TRIPOD+AI" in page and "synthetic-0" not in page and "Report on d: scores." in ran.err


def test_whoever_screens_is_shown_the_questions_own_auroc(study):
    folder, _, ran = study
    figures = table(folder, "clinical", level="image", group="all", metric="auroc").set_index("variant")
    cells = {name: f"{row.value:.3f} ({row.low:.3f} to {row.high:.3f})" for name, row in figures.iterrows()}
    assert cells["strong"] in ran.out
    assert read_csv(folder / "out/tables/d-clinical.csv")[0]["AUROC"] == cells["strong"]
    page = (folder / "out/report.html").read_text()
    assert any(f"has an AUROC of {cell}" in page for cell in cells.values())
    assert (folder / "out/figures/d-roc.pdf").exists()


def test_another_target_trains_nothing_again(study):
    folder, flags, _ = study
    before = stamps(shutil.copytree(folder / "out", "out"))
    ran = uwfmil("sweep", *flags, "--specificity=0.7", "--referable=mild", "--no-report", "--out=out")
    assert stamps(Path("out")) == before and " 1 of " in ran.err and "mild or above" in ran.out


def test_the_test_labels_change_no_prediction_threshold_or_choice(study):
    folder, flags, _ = study
    rows, found = read_csv(folder / "t.csv")[:96], []
    for shift in (0, 1):
        for n, row in enumerate(rows):
            row["split"] = "test" if n >= 64 else "train"
            row["label"] = GRADES[(GRADES.index(row["label"]) + shift * (n >= 64)) % 4]
        write_csv(folder / "given.csv", list(rows[0]), rows)
        changes = f"--set=datasets.d.source={folder / 'given.csv'}", "--seeds=1", "--no-report"
        uwfmil("sweep", *flags, *changes, "--out", f"out{shift}")
        results = load_results(f"out{shift}")
        tables = [Path(f"out{shift}/{name}.csv").read_text() for name in ("validation", "thresholds", "subsets")]
        found.append([*tables, results.predictions.drop(columns="label").to_csv(), results.runs.chosen.tolist()])
        found[-1].append(results.runs.qwk.tolist())
    assert found[0][:-1] == found[1][:-1] and found[0][-1] != found[1][-1]


def test_a_tint_is_flagged(own_cohort, encoder, without_umap):
    rows = [{**row, "label": n // 2 % 3 // 2} for n, row in enumerate(read_csv(own_cohort))]
    write_csv(own_cohort, list(rows[0]), rows)
    flags = "--data", own_cohort, "--encoder", encoder, *SMALL, "--recipe=strong", "--seeds=1", "--folds=2"
    uwfmil("sweep", *flags, "--no-report")
    assert colour_score(PlannedSweep.open(Path("runs/sweep")).collect().datasets[0]).low < 0.7
    for path in (own_cohort.parent / row["image"] for row in rows if row["label"]):
        Image.fromarray(np.asarray(Image.open(path))[..., [0, 1, 1]]).save(path)
    uwfmil("report", "runs/sweep")
    assert "An image has been replaced" in Path("runs/sweep/report.html").read_text()
    uwfmil("sweep", *flags)
    assert "Colour histograms alone predict the label (AUROC 1.00)" in Path("runs/sweep/report.html").read_text()


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--sensitivity=0.9"], "name a grade with --referable"),
        (["--referable=moderat"], "did you mean moderate"),
        (["--referable=none"], "not a grade above the lowest"),
        (["--referable=mild", "--sensitivity=90"], "less than 1"),
        (["--sensitivity=0.9", "--specificity=0.9"], "not both"),
        (["--set=grid.head.epoch=[1,2]"], "did you mean epochs"),
        (["--set=grid.head.epochs=3"], "not a list"),
        (["--set=grid.sweep.seeds=[1]"], "cannot vary"),
        ([f"--set=grid.head.{name}={[*range(1, 40)]}" for name in ("width", "epochs")], "over the limit"),
        (["--set=sweep.label_fractions=[10,100]"], "less than or equal to 1"),
        (["--set=clinical.bins.age=[50]"], "add it with --by"),
    ],
)
def test_refusals(cohort, encoder, flags, message):
    assert message in uwfmil("sweep", "--data", cohort, *CLASSES, "--encoder", encoder, *flags, expect=2).err
