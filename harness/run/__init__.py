"""One run on disk: its settings, directory, checkpoint, result and plots."""
