"""Our checkpoints, and the names and layouts of other tools."""
