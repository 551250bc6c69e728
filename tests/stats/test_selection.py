"""The choice among blocks of features, and the fellow eye's share."""

import numpy as np
import pytest
from sklearn.linear_model import Ridge

from uwfmil.stats.fellow_eye import fit_blend
from uwfmil.stats.ridge import fit_ridge, groups_by_size
from uwfmil.stats.selection import choose_blocks, held_out_errors


def test_held_out_errors_are_those_of_fitting_without_each_patient():
    rng = np.random.default_rng(0)
    x, y = rng.normal(size=(30, 50)), rng.normal(size=(30, 2))
    groups = rng.integers(0, 12, 30)
    members = groups_by_size(groups)
    expected = []
    for rows in (rows for alike in members for rows in alike):
        fitted = Ridge(alpha=7).fit(np.delete(x, rows, axis=0), np.delete(y, rows, axis=0))
        expected.append(((fitted.predict(x[rows]) - y[rows]) ** 2).sum())
    np.testing.assert_allclose(held_out_errors(x @ x.T, y, members, 7), expected, rtol=1e-3)


@pytest.mark.parametrize("width", [5, 80])
def test_features_that_come_scaled_keep_their_proportions(width):
    rng = np.random.default_rng(0)
    x, y = rng.normal(size=(40, width)) * rng.uniform(0.1, 2, width), rng.normal(size=(40, 1))
    ours = fit_ridge(x.__getitem__, y, np.arange(40), standardise=False)
    np.testing.assert_allclose(ours.weight[0], Ridge(alpha=ours.penalty).fit(x, y[:, 0]).coef_, atol=1e-9)


@pytest.mark.parametrize("informative", ["colour", "grey"])
def test_it_chooses_the_block_that_holds_the_signal(informative):
    rng = np.random.default_rng(0)
    y = rng.normal(size=(120, 1))
    views = ["colour", "grey"]
    blocks = [rng.normal(size=(120, 30)) + (view == informative) * 0.3 * y for view in views]
    options = {"view": [("colour",), ("grey",)]}
    choice = choose_blocks(blocks, [{"view": view} for view in views], options, y, np.arange(120) // 2)
    assert choice == {"view": (informative,)}


def test_a_block_that_only_knows_the_patient_is_no_gain():
    rng = np.random.default_rng(0)
    y = rng.normal(size=(60, 1)).repeat(2, axis=0)
    blocks = [rng.normal(size=(120, 30)) + 0.2 * y, rng.normal(size=(60, 300)).repeat(2, axis=0)]
    traits = [{"view": "lesions"}, {"view": "pigment"}]
    options = {"view": [("lesions",), ("pigment",)]}
    assert choose_blocks(blocks, traits, options, y, np.arange(120) // 2) == {"view": ("lesions",)}
    assert choose_blocks(blocks, traits, options, y, np.arange(120)) == {"view": ("pigment",)}


def test_the_fellow_eye_serves_a_disease_of_both_eyes_and_not_of_one():
    rng = np.random.default_rng(0)
    patients = np.arange(400) // 2
    fellows = [[row ^ 1] for row in range(400)]
    noise = rng.normal(size=(400, 1))
    both = rng.normal(size=(200, 1)).repeat(2, axis=0)
    blend = fit_blend(both + noise, both, fellows, patients)
    assert blend.share[0] == pytest.approx(0.5, abs=0.05)
    assert blend.apply(both + noise, fellows).std() == pytest.approx((both + noise).std(), rel=1e-6)
    np.testing.assert_array_equal(blend.apply(noise[:3], [[1], [0], []])[2], noise[2])

    one = (np.arange(400) % 4 == 0)[:, None] * 3.0
    assert fit_blend(one + noise, one, fellows, patients) is None
