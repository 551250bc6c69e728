"""Runs a graph of tasks, in a local pool or on Slurm."""
