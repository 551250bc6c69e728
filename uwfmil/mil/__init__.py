"""Training and applying multiple-instance heads."""
