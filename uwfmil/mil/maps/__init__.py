"""Evidence maps: a score is split among a bag's tiles, then among each tile's cells, and the tiles are joined."""
