"""Charts, heatmaps and the contact sheet."""
