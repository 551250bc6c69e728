"""Could a score come from something other than the retina? Flags are prompts to look, not verdicts."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from uwfmil.core.messages import interval_text, metric_title
from uwfmil.report.attention import attended
from uwfmil.report.collected import ArmResults, Data
from uwfmil.report.grid import Grid
from uwfmil.stats.bootstrap import MIN_GROUPS, Estimate, Tested, mean_of_runs
from uwfmil.stats.metrics import Scored
from uwfmil.targets.multiclass import Multiclass

NON_RETINAL = 0.9  # a tile at least this black
# A flag needs the whole interval past these, since a report makes many such checks.
GEOMETRY_AUROC = 0.55
EXCESS_ATTENTION = 0.10


class Flag(NamedTuple):
    text: str


def audit_shortcuts(data: Data) -> Iterator[Grid | Flag]:
    value, low, high, _ = geometry_score(data)
    if flagged := low > GEOMETRY_AUROC:
        warning = "A head can score that well without looking at the retina."
        yield Flag(f"Image size and black area alone predict the label (AUROC {value:.2f}). {warning}")
    rows = [["Image size and black area", f"{value:.3f}", interval_text(low, high), "yes" if flagged else "no"]]
    header = ["Predictor", "AUROC", "95% interval", "Flagged"]
    caption = "A random forest on each image's width, height and share of black, on the same splits. Chance is 0.5."
    yield Grid("shortcut-geometry", "Without the retina", header, rows, caption)
    rows = []
    for arm in (arm for arm in data.arms if arm.has_attention):
        share, (excess, low, high, _) = non_retinal_attention(data, arm)
        if flagged := low > EXCESS_ATTENTION:
            given = f"{share + excess:.0%} of its attention"
            yield Flag(f"{arm.label} gives {given} to non-retinal tiles, which are {share:.0%} of the bag.")
        shares = f"{share + excess:.3f}", f"{share:.3f}"
        rows.append([arm.label, *shares, interval_text(low, high), "yes" if flagged else "no"])
    header = ["Encoder", "Share of attention", "Share of the bag", "95% interval of the excess", "Flagged"]
    caption = f"A non-retinal tile is at least {NON_RETINAL:.0%} black. Eyelids, lashes and the rim are not counted."
    yield Grid("shortcut-attention", "Attention outside the retina", header, rows, caption)
    yield subgroup_table(data)


def geometry_score(data: Data) -> Estimate:
    from sklearn.ensemble import RandomForestClassifier

    facts = np.array([[fact.get(name, 1) for name in ("width", "height", "black")] for fact in data.facts])
    x, scores = np.column_stack([facts, facts[:, 0] / facts[:, 1]]), []
    names, groups = data.groups
    for fold in data.audit.folds:
        train, test = fold["train"] + fold["val"], np.array(fold["test"])
        forest = RandomForestClassifier(50, min_samples_leaf=max(3, len(train) // 100), random_state=0)
        forest.fit(x[train], groups[train])
        probabilities = np.zeros((len(test), len(names)))
        probabilities[:, forest.classes_] = forest.predict_proba(x[test])
        tested = Tested(test, Scored(groups[test], probabilities.argmax(axis=1), probabilities))
        scores.append(data.resampler.scores(Multiclass(names).scores, tested)["auroc"])
    return data.resampler.interval(mean_of_runs(scores))


def non_retinal_attention(data: Data, arm: ArmResults) -> tuple[float, Estimate]:
    """Such tiles' share of the bag, and how much more than that share of the attention they get."""
    shares, excesses = [], []
    for run in arm.runs:
        bags = attended(run)
        share = np.array([(bag.black >= NON_RETINAL).mean() for bag in bags])
        given = np.array([bag.weights[bag.black >= NON_RETINAL].sum() for bag in bags])
        shares.append(share.mean())
        excesses.append(data.resampler.means(run.tested.rows, given - share))
    return float(np.mean(shares)), data.resampler.interval(mean_of_runs(excesses))


def subgroup_table(data: Data) -> Grid:
    samples, rows = data.cohort.samples, []
    tested = sorted({row for fold in data.audit.folds for row in fold["test"]})
    for column in dict.fromkeys(name for row in tested for name in samples[row].columns):
        members: dict[str, list[int]] = {}
        for row in tested:
            members.setdefault(samples[row].columns.get(column) or "(empty)", []).append(row)
        # A value that only a few patients share could identify them, and says nothing about the model.
        shown = {v: m for v, m in sorted(members.items()) if len({data.audit.groups[row] for row in m}) >= MIN_GROUPS}
        for arm in data.finished:
            for value, chosen in shown.items():
                score = _subgroup_score(data, arm, chosen)
                text = "undefined" if np.isnan(score.value) else f"{score.value:.3f}"
                rows.append([arm.label, column, value, f"{len(chosen):,}", text, interval_text(score.low, score.high)])
    header = ["Encoder", "Column", "Value", "Images", metric_title(data.primary), "95% interval"]
    caption = (
        f"Each seed's folds are pooled. Values shared by fewer than {MIN_GROUPS} patients are left out; "
        "one class alone is undefined."
    )
    return Grid("subgroups", "Scores by subgroup", header, rows, caption, labels=3)


def _subgroup_score(data: Data, arm: ArmResults, chosen: list[int]) -> Estimate:
    scores = []
    for seed in sorted({run.seed for run in arm.runs}):
        parts = [(run.tested.rows, *run.tested.scored) for run in arm.runs if run.seed == seed]
        rows, *scored = (np.concatenate(column) for column in zip(*parts, strict=True))
        if (kept := np.isin(rows, chosen)).any():
            pooled = Tested(rows[kept], Scored(*(column[kept] for column in scored)))
            scores.append(data.resampled(pooled)[data.primary])
    return data.resampler.interval(mean_of_runs(scores)) if scores else Estimate(np.nan, np.nan, np.nan)
