"""Self-supervised pretraining of an encoder.

loop/      the epochs (trainer.py), one gradient step (step.py), checkpoints and logs
feed/      shards to batches of views
methods/   the objectives: MAE, DINO and distillation
backbone/  the ViT that is trained
probe/     its score on labelled images
"""
