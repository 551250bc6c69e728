"""A file for each stage. Those that need torch or matplotlib import it only when they run."""
