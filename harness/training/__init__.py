"""Training and applying a model in memory. Nothing here writes a file or handles a signal."""
