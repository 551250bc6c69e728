"""Evidence maps: the parts add up, they lie where they should, and every kind of encoder has them."""

import numpy as np
import pytest
import torch
from pixel_files import CNN, VIT, generated, tuned_method
from support import noise, target

from uwfmil.encoders.loading import load_encoder
from uwfmil.encoders.tracing import tracers_of
from uwfmil.encoders.weights import join
from uwfmil.imaging.canvas import Canvas
from uwfmil.imaging.evidence import sharpen
from uwfmil.imaging.field import find_field
from uwfmil.imaging.tiles import cut
from uwfmil.method import RECIPES, Method
from uwfmil.mil.examples import Bag
from uwfmil.mil.maps.cells import split_among_cells
from uwfmil.mil.maps.example import Mapper
from uwfmil.mil.maps.tiles import split_among_tiles
from uwfmil.mil.model import MilModel

CPU = torch.device("cpu")
BOTH = f"{CNN}+{VIT}"
GRADED = target("graded", 3)
SMALL = {"images": {"size": 64}, "tiles": {"size": 32, "overlap": 0}}
LINEAR = RECIPES["strong"]["head"]


@pytest.fixture(scope="module")
def weights(tmp_path_factory):
    folder = tmp_path_factory.mktemp("weights")
    alone = {name: generated(name, folder)[0] for name in (CNN, VIT)}
    return alone | {BOTH: join(BOTH, list(alone.values()))}


def canvas_of(pixels):
    return Canvas(pixels, None, {"box": [0, 0, pixels.shape[2], pixels.shape[1]]})


class Case:
    """An untrained model, and a canvas of noise for it."""

    def __init__(self, weights, method):
        torch.manual_seed(0)
        self.method = method
        self.encoder = load_encoder(weights, CPU, "fp32", method.encoder_use)
        self.pixels = noise(method.images.channels, method.images.size, method.images.size)
        tiles, self.layout = cut(self.pixels, method.tiles)
        self.tiles = torch.from_numpy(np.stack(tiles))
        encoded = self.encoder(self.tiles)
        width = encoded[method.frozen_kind(self.encoder.pooling)].shape[-1]
        self.model = MilModel.untrained(method, GRADED, width, self.encoder, CPU)
        torch.nn.init.normal_(self.model.head.classifier.weight, std=0.05)  # a tuned model's start at zero
        self.bag = Bag(encoded[method.bag_kind(self.encoder.pooling)], self.layout.positions)
        if method.head.pool.shows == "evidence":
            self.model.mean_vector = self.model.vectors([self.bag])[0] + np.float32(0.1)
        self.output_weights = GRADED.evidence_weights(self.model.head.classifier.out_features, None)
        self.tracers = tracers_of(self.encoder, self.model.tail, method.encode.kind(self.encoder.pooling))

    def score(self):
        return float(self.model.predict([self.bag]).outputs[0] @ self.output_weights)

    def of_tiles(self):
        (embedded,) = self.model.head_inputs([self.bag])
        return split_among_tiles(self.model, embedded.x, self.output_weights)


@pytest.mark.parametrize(
    ("architecture", "encode"),
    [
        (CNN, {}),
        (CNN, {"depths": 3}),
        (CNN, {"multiscale": True}),
        (VIT, {"pooling": "mean"}),
        (VIT, {"multiscale": True}),
        (BOTH, {"multiscale": True}),
    ],
)
def test_a_linear_heads_cells_add_up_to_its_score_with_nothing_left_over(weights, architecture, encode):
    case = Case(weights[architecture], Method(**SMALL, head=LINEAR | {"standardise": True}, encode=encode))
    head = case.model.head
    head.spread.uniform_(0.5, 2)
    parts = split_among_cells(case.tracers[0], case.tiles, case.of_tiles())

    expected = case.score() - head.classifier(torch.from_numpy(case.model.mean_vector)).item()
    assert abs(expected) > 1e-3
    assert sum(grid.sum().item() for grid in parts.grids) == pytest.approx(expected, abs=2e-5)
    assert parts.unexplained.abs().max() < 2e-5
    assert all(grid.std() > 0 for grid in parts.grids)
    assert torch.allclose(case.tracers[0].run(case.tiles.float()).features, case.bag.tiles, atol=1e-4)


def test_a_cells_part_is_the_weights_times_its_distance_from_the_mean(weights):
    case = Case(weights[CNN], Method(**SMALL, head=LINEAR | {"pooling": "mean"}))
    (grid,) = split_among_cells(case.tracers[0], case.tiles, case.of_tiles()).grids
    with torch.no_grad():
        cells = case.encoder.network.module.forward_features(case.encoder.normalised(case.tiles)).permute(0, 2, 3, 1)
        by_hand = (cells - torch.from_numpy(case.model.mean_vector)) @ case.model.head.classifier.weight[0]
    assert torch.allclose(grid, by_hand / by_hand.numel(), atol=1e-6)


@pytest.mark.parametrize(
    ("architecture", "sections"),
    [
        (CNN, {}),
        (CNN, {"head": {"pooling": "transformer"}}),
        (VIT, {"encode": {"pooling": "cls"}, "head": {"pooling": "gated"}}),
        (VIT, {"encode": {"pooling": "cls"}, "finetune": {"blocks": 1}}),
        (VIT, {"encode": {"pooling": "mean"}, "finetune": {"blocks": 2}}),
        (BOTH, {}),
        (CNN, None),
        (VIT, None),
    ],
)
def test_any_other_model_is_traced_as_it_predicts_and_its_parts_add_up(weights, architecture, sections):
    method = tuned_method(images={"size": 64}) if sections is None else Method(**SMALL, **sections)
    case = Case(weights[architecture], method)
    model = case.model
    model.mean_vector = None
    model.describe_outputs(np.random.default_rng(0).normal(0.3, 2, (9, len(case.output_weights))))

    traced = [tracer.run(case.tiles.float().flip(tracer.flip)).features for tracer in case.tracers]
    features = model.tail(case.bag.tiles) if model.tail else case.bag.tiles
    assert torch.allclose(torch.stack(traced).mean(dim=0), features, atol=1e-4)

    spread = np.sqrt(case.output_weights @ model.output_covariance @ case.output_weights)
    expected = (case.score() - model.output_mean @ case.output_weights) / spread
    parts = split_among_cells(case.tracers[-1], case.tiles, case.of_tiles())
    assert parts.by_pixel().sum().item() == pytest.approx(expected, abs=1e-3)
    assert parts.grids[0].flatten(1).std(dim=1).min() > 0
    (evidence,) = Mapper(case.encoder, method, GRADED, [model]).maps([canvas_of(case.pixels)], None)
    assert np.isfinite(evidence.values).all() and evidence.values.std() > 0


def test_a_flipped_view_is_turned_back(weights):
    case = Case(weights[CNN], tuned_method(images={"size": 128}))
    plain, *_, flipped = case.tracers
    direct = split_among_cells(flipped, case.tiles, case.of_tiles())
    by_hand = split_among_cells(plain, case.tiles.flip(2, 3), case.of_tiles())
    assert torch.allclose(direct.by_pixel(), by_hand.by_pixel().flip(1, 2), atol=1e-7)
    assert torch.allclose(direct.gradient, by_hand.gradient.flip(2, 3), atol=1e-7)


def test_heads_on_one_frozen_encoder_share_a_pass_and_each_image_gets_its_own_tiles(weights):
    case = Case(weights[CNN], Method(**SMALL, head=LINEAR | {"pooling": "mean"}))
    canvases = [canvas_of(case.pixels), canvas_of(case.pixels[:, ::-1].copy() // 2 + 20)]
    together = Mapper(case.encoder, case.method, GRADED, [case.model, case.model]).maps(canvases, None)
    for canvas, found in zip(canvases, together, strict=True):
        (alone,) = Mapper(case.encoder, case.method, GRADED, [case.model]).maps([canvas], None)
        assert np.allclose(found.values, alone.values, atol=1e-3 * np.abs(alone.values).max())


def disc_with_spots(*spots):
    y, x = np.mgrid[:400, :400]
    pixels = np.where(np.hypot(x - 199.5, y - 199.5) < 180, 100, 0).astype(np.uint8)
    for left, top, level in spots:
        pixels[top - 3 : top + 3, left - 3 : left + 3] = level
    return pixels[None]


def test_evidence_moves_to_the_near_detail_that_raises_the_score_and_none_is_added():
    # The score rises with brightness. The brightest spots are far from the cells' evidence, or on the frame.
    pixels = disc_with_spots((142, 222, 160), (170, 190, 0), (300, 140, 255), (10, 10, 255))
    cells = np.zeros((400, 400))
    cells[180:212, 140:172] = 1
    evidence = sharpen(canvas_of(pixels), cells, np.ones(pixels.shape), zoom=1)
    assert evidence.peak() == (142, 222)
    assert evidence.values.mean() == pytest.approx(cells.mean(), rel=1e-3)
    assert evidence.retina[190 // 4, 170 // 4]  # a black spot within the retina is no frame

    everywhere = sharpen(canvas_of(pixels), np.ones((400, 400)), np.ones(pixels.shape), zoom=1)
    assert not everywhere.values[pixels[0, 2::4, 2::4] == 0][:1000].any() and not everywhere.values[:5].any()
    assert sharpen(canvas_of(pixels), -cells, np.ones(pixels.shape), zoom=1).values.max() == 0


def test_even_evidence_goes_by_area_in_rings_that_are_round_in_the_original():
    squashed = disc_with_spots()[:, ::2]
    field = find_field(squashed, (0, 0, 800, 800))
    assert field.centre == pytest.approx((200, 100), abs=0.5) and field.radius == pytest.approx((180, 90), abs=0.5)

    canvas = Canvas(squashed, None, {"box": [0, 0, 800, 800]})
    even = sharpen(canvas, np.ones((200, 400)), np.zeros(squashed.shape), zoom=1)
    area, evidence, against = even.by_ring((0.5,))
    assert area == pytest.approx([0.25, 0.75], abs=0.05)  # the rim is in neither
    assert evidence / evidence.sum() == pytest.approx(area, abs=1e-4) and not against.any()


def test_the_evidence_is_for_disease_or_else_for_the_likeliest_class():
    healthy = np.array([0.8, 0.1, 0.1])
    assert GRADED.evidence_weights(3, healthy).tolist() == [-0.5, 0, 0.5]
    assert GRADED.evidence_weights(1, healthy).tolist() == [1]
    assert target("binary", 2).evidence_weights(1, np.array([0.9, 0.1])).tolist() == [1]
    assert target("multiclass", 3).evidence_weights(3, healthy) == pytest.approx([2 / 3, -1 / 3, -1 / 3])
    assert target("multiclass", 3).evidence_subject(healthy) == "0"
    assert target("multilabel", 3).evidence_weights(3, healthy).tolist() == [1, 0, 0]
