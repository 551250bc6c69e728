"""From a table or a folder to a cohort of examples, and from a cohort to its folds.

tables.py reads a file's cells. listing.py makes an entry of each image, with its patient (patients.py) and its given
split (given_splits.py). outcomes.py reads the labels. cohort.py joins these into examples.
"""
