"""A sweep's results as data, and the statistics that are computed from them."""
