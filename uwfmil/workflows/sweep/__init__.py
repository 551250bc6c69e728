"""`uwfmil sweep`: prepare, split, encode, head, merge."""
