"""Tables, labels and splits."""
