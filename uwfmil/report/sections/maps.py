"""The sections with evidence maps: the gallery of mistakes, and a few other examples with the evidence by ring."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import partial
from itertools import pairwise

import numpy as np
from matplotlib.figure import Figure

from uwfmil.core.messages import counted, interval_text
from uwfmil.report.drawing.gallery import IN_A_ROW, Exhibit, gallery, label_caption
from uwfmil.report.drawing.heatmaps import unchanged_path
from uwfmil.report.results.collected import ArmResults, TargetResults
from uwfmil.report.results.maps import RING_EDGES, evidence_by_ring, mapped_arms, maps_of, sample_rows
from uwfmil.report.results.mistakes import mistakes_by_kind, ranking, wrong_in_every_arm
from uwfmil.report.sections.items import Illustration, Item
from uwfmil.report.settings import Report
from uwfmil.report.tables.text_table import TextTable
from uwfmil.stats.bootstrap import Estimate

WHAT_MAPS_ARE = (
    "A map shows which parts of the retina raise or lower the model's score, against an average image's, on one "
    "scale for all images. Each comes from a model that did not train on that patient. "
    "It is not a segmentation of lesions."
)
MAX_ARMS = 4  # each has its encoder loaded and run
MAX_ROWS = 6

GalleryRows = Mapping[str, tuple[ArmResults, Sequence[int]]]  # by title: whose maps, and of which examples


def evidence_section(data: TargetResults, settings: Report) -> Iterator[Item]:
    arms = mapped_arms(data)
    if not arms or not settings.maps:
        return
    shown = _shareable(data, sample_rows(data, arms[0]))
    if settings.images and shown:
        caption = f"Tested {data.cohort.unit}s of several classes, drawn at random.{_which_image(data)}"
        if len(arms) > MAX_ARMS:
            caption += f" {MAX_ARMS} of {len(arms)} are shown; `uwfmil predict --heatmaps` draws any of them."
        rows = {arm.label: (arm, shown) for arm in arms[:MAX_ARMS]}
        yield Illustration("evidence", "Evidence maps", caption, partial(_draw, data, rows))
    yield _rings_table(data, arms[0], settings.maps)


def gallery_section(data: TargetResults, settings: Report) -> Iterator[Illustration]:
    arms = mapped_arms(data)
    if not arms or not settings.images:
        return
    leader = arms[0]
    note = f"The maps are those of {leader.label}.{_which_image(data)} Images with text burned in are left out."

    by_kind = {kind: ranked.rows for kind, ranked in mistakes_by_kind(data, leader).items()}
    shown = {kind: _shareable(data, rows) for kind, rows in by_kind.items()}
    commonest = sorted(filter(shown.get, shown), key=lambda kind: -len(by_kind[kind]))[:MAX_ROWS]
    rows = {f"{kind} ({len(by_kind[kind]):,})": (leader, shown[kind]) for kind in shown if kind in commonest}
    if rows:
        caption = f"The most confident first. A map that points at a lesion suggests a wrong label. {note}"
        yield Illustration("mistakes", "The most confident mistakes of each kind", caption, partial(_draw, data, rows))

    always_wrong = wrong_in_every_arm(data, arms)
    if len(arms) > 1 and _shareable(data, always_wrong):
        rows = {f"wrong in all {len(arms)} ({len(always_wrong):,})": (leader, _shareable(data, always_wrong))}
        caption = f"Those that every encoder and variant gets wrong, the most confident first. {note}"
        yield Illustration("always-wrong", "Wrong for every encoder", caption, partial(_draw, data, rows))


def _shareable(data: TargetResults, rows: Iterable[int]) -> list[int]:
    """The first that fill a row of a gallery, of those with no text burned into any of their images."""
    clean = [row for row in rows if not any(image.facts.get("burned_in") for image in data.images[row])]
    return clean[:IN_A_ROW]


def _which_image(data: TargetResults) -> str:
    if data.cohort.unit == "image":
        return ""
    return f" Of each {data.cohort.unit}'s images, the one with the strongest evidence is shown."


def _draw(data: TargetResults, rows: GalleryRows) -> Figure:
    exhibits = {title: [_exhibit(data, arm, row) for row in shown] for title, (arm, shown) in rows.items()}
    first_arm, _ = next(iter(rows.values()))
    return gallery(exhibits, first_arm.method.images, data.cohort.target.evidence_for)


def _exhibit(data: TargetResults, arm: ArmResults, row: int) -> Exhibit:
    ranked = ranking(data, arm)
    predictions = dict(zip(ranked.rows.tolist(), ranked.scored.predicted.tolist(), strict=True))
    caption = label_caption(data.cohort.target, data.cohort.examples[row].label, predictions.get(row))
    paths = [unchanged_path(image) for image in data.images[row]]
    return Exhibit(paths, caption, partial(maps_of, data, arm, row))


def _rings_table(data: TargetResults, arm: ArmResults, count: int) -> TextTable:
    rings = evidence_by_ring(data, arm, count)
    names = [f"{inner:g} to {outer:g}" for inner, outer in pairwise((0, *RING_EDGES))] + [f"over {RING_EDGES[-1]:g}"]
    rows = [[name, "", "", "", "", ""] for name in names]
    for cells, area, evidence, against in zip(rows, rings.area, rings.evidence, rings.against, strict=False):
        cells[1:] = [f"{area:.3f}", *_share_cells(evidence), *_share_cells(against)]
    caption = (
        f"Where {arm.label} finds evidence for and against {data.cohort.target.evidence_for}, summed over "
        f"{counted(rings.examples, f'tested {data.cohort.unit}')} taken evenly from the classes; report.maps sets how "
        "many. The radius is that of a disc with the retina's area, about its centroid. A ring with more of the "
        "evidence than of the area is one that the model favours. It may still do as well without it, which "
        f"launch/periphery.toml tests. {rings.fault}"
    )
    header = ["Ring, by radius", "Share of the area", "Share of the evidence", "95% interval"]
    header += ["Share of that against", "Its 95% interval"]
    return TextTable("rings", "Evidence by ring", header, rows, caption.strip())


def _share_cells(share: Estimate) -> list[str]:
    if np.isnan(share.value):  # the sample has no evidence that way
        return ["", ""]
    return [f"{share.value:.3f}", interval_text(share.low, share.high)]
