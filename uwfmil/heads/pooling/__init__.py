"""A file for each way to pool a bag."""
