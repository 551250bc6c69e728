"""Settings, hashes, atomic files and errors."""
