"""Prepared images and tile features, in a content-addressed cache."""
