"""UMAP, run in a process of its own so that it can be made to start quickly."""
