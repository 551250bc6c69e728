"""Multiple-instance learning: the model, the two ways to fit it, and the file that it is saved in."""
