"""Tables, images and splits."""
