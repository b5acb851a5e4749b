"""Metrics on arrays of inputs, labels and predictions. Nothing here takes a model."""
