"""Scores the encoder on labelled images while it trains."""
