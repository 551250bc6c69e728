"""Work that needs no task graph."""
