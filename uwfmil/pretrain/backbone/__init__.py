"""The ViT that is trained: how it is made or copied from a start, which weights train, and its forward pass."""
