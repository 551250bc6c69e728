"""Unlabelled images packed as WebDataset tars, called shards.

Writing: layout.py decides which image goes where, pack.py writes one tar, and publish.py puts a whole set in place.
Reading: index.py and foreign.py say what a set holds, order.py shuffles it, and stream.py reads it.
"""

PRIVATE = "private"  # the folder of a shard set that is not for sharing
