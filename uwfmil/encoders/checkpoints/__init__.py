"""Other people's checkpoints: reading them safely, finding the encoder in them, and building it."""
