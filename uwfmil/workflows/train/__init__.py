"""`uwfmil train`: a cross-validation, and then one model on all the data."""
