"""Unlabelled images packed as WebDataset tars."""
