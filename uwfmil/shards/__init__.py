"""Unlabelled images packed as WebDataset tars."""

PRIVATE = "private"  # the folder of a shard set that is not for sharing
