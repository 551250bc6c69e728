"""Decoding, canvases, tiles and repeats."""
