"""`uwfmil train`: a cross-validation, whose heads then become one model."""
