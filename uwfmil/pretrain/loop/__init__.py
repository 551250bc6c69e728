"""The training loop. Start at trainer.py for the epochs, and at step.py for one gradient step."""
