"""The self-supervised objectives, MAE and DINO, and the base class that the loop drives them through."""
