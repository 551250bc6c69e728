"""Hashes, atomic files, messages and errors."""
