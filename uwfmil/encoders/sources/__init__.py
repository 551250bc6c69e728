"""A file for each place that encoders come from."""
