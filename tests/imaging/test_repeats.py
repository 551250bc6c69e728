"""Copies of one eye are found in any pose and share a fold, and chains of look-alikes are cut."""

from collections import Counter
from dataclasses import replace
from functools import cache

import numpy as np
import pytest
from PIL import Image
from support import numbered_example

from uwfmil.cohort.audit import audit_pixels, audit_table
from uwfmil.cohort.cohort import Cohort
from uwfmil.cohort.settings import Dataset
from uwfmil.imaging import matching
from uwfmil.imaging.canvas import BLACK
from uwfmil.imaging.repeats import SIGNATURE, THUMBNAIL, components, found_among, signature_of, similar_pairs


@cache
def eye(seed):
    """Wider than it is high, with detail that is as coarse as a photograph's at this size."""
    detail = np.random.default_rng(seed).integers(40, 200, (24, 30), np.uint8)
    return Image.fromarray(detail).resize((320, 256), Image.Resampling.BICUBIC)


def signatures_of(images):
    thumbnails = [image.resize((THUMBNAIL, THUMBNAIL), Image.Resampling.BOX) for image in images]
    return np.array([signature_of(np.asarray(thumbnail), BLACK) for thumbnail in thumbnails])


def unrelated(count):
    return np.random.default_rng(0).normal(0, 20, (count, SIGNATURE))


def cohort_of(count, patient=lambda row: "", split=lambda row: "", **settings):
    examples = [numbered_example(row, row // 2 % 2, patient(row), split(row)) for row in range(count)]
    return Cohort(Dataset(source="t", **settings), ["no", "yes"], "binary", examples)


def audited(cohort, signatures):
    facts = [{"digest": f"image {number}"} for number in range(len(signatures))]
    return audit_pixels(cohort, facts, signatures.astype(np.int8))


def is_ever_cut(audit, rows):
    return any(0 < len(set(rows) & set(part)) < len(rows) for fold in audit.folds for part in fold.values())


POSES = {
    **{pose.name: lambda image, pose=pose: image.transpose(pose) for pose in Image.Transpose},
    **{f"{angle}°": lambda image, angle=angle: image.rotate(angle, Image.Resampling.BICUBIC) for angle in (3, -8)},
    "mirrored and 5°": lambda image: image.transpose(0).rotate(5, Image.Resampling.BICUBIC),
}


@pytest.mark.parametrize("pose", POSES)
def test_a_copy_is_found_in_any_pose(pose):
    originals = signatures_of(map(eye, range(8)))
    copies = signatures_of(POSES[pose](eye(seed)) for seed in range(4))
    assert sorted(similar_pairs(np.concatenate([originals, copies]))) == [(0, 8), (1, 9), (2, 10), (3, 11)]
    assert found_among(originals, copies).tolist() == [True] * 4 + [False] * 4


def test_pairs_are_found_across_blocks(monkeypatch):
    monkeypatch.setattr(matching, "BLOCK", 4)
    signatures = unrelated(11).astype(np.int8)
    signatures[[2, 9]] = signatures[1]
    signatures[10] = signatures[5].reshape(32, 32).T.ravel()
    assert sorted(similar_pairs(signatures)) == [(1, 2), (1, 9), (2, 9), (5, 10)]
    assert np.flatnonzero(found_among(signatures[:9], signatures[9:])).tolist() == [1, 2, 5]
    assert components(5, [(3, 4), (1, 4), (0, 2)]) == [0, 1, 0, 1, 1]


def test_nothing_matches_an_empty_or_blank_signature():
    blank = np.zeros((3, SIGNATURE), np.int8)
    assert similar_pairs(blank) == similar_pairs(blank[:0]) == []
    assert not found_among(blank, blank).any()
    assert not found_among(blank, blank[:0]).any()


def test_all_eight_poses_of_an_eye_share_a_fold_by_default():
    images = []
    for seed in range(10):
        images += [eye(seed), *(eye(seed).transpose(pose) for pose in Image.Transpose)]
    audit = audited(cohort_of(80), signatures_of(images))
    assert audit.duplicates == [list(range(start, start + 8)) for start in range(0, 80, 8)]
    assert not any(is_ever_cut(audit, rows) for rows in audit.duplicates)


def test_many_captures_of_one_eye_stay_together():
    signatures = unrelated(140)
    signatures[:50] = signatures[0] + 0.4 * signatures[:50]
    audit = audited(cohort_of(140), signatures)
    assert audit.duplicates == [list(range(50))]
    assert not is_ever_cut(audit, range(50))


def test_data_with_no_repeats_is_split_as_by_its_table_alone():
    cohort = cohort_of(60, patient=lambda row: f"p{row // 2}")
    assert audited(cohort, unrelated(60)).folds == audit_table(cohort).folds


def chain(count, correlation):
    signatures = unrelated(count)
    for row in range(1, count):
        signatures[row] = correlation * signatures[row - 1] + np.sqrt(1 - correlation**2) * signatures[row]
    return signatures


@pytest.mark.parametrize("correlation", [0.8, 0.995])
@pytest.mark.parametrize(("count", "folds"), [(24, 2), (200, 5)])
def test_a_chain_of_look_alikes_does_not_swallow_the_cohort(count, folds, correlation):
    signatures = chain(count, correlation)
    signatures[11] = signatures[10] + 1
    audit = audited(cohort_of(count, folds=folds), signatures)
    assert not audit.problems
    assert max(Counter(audit.groups).values()) <= count / 6
    assert all(abs(len(fold["test"]) - count / folds) <= 0.25 * count / folds for fold in audit.folds)
    assert not is_ever_cut(audit, [10, 11])
    assert "chains" in audit.notes[-1]


def test_nor_does_a_chain_through_patients():
    """Each patient's second eye looks like the next one's first."""
    signatures = unrelated(80)
    signatures[2::2] = signatures[1:-1:2] + 1
    audit = audited(cohort_of(80, patient=lambda row: f"p{row // 2}"), signatures)
    assert not audit.problems
    assert max(Counter(audit.groups).values()) == 8
    assert all(14 <= len(fold["test"]) <= 18 for fold in audit.folds)


def test_a_given_split_stays_and_its_overlap_is_counted():
    signatures = unrelated(30)
    signatures[[20, 25, 26]] = signatures[[0, 1, 2]].reshape(3, 32, 32)[:, :, ::-1].reshape(3, -1)
    parts = ["train"] * 20 + ["val"] * 5 + ["test"] * 5
    audit = audited(cohort_of(30, split=parts.__getitem__), signatures)
    assert audit.folds == [{"train": list(range(20)), "val": list(range(20, 25)), "test": list(range(25, 30))}]
    assert "2 of them lie on both sides of a test split" in audit.notes[-1]
    assert "1 lie both in the given validation split" in audit.notes[-1]


def test_examples_of_two_images_are_joined_by_either_and_left_out_by_both():
    singles = cohort_of(30)
    pairs = [
        example._replace(images=(*example.images, example.images[0]._replace(path=f"/b{example.name}")))
        for example in singles.examples
    ]
    signatures = unrelated(60).astype(np.int8)
    signatures[9] = signatures[0]
    facts = [{"digest": f"image {number}"} for number in range(60)]
    facts[20] = facts[21] = facts[23] = {"rejected": "blank: black"}
    audit = audit_pixels(replace(singles, examples=pairs), facts, signatures)
    assert len(audit.rejected) == 3
    assert audit.duplicates == [[0, 4]]
    assert not is_ever_cut(audit, [0, 4])
    assert sorted(row for fold in audit.folds for row in fold["test"]) == [row for row in range(30) if row != 10]
