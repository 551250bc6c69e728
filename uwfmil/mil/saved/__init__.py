"""A trained model after training: its file, its encoder, and applying it to new images."""
