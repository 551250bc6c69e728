"""The steps that make a shard set: scan, select, pack and index. Only the last one replaces a file of the old set."""
