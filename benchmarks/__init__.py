"""Each stage beside its baseline, and the tool at scale. docs/performance.md gives the method."""
