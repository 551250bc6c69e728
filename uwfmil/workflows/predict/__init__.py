"""`uwfmil predict`: saved models on new images."""
