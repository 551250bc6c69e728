import numpy as np

from uwfmil.core.growing import GrowingArray


def test_it_gives_what_concatenating_would_and_keeps_none_of_its_pieces():
    rng = np.random.default_rng(0)
    pieces = [rng.random((count, 3), np.float32) for count in (0, 2, 0, 1, 9, 1, 40)]
    expected = np.concatenate(pieces)
    growing = GrowingArray()
    for piece in pieces:
        growing.extend(piece)
        piece[:] = 0
    np.testing.assert_array_equal(growing.rows, expected, strict=True)
