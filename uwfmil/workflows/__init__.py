"""The commands that run as a graph of tasks."""
