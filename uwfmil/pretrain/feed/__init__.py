"""From shards to batches of views: what each step sees, and the processes that prepare it."""
