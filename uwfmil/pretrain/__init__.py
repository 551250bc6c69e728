"""Masked-autoencoder pretraining."""
