"""What a head predicts: a file for each kind of target."""
