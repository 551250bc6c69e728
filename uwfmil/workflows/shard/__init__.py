"""`uwfmil shard`: scan, select, pack, index."""
